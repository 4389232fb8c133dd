//! A target and its draft, opened and checked, with their devices. No weight has been read yet.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::models::Models;
use super::placement::Placement;
use super::plan::{Plan, Planner, most_nodes};
use super::prompt::Prompt;
use super::setup::{DeviceName, Setup};
use crate::chat::{ChatPrompt, Conversation};
use crate::decode::{Budget, Request};
use crate::draft::Shape;
use crate::hub::{LocatedPair, is_built_in_draft, locate, locate_pair};
use crate::support::setting::{BUDGET, DRAFT_DEVICE, DRAFT_SET};
use crate::support::{Monitor, workers};

/// A bad header is refused within this time, and so before a GPU is opened for nothing.
const HEAD_START: Duration = Duration::from_millis(20);

pub struct Pair {
    pub setup: Setup,
    pub files: LocatedPair,
    pub models: Models,
    pub placement: Placement,
    pub monitor: Arc<dyn Monitor>,
    /// Opening and planning, downloads excluded.
    pub open_time: Duration,
}

impl Pair {
    pub fn open(setup: &Setup, monitor: Arc<dyn Monitor>) -> Result<Self> {
        setup.check()?;
        Placement::check(setup)?;
        workers::set_limit(setup.threads);
        let mut files = locate_files(setup, &*monitor)?;
        let began = Instant::now();
        // Opening a GPU takes half a second, in which a large vocabulary can be read.
        let (models, placement) = thread::scope(|scope| {
            let (sender, receiver) = mpsc::channel();
            let (files, listener) = (&files, &*monitor);
            let read = move || sender.send(Models::read(files, setup, listener)).ok();
            thread::Builder::new().spawn_scoped(scope, read).context("cannot start a thread")?;
            // Whether the draft needs the device that was named for it may depend on the target's file.
            let patience = if setup.draft_device == DeviceName::Auto { HEAD_START } else { Duration::MAX };
            let early = receiver.recv_timeout(patience).ok().transpose()?;
            let placement = Placement::open(setup, early.as_ref().is_none_or(Models::draft_has_weights), &monitor);
            anyhow::Ok((early.map_or_else(|| receiver.recv()?, Ok)?, placement?))
        })?;
        files.draft_name = files.draft_name.or(models.draft.as_ref().map(|draft| draft.kind().to_owned()));
        report_idle_settings(setup, &models, &*monitor);
        Ok(Self { setup: setup.clone(), files, models, placement, monitor, open_time: began.elapsed() })
    }

    /// Gives the setup, which asks for one slot, as many up to `most` as memory can spare. Returns their number.
    pub fn add_spare_slots(&mut self, most: usize, context: Option<usize>) -> Result<usize> {
        self.setup.parallel = self.timed(|planner| planner.spare_slots(most, context))?;
        Ok(self.setup.parallel)
    }

    /// The longest context that fits.
    pub fn largest_context(&mut self) -> Result<usize> {
        self.timed(|planner| planner.largest_context())
    }

    /// Settles the placement and the kernels. What cannot fit is refused, with the numbers and with what would.
    pub fn plan(&mut self, context: usize) -> Result<Plan> {
        self.timed(|planner| planner.plan(context))
    }

    /// The longest context up to `most` that fits on the devices that `least` would get.
    pub fn context_between(&mut self, least: usize, most: usize) -> Result<usize> {
        self.timed(|planner| planner.context_between(least, most))
    }

    /// As [`plan`](Self::plan), taking each card's own kernels on trust, so that nothing is compiled or run.
    pub fn dry_plan(&mut self, context: usize) -> Result<Plan> {
        self.timed(|planner| planner.dry_plan(context))
    }

    fn timed<T>(&mut self, plan: impl FnOnce(&mut Planner<'_>) -> Result<T>) -> Result<T> {
        let (began, Self { setup, models, placement, monitor, .. }) = (Instant::now(), &mut *self);
        let plan = plan(&mut Planner { setup, models, placement, monitor: &**monitor });
        self.open_time += began.elapsed();
        plan
    }

    /// Whether a request's chains or trees take guesses from lookup.
    pub fn uses_lookup(&self, request: &Request, chain: bool) -> bool {
        self.models.draft.as_ref().is_some_and(|draft| request.uses_lookup(chain, draft.has_weights()))
    }

    pub fn encode(&self, Prompt::Raw(text): Prompt<'_>) -> Result<Vec<u32>> {
        self.models.tokenizer.encode_raw(text)
    }

    pub fn encode_chat(&self, conversation: &Conversation) -> Result<ChatPrompt> {
        let prompt = self.models.chat.prompt(conversation)?;
        prompt.notices.iter().for_each(|notice| self.monitor.notice(notice));
        Ok(prompt)
    }

    pub fn check_prompt(&self, prompt: &[u32], context: usize) -> Result<()> {
        self.models.check_prompt(prompt, context)
    }

    /// The largest trees that a budget stands for.
    pub fn shape(&self, budget: Budget, chain: bool) -> Shape {
        Shape { budget: most_nodes(budget, &self.setup, &self.models, &self.placement), chain }
    }

    /// What each site runs on.
    pub fn hardware(&self) -> Vec<String> {
        self.placement.hardware()
    }
}

fn locate_files(setup: &Setup, monitor: &dyn Monitor) -> Result<LocatedPair> {
    if setup.is_plain() || setup.draft.as_deref().is_some_and(is_built_in_draft) {
        return Ok(LocatedPair { model: locate(&setup.model, monitor)?, draft: None, draft_name: None });
    }
    locate_pair(&setup.model, setup.draft.as_deref(), monitor)
}

/// Says so if a setting about the draft will have no effect.
fn report_idle_settings(setup: &Setup, models: &Models, monitor: &dyn Monitor) {
    if models.draft_has_weights() || setup.scripted {
        return;
    }
    if setup.is_plain() && setup.draft.is_some() && !setup.declines_draft() {
        monitor.notice(&format!("{BUDGET} 0 is plain decoding: the draft is not loaded"));
    }
    let idle = [
        (BUDGET, setup.is_plain() && matches!(setup.budget, Budget::Nodes(1..))),
        (DRAFT_SET, !setup.draft_set.is_empty()),
        (DRAFT_DEVICE, setup.draft_device != DeviceName::Auto),
    ];
    let when = if setup.is_plain() { "without a draft" } else { "on n-gram lookup" };
    for (setting, _) in idle.iter().filter(|(_, given)| *given) {
        monitor.notice(&format!("{setting} has no effect {when}"));
    }
}
