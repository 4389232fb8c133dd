//! What people read about a run.

use indicatif::HumanBytes;

use super::document::{Planned, milliseconds};
use crate::decode::{Finish, Generation, Request};
use crate::engine::{Engine, Pair, Plan, comma_list, describe_experts, describe_footprint};

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Speed, tokens per step, and why it stopped.
pub fn summary(engine: &Engine, request: &Request, prompt: usize, generation: &Generation, printed: bool) -> String {
    let Generation { tokens, finish, stats, .. } = generation;
    let devices = engine.target_devices();
    let speed = stats.tokens_per_second().map(|speed| format!(" at {speed:.1} tokens/s")).unwrap_or_default();
    let seed = request.sampling.map(|sampling| format!(", seed {}", sampling.seed)).unwrap_or_default();
    let steps = match (stats.tokens_per_step(), stats.drafted()) {
        (None, _) => {
            "no speed to report: the first token comes from the prompt's pass, and no step followed".to_owned()
        }
        (Some(rate), 0) => format!("{rate:.2} tokens per step: plain decoding"),
        (Some(rate), drafted) => format!(
            "{rate:.2} tokens per step: {} of {drafted} guesses accepted ({:.0}%) in {}",
            stats.accepted(),
            100.0 * stats.accepted() as f64 / drafted as f64,
            counted(stats.steps(), "step")
        ),
    };
    let experts = stats.experts.filter(|traffic| traffic.hits + traffic.misses > 0).map(|traffic| {
        let rate = 100.0 * traffic.hits as f64 / (traffic.hits + traffic.misses) as f64;
        format!("\n{rate:.0}% of the experts were on the card; {} uploaded", HumanBytes(traffic.uploaded_bytes))
    });
    let steps = steps + &experts.unwrap_or_default();
    let cause = match finish {
        Finish::Eos => "the model ended its answer (eos)".to_owned(),
        Finish::Stop => "a --stop text came up (stop)".to_owned(),
        Finish::Length => format!("--max-tokens {} was reached (length)", request.max_tokens),
        Finish::Context => format!("the context of {} tokens is full (context)", engine.context()),
        Finish::Interrupted if printed => "interrupted".to_owned(),
        Finish::Interrupted => "the output could not be written (interrupted)".to_owned(),
        Finish::Error(_) => "an error".to_owned(),
    };
    format!(
        "{}{speed} on {} (load {:.2} s, prompt of {} {:.2} s{seed})\n{steps}\nstopped: {cause}",
        counted(tokens.len(), "token"),
        comma_list(&devices),
        engine.load_time().as_secs_f64(),
        counted(prompt, "token"),
        stats.prefill.as_secs_f64(),
    )
}

/// The same on one line, for a turn of a chat.
pub fn brief(request: &Request, prompt: usize, Generation { tokens, finish, stats, .. }: &Generation) -> String {
    let mut parts = vec![counted(tokens.len(), "token")];
    parts.extend(stats.tokens_per_second().map(|speed| format!("{speed:.1}/s")));
    parts.extend(stats.tokens_per_step().map(|rate| format!("{rate:.2} per step")));
    parts.push(format!("prompt of {prompt} ({} cached) {:.2} s", stats.cached_tokens, stats.prefill.as_secs_f64()));
    match finish {
        Finish::Length => parts.push(format!("cut off by --max-tokens {}", request.max_tokens)),
        Finish::Interrupted => parts.push("interrupted".to_owned()),
        _ => {}
    }
    parts.join(", ")
}

pub fn shapes(pair: &Pair) -> String {
    let mut lines = vec![format!("target: {}\n  {}", pair.files.model.display(), pair.models.target.describe())];
    if let Some(draft) = &pair.models.draft {
        let path = pair.files.draft.as_deref().unwrap_or(draft.kind().as_ref());
        lines.push(format!("draft: {}\n  {}", path.display(), draft.describe()));
    }
    lines.join("\n")
}

pub fn memory<'a>(pair: &'a Pair, plan: &'a Plan) -> impl Iterator<Item = String> {
    let sites = pair.placement.entries.iter().zip(&plan.footprints).zip(&plan.experts);
    sites.map(|((entry, &planned), experts)| {
        let experts = experts.map(|share| format!("; {}", describe_experts(share))).unwrap_or_default();
        format!("{} ({}): {}{experts}", entry.name, entry.description, describe_footprint(planned))
    })
}

/// The settings under their names in the JSON, then the memory.
pub fn plan(document: &Planned<'_>, pair: &Pair, plan: &Plan) -> String {
    let settings = serde_json::to_value(&document.settings).expect("settings are plain data");
    let mut lines = vec!["settings".to_owned()];
    lines.extend(settings.as_object().into_iter().flatten().map(|(name, value)| format!("  {name:<21}{value}")));
    lines.push("memory".to_owned());
    lines.extend(memory(pair, plan).map(|line| format!("  {line}")));
    lines.join("\n")
}

/// The memory, the links, the first logits and the phase table.
pub fn diagnostics(engine: &Engine, Generation { stats, first_logits, .. }: &Generation) -> String {
    let planned = memory(engine.pair(), engine.plan()).zip(engine.peak_bytes());
    let mut lines: Vec<String> = planned.map(|(line, peak)| format!("{line}, peak {}", HumanBytes(peak))).collect();
    lines.extend(engine.describe_links());
    lines.extend(first_logits.map(|(lowest, highest)| format!("first logits: {lowest:.3} to {highest:.3}")));
    if stats.steps() > 0 {
        lines.push(format!("{:<8}{:>12}{:>12}{:>8}", "phase", "total ms", "ms a step", "share"));
        for (name, time) in stats.phases.named().into_iter().chain([("decode", stats.decode())]) {
            let (total, share) = (milliseconds(time), 100.0 * time.div_duration_f64(stats.decode()));
            lines.push(format!("{name:<8}{total:>12.2}{:>12.3}{share:>7.1}%", total / stats.steps() as f64));
        }
    }
    lines.join("\n")
}
