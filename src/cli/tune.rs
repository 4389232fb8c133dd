//! `draftree tune`: compare the budgets on this machine, and store the result for `--budget auto`.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::bench::{SetFlags, context_for, longest_prompt};
use super::flags::{AnswerFlags, ModelFlags};
use super::notices::EachNoticeOnce;
use super::terminal::output_width;
use super::terminal::printable;
use super::{Terminal, print_json};
use crate::bench::jsonl::spelled;
use crate::bench::runner::Case;
use crate::bench::sets::Set;
use crate::bench::tuning::{Conditions, Report, fastest};
use crate::budget::{BudgetSweep, room_for};
use crate::decode::Budget;
use crate::draft::Shape;
use crate::engine::{Engine, Pair};
use crate::support::{Monitor, refuse};

/// The default budgets of trees, and of chains. On a GPU they fill its buckets of rows, as far as `auto` may go.
const ON_GPU: [&[u8]; 2] = [&[3, 7, 15, 23, 31, 47, 63, 95, 127, 191, 255], &[3, 7, 15]];
const ON_CPU: [&[u8]; 2] = [&[1, 2, 3, 5, 7, 11, 15], &[2, 3, 5, 7]];
/// Fewer say too little of a draft to replace what `auto` has.
const LEAST_TOKENS: usize = 32;

#[derive(clap::Args)]
#[command(args_override_self = true, allow_negative_numbers = true)]
#[command(mut_arg("max_tokens", |flag| flag.default_value("96").help("New tokens of each answer at most")))]
#[command(mut_arg("budget", |flag| flag.help("A number stands for --budgets with only that one")))]
#[command(mut_arg("chain", |flag| flag.help("Compare chains only")))]
pub struct Arguments {
    #[command(flatten)]
    sets: SetFlags,
    #[command(flatten)]
    models: ModelFlags,
    #[command(flatten)]
    answer: AnswerFlags,
    /// The budgets to compare, each as a tree and as a chain [default: 3 to 63 on a GPU, or to 255 if weights stream; else 1 to 15]
    #[arg(long, value_name = "N,M", value_delimiter = ',', conflicts_with = "budget", help_heading = "Decoding")]
    #[arg(value_parser = |text: &str| text.trim().parse::<u8>().or(Err("expected 0 to 255")))]
    budgets: Vec<u8>,
    /// Stop answering after this time, and use what there is by then
    #[arg(long, value_name = "S", default_value_t = 90, help_heading = "Decoding")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,

    /// Print one JSON document in place of the curve
    #[arg(long, help_heading = "Output")]
    json: bool,
    /// Also print a line as each prompt ends
    #[arg(short, long, conflicts_with = "quiet", help_heading = "Output")]
    verbose: bool,
    /// Show no progress
    #[arg(short, long, help_heading = "Output")]
    quiet: bool,
}

pub fn run(arguments: &Arguments, terminal: &Arc<Terminal>) -> Result<()> {
    let asked = arguments.asked_budgets()?;
    let setup = arguments.models.setup(room_for(asked.last().copied().unwrap_or_default()), false);
    if setup.declines_draft() {
        refuse!("tune compares the budgets of a draft, so it cannot go with --draft none");
    }
    let mut request = arguments.answer.request()?;
    request.check()?;
    if request.max_tokens < 2 {
        refuse!("tune needs --max-tokens 2 or more, since the first token takes no step");
    }
    let sets = arguments.sets.load(&**terminal)?;

    let mut pair = Pair::open(&setup, Arc::new(EachNoticeOnce::new(terminal)))?;
    arguments.answer.complete(&mut request, &pair)?;
    let lookup = pair.uses_lookup(&request, request.chain);
    let cases = arguments.cases(&sets, &pair)?;
    pair.setup.longest_prompt = Some(longest_prompt(&cases, &pair));
    let context =
        arguments.models.ctx.map_or_else(|| context_for(&cases, &arguments.answer, &request, &mut pair), Ok)?;
    let plan = pair.plan(context)?;
    let prompts = usable_prompts(&cases, &pair, plan.context)?;
    let mut shapes = shapes(&asked, pair.placement.is_on_gpu(), request.chain);
    shapes.retain(|shape| !asked.is_empty() || shape.budget <= pair.shape(Budget::Auto, false).budget);
    let (model, draft, hardware) = (setup.model, pair.files.draft_name.clone(), pair.hardware());

    let mut engine = Engine::upload(pair, plan)?;
    let file = engine.tuning_file();
    let mut sweep = engine.sweep(&request, &shapes)?;
    let (seconds, deadline) = (arguments.seconds, Instant::now() + Duration::from_secs(arguments.seconds.into()));
    let prompts = arguments.answer_all(&mut sweep, &prompts, deadline, terminal)?;
    let (tokens, is_enough) = (sweep.tokens, sweep.tokens >= LEAST_TOKENS);
    ensure!(
        is_enough || Instant::now() < deadline,
        "--seconds {seconds} passed after only {tokens} tokens, and it takes {LEAST_TOKENS}; nothing was stored"
    );
    ensure!(tokens > 0, "every answer ended with its first token, so there is nothing to compare");
    let outcomes = sweep.conclude(deadline)?;
    let seed = request.sampling.map(|sampling| sampling.seed);
    let report =
        Report::new(Conditions { model, draft, hardware, lookup, seed, prompts, tokens: sweep.tokens }, &outcomes);
    let stored = if is_enough {
        file.and_then(|file| sweep.store(fastest(&outcomes[1..]), file)).map(|path| Some(path.display().to_string()))
    } else {
        terminal.notice(&format!("nothing is stored: that takes {LEAST_TOKENS} tokens, and the answers had {tokens}"));
        Ok(None)
    };
    conclude(&report, stored, arguments.json, terminal)
}

