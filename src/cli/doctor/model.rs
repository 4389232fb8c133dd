//! `draftree doctor -m`: prints the checkup of one model, as text, as JSON, or as Markdown to paste into a report.

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use serde::Serialize;

use crate::backend::cuda;
use crate::bench::report::{markdown, one_line, without_folders};
use crate::checkup::{Checkup, Speeds, Status};
use crate::cli::notices::EachNoticeOnce;
use crate::cli::terminal::output_width;
use crate::cli::{Terminal, print_json};
use crate::engine::Setup;
use crate::support::{Monitor, layout, system};

#[derive(clap::Args)]
pub struct Form {
    /// With --model: print one JSON document in place of the text
    #[arg(long, conflicts_with = "markdown", help_heading = "Output")]
    json: bool,
    /// With --model: print Markdown with no paths in it, to paste into a report
    #[arg(long, help_heading = "Output")]
    markdown: bool,
}

#[derive(Serialize)]
struct Document<'a> {
    format: u64,
    version: &'static str,
    system: String,
    driver: Option<String>,
    passed: bool,
    #[serde(flatten)]
    checkup: &'a Checkup,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

pub fn run(setup: &Setup, context: Option<usize>, form: &Form, terminal: &Arc<Terminal>) -> Result<()> {
    let monitor: Arc<dyn Monitor> = Arc::new(EachNoticeOnce::new(terminal).showing_prompts());
    let mut checkup = Checkup::default();
    let outcome = checkup.run(setup, context, &monitor);
    if checkup.checks.is_empty() {
        return outcome;
    }
    let outcome = outcome.and_then(|()| match checkup.failures().next() {
        Some(check) => Err(anyhow!("the {} check failed: {}", check.name, check.cause.as_deref().unwrap_or_default())),
        None => Ok(()),
    });
    let traits = [system::release("PRETTY_NAME"), system::is_wsl().then(|| "under WSL2".to_owned())];
    let driver = cuda::cards().ok().and_then(|cards| Some(cards.first()?.driver_version));
    let document = Document {
        format: 1,
        version: env!("CARGO_PKG_VERSION"),
        system: Vec::from_iter(traits.into_iter().flatten().chain([std::env::consts::ARCH.to_owned()])).join(", "),
        driver: driver.map(|version| format!("CUDA {}.{}", version / 1000, version % 1000 / 10)),
        passed: outcome.is_ok(),
        checkup: &checkup,
        error: outcome.as_ref().err().map(|error| format!("{error:#}")),
    };
    terminal.promise_result();
    let printed = match form {
        Form { json: true, .. } => print_json(&document),
        Form { markdown: true, .. } => writeln!(io::stdout(), "{}", document.markdown(setup)),
        _ => writeln!(io::stdout(), "{}", document.text()),
    };
    outcome.and(printed.map_err(Into::into))
}

impl Document<'_> {
    fn text(&self) -> String {
        let table = |grid| layout::table_with_prose(grid, |_| false, output_width());
        let facts = self.facts().into_iter().chain(speeds(&self.checkup.speeds));
        let facts = facts.map(|(subject, text)| vec![subject.to_owned(), one_line(&text)]).collect();
        let checks = self.checks().map(|cells| cells.map(|cell| one_line(&cell)).to_vec()).collect();
        format!("{}\n\n{}", table(facts), table(checks))
    }

    fn markdown(&self, setup: &Setup) -> String {
        let public = |text: &str| one_line(&without_paths(text, setup));
        let facts = self.facts().into_iter().chain(speeds(&self.checkup.speeds));
        let mut facts: Vec<String> = facts.map(|(subject, text)| public(&format!("{subject}: {text}"))).collect();
        // A run that was cut short must not read as one that passed.
        facts.extend(self.error.iter().map(|error| public(&format!("error: {error}"))));
        let header = ["check", "result", "finding"].map(String::from);
        let rows = std::iter::once(header).chain(self.checks()).map(|cells| cells.map(|cell| public(&cell)).to_vec());
        markdown::paragraphs(vec![markdown::list(&facts), markdown::table(&rows.collect(), 3)])
    }

    fn facts(&self) -> Vec<(&'static str, String)> {
        let Checkup { model, model_description, draft, draft_description, hardware, .. } = self.checkup;
        let described = |name: &String, text: &Option<String>| {
            text.as_ref().map_or(name.clone(), |text| format!("{name} ({text})"))
        };
        let mut facts = vec![("draftree", format!("{} on {}", self.version, self.system))];
        facts.extend(hardware.iter().map(|device| ("device", device.clone())));
        facts.extend(self.driver.clone().map(|driver| ("driver", driver)));
        facts.push(("model", described(model, model_description)));
        facts.extend(draft.as_ref().map(|draft| ("draft", described(draft, draft_description))));
        facts
    }

    fn checks(&self) -> impl Iterator<Item = [String; 3]> {
        self.checkup.checks.iter().map(|check| {
            let status = match check.status {
                Status::Passed => "ok",
                Status::Failed => "FAILED",
                Status::Skipped => "skipped",
            };
            let cause = check.cause.as_ref().map(|cause| format!(". Likely cause: {cause}")).unwrap_or_default();
            [check.name.to_owned(), status.to_owned(), format!("{}{cause}", check.finding)]
        })
    }
}

fn speeds(speeds: &Speeds) -> impl Iterator<Item = (&'static str, String)> {
    let plain = speeds.plain_tokens_per_second.zip(speeds.plain_bytes_per_second).map(|(speed, bytes)| {
        let share = speeds.bandwidth_share.map(|share| format!(", {:.0}% of the card's bandwidth", 100.0 * share));
        format!("{speed:.1} tokens/s, reading {:.1} GB/s{}", bytes / 1e9, share.unwrap_or_default())
    });
    let drafted = speeds.tokens_per_second.zip(speeds.tokens_per_step);
    let lines = [
        ("prefill", speeds.prefill_tokens_per_second.map(|speed| format!("{speed:.0} tokens/s"))),
        ("plain decoding", plain),
        ("with the draft", drafted.map(|(speed, tokens)| format!("{speed:.1} tokens/s, {tokens:.2} tokens a step"))),
    ];
    lines.into_iter().filter_map(|(subject, text)| Some((subject, text?)))
}

/// Leaves only the last part of each path. Those that the user gave may be relative or hold spaces, so they go first.
fn without_paths(text: &str, setup: &Setup) -> String {
    let given = std::iter::once(&setup.model).chain(&setup.draft);
    let mut text = given.fold(text.to_owned(), |text, name| text.replace(name, without_folders(name)));
    if let Some(home) = std::env::home_dir().filter(|home| home.parent().is_some()) {
        text = text.replace(&*home.to_string_lossy(), "/");
    }
    let shorten = |word: &str| match word.find('/').filter(|&start| !word[..start].contains(char::is_alphanumeric)) {
        Some(start) => format!("{}{}", &word[..start], word.rsplit('/').next().unwrap_or_default()),
        None => word.to_owned(),
    };
    Vec::from_iter(text.split(' ').map(shorten)).join(" ")
}
