//! Checks and times one model and its draft on this machine, for `doctor -m`.

mod file;
mod reference;
mod speculation;
mod text;

use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value};

pub use speculation::Speeds;
use speculation::Trial;
use text::Text;

use crate::backend::cuda;
use crate::decode::{Finish, Generation, Request};
use crate::engine::{DeviceName, Engine, Pair, Setup};
use crate::hub;
use crate::support::{Interrupted, Monitor, Refusal, RequestFailure};

/// Room for the built-in text in any tokenizer, and for a template with a long system message.
const CONTEXT: usize = 2048;
const BROKEN_KERNEL: &str = "a kernel gives wrong results on this device. `draftree doctor` checks each one; please \
                             report both outputs";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    Failed,
    Skipped,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    /// What was measured, in words.
    pub finding: String,
    /// The likely cause of a failure, and what to do about it.
    pub cause: Option<String>,
    #[serde(flatten)]
    figures: Map<String, Value>,
}

impl Check {
    /// A check fails if it has a cause.
    fn new(name: &'static str, finding: String, cause: Option<&str>) -> Self {
        let status = if cause.is_some() { Status::Failed } else { Status::Passed };
        Self { name, status, finding, cause: cause.map(str::to_owned), figures: Map::new() }
    }

    fn skipped(name: &'static str, why: &str) -> Self {
        Self { status: Status::Skipped, ..Self::new(name, why.to_owned(), None) }
    }

    fn with(mut self, name: &str, figure: f64) -> Self {
        self.figures.insert(name.to_owned(), figure.into());
        self
    }
}

/// The findings so far. Its fields are those of `doctor -m --json`.
#[derive(Default, Serialize)]
pub struct Checkup {
    pub model: String,
    pub model_description: Option<String>,
    pub draft: Option<String>,
    pub draft_description: Option<String>,
    /// What each site runs on, with its set of kernels.
    pub hardware: Vec<String>,
    pub checks: Vec<Check>,
    #[serde(flatten)]
    pub speeds: Speeds,
}

impl Checkup {
    /// Runs every check that can be run. An error means a wrong flag, too little memory, or an interruption.
    pub fn run(&mut self, setup: &Setup, context: Option<usize>, monitor: &Arc<dyn Monitor>) -> Result<()> {
        self.model.clone_from(&setup.model);
        let Some(mut pair) = self.open(setup, monitor)? else { return Ok(()) };
        self.model_description = Some(pair.models.target.describe());
        self.draft.clone_from(&pair.files.draft_name);
        self.draft_description = pair.models.draft.as_ref().map(|draft| draft.describe());
        self.checks.push(file::check(&pair.models.target));

        let text = Text::encode(&pair.models.tokenizer)?;
        let context = context.unwrap_or(CONTEXT.min(pair.models.target.context_limit));
        let plan = pair.plan(context)?;
        self.hardware = pair.hardware();
        let mut devices: Vec<DeviceName> = pair.placement.target_entries().iter().map(|entry| entry.name).collect();
        self.checks.push(check_kernels(&pair)?);
        let setup = Setup { devices: devices.clone(), ..pair.setup.clone() };
        devices.sort();
        devices.dedup();
        // The parts that are compared must have left the devices before the whole model comes.
        for &device in &devices {
            self.attempt("reference", |_| reference::check(&setup, device, monitor))?;
        }

        let mut engine = Engine::upload(pair, plan)?;
        self.attempt("prediction", |suspect| text.check(&mut engine, suspect))?;
        let mut trial = None;
        self.attempt("exactness", |_| trial.insert(Trial::run(&mut engine)?).check_exactness(&mut engine))?;
        let Some(trial) = trial else { return Ok(()) };
        if self.checks.iter().all(|check| check.name != "draft") {
            self.attempt("draft", |suspect| trial.check_draft(&mut engine, suspect))?;
        }
        let card = if let [DeviceName::Cuda(ordinal)] = devices[..] { card(ordinal)? } else { None };
        match trial.time(&mut engine, &text, card.and_then(|card| card.bandwidth())) {
            Ok(speeds) => self.speeds = speeds,
            Err(error) => self.attempt("speed", |_| Err(error))?,
        }
        Ok(())
    }