/// The figures are printed even if they could not be stored.
fn conclude(report: &Report, stored: Result<Option<String>>, json: bool, terminal: &Terminal) -> Result<()> {
    #[derive(Serialize)]
    struct Document<'a> {
        #[serde(flatten)]
        report: &'a Report,
        file: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    }
    terminal.promise_result();
    let (file, error) =
        (stored.as_ref().ok().and_then(Option::as_deref), stored.as_ref().err().map(|error| format!("{error:#}")));
    let printed = if json {
        print_json(&Document { report, file, error })
    } else {
        let place = file.map(|file| format!("\nStored for --budget auto in {file}")).unwrap_or_default();
        writeln!(io::stdout(), "{}", printable(&(report.text(output_width()) + &place)))
    };
    stored.and(printed.map_err(Into::into))
}

/// The trees, then the chains.
fn shapes(asked: &[u8], on_gpu: bool, only_chains: bool) -> Vec<Shape> {
    let [trees, chains] = match asked {
        [] if on_gpu => ON_GPU,
        [] => ON_CPU,
        _ => [asked; 2],
    };
    let trees = trees.iter().filter(|_| !only_chains).map(|&budget| (budget, false));
    // A tree of one node is a chain.
    let chains = chains.iter().filter(|&&budget| only_chains || budget > 1).map(|&budget| (budget, true));
    trees.chain(chains).map(|(budget, chain)| Shape { budget: budget.into(), chain }).collect()
}

/// Each with its name. One that cannot run is left out, with a notice.
fn usable_prompts<'a>(cases: &'a [Case<'_>], pair: &Pair, context: usize) -> Result<Vec<(String, &'a [u32])>> {
    let mut usable = Vec::new();
    for case in cases {
        let name = format!("{} {}", case.set.name, spelled(&case.problem().id));
        let tokens = case.tokens.as_deref().map_err(|cause| anyhow::anyhow!("{cause}"));
        match tokens.and_then(|tokens| pair.check_prompt(tokens, context).map(|()| tokens)) {
            Ok(tokens) => usable.push((name, tokens)),
            Err(cause) => pair.monitor.notice(&format!("leaving out {name}, and any like it: {cause:#}")),
        }
    }
    if usable.is_empty() {
        refuse!("none of the prompts can be run");
    }
    Ok(usable)
}

impl Arguments {
    /// In order, and without zero: plain decoding is always compared. Empty if none was named.
    fn asked_budgets(&self) -> Result<Vec<u8>> {
        let mut budgets =
            if let Budget::Nodes(nodes) = self.answer.budget { vec![nodes] } else { self.budgets.clone() };
        budgets.sort_unstable();
        budgets.dedup();
        if budgets == [0] {
            refuse!("tune needs a budget above 0, to compare with plain decoding");
        }
        budgets.retain(|&budget| budget > 0);
        Ok(budgets)
    }

    /// The sets take turns, so that each has had its share when the time is up.
    fn cases<'a>(&'a self, sets: &'a [Set], pair: &Pair) -> Result<Vec<Case<'a>>> {
        let mut cases = Case::encode_all(sets, |_| true, |text| self.answer.encode(pair, text), &*pair.monitor)?;
        cases.sort_by_key(|case| case.index);
        Ok(cases)
    }

    /// Returns how many there was time for.
    fn answer_all(
        &self,
        sweep: &mut BudgetSweep<'_>,
        prompts: &[(String, &[u32])],
        deadline: Instant,
        terminal: &Terminal,
    ) -> Result<usize> {
        let total = prompts.len();
        let style =
            ProgressStyle::with_template("{wide_bar} {pos}/{len} prompts, {msg}").expect("the template is valid");
        let bar = ProgressBar::hidden().with_style(style).with_finish(ProgressFinish::AndClear);
        bar.set_length(total as u64);
        let bar = if self.quiet { bar } else { terminal.show(bar) };
        for (done, (name, prompt)) in (1..).zip(prompts) {
            bar.set_message(format!("at most {} s left", deadline.saturating_duration_since(Instant::now()).as_secs()));
            let tokens = sweep.answer(prompt, deadline)?;
            bar.inc(1);
            if self.verbose {
                terminal.say(&format!("[{done}/{total}] {name}: {} tokens", tokens + 1));
            }
            if Instant::now() >= deadline {
                let seconds = self.seconds;
                terminal.notice(&format!("stopping in prompt {done} of {total}, as --seconds {seconds} have passed"));
                return Ok(done);
            }
        }
        Ok(total)
    }
}