    pub fn failures(&self) -> impl Iterator<Item = &Check> {
        self.checks.iter().filter(|check| check.status == Status::Failed)
    }

    /// A file that is found but refused fails a check. The target is still checked if only its draft is refused.
    fn open(&mut self, setup: &Setup, monitor: &Arc<dyn Monitor>) -> Result<Option<Pair>> {
        let error = match Pair::open(setup, Arc::clone(monitor)) {
            Err(error) if error.is::<Refusal>() => error,
            opened => return opened.map(Some),
        };
        let draft = setup.draft.as_deref().filter(|draft| !hub::is_built_in_draft(draft));
        let finding = format!("{error:#}");
        let Ok(files) = hub::locate_pair(&setup.model, draft, &**monitor) else { return Err(error) };
        let names = |file: &std::path::Path| finding.contains(&*file.to_string_lossy());
        if files.draft.as_deref().is_some_and(names) {
            let cause = "the draft was made for another target, or is damaged; `draftree models` lists the pairs";
            self.checks.push(Check::new("draft", finding, Some(cause)));
            let alone = Setup { draft: Some("none".to_owned()), draft_set: Vec::new(), ..setup.clone() };
            return self.open(&alone, monitor);
        }
        if !names(&files.model) {
            return Err(error);
        }
        let cause = "the file is damaged, or is of a kind that draftree cannot run";
        self.checks.push(Check::new("file", finding, Some(cause)));
        Ok(None)
    }

    /// Runs a check, telling it the first cause that has been found in the target. One that breaks down has failed.
    fn attempt(&mut self, name: &'static str, check: impl FnOnce(Option<&str>) -> Result<Check>) -> Result<()> {
        let of_target = self.failures().find(|check| !matches!(check.name, "draft" | "kernels"));
        let suspect = of_target.and_then(|check| check.cause.as_deref());
        let check = match check(suspect) {
            Ok(check) => check,
            Err(error) if error.is::<Interrupted>() || error.is::<Refusal>() => return Err(error),
            Err(error) => {
                let cause = match error.is::<RequestFailure>() {
                    true => "the file holds numbers that are not finite, or a kernel gives wrong results",
                    false => {
                        "the device failed. `draftree doctor` checks it and its kernels; please report both outputs"
                    }
                };
                Check::new(name, format!("{error:#}"), Some(suspect.unwrap_or(cause)))
            }
        };
        self.checks.push(check);
        Ok(())
    }
}

fn card(ordinal: usize) -> Result<Option<cuda::Card>> {
    Ok(cuda::cards()?.into_iter().find(|card| card.ordinal == ordinal))
}

/// Planning has checked each card's own kernels, and put the portable ones in their place if they failed.
fn check_kernels(pair: &Pair) -> Result<Check> {
    for entry in pair.placement.entries.iter().filter(|_| pair.setup.kernels.is_none()) {
        let DeviceName::Cuda(ordinal) = entry.name else { continue };
        let card = card(ordinal)?.map(|card| card.standing_in_for(pair.setup.card.as_deref())).transpose()?;
        let own = card.map_or("portable", |card| card.variants()[0]);
        if own != "portable" && entry.description.contains("portable") {
            let finding =
                format!("the {own} kernels failed their check on {}, so it runs the slower portable ones", entry.name);
            return Ok(Check::new("kernels", finding, Some(BROKEN_KERNEL)));
        }
    }
    Ok(match pair.setup.kernels {
        Some(_) => Check::skipped("kernels", "they were forced"),
        None => Check::new("kernels", "each device runs the fastest set that it has".to_owned(), None),
    })
}

/// An answer that failed is an error here.
fn generate(engine: &mut Engine, prompt: &[u32], request: &Request) -> Result<Generation> {
    let generation = engine.generate(prompt, request, |_| ControlFlow::Continue(()))?;
    match generation.finish {
        Finish::Error(error) => Err(error),
        Finish::Interrupted => Err(Interrupted.into()),
        _ => Ok(generation),
    }
}
