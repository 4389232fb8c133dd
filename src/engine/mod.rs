//! Placement, the memory plan and loading. One loaded [`Engine`] answers many prompts.

mod budget;
mod identity;
mod loading;
mod pair;
mod placement;
mod plan;
mod setup;
mod sweep;
mod tuning;

use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::Result;

pub use budget::room_for;
pub use identity::fingerprint;
pub use pair::{Pair, Prompt};
pub use plan::{Plan, describe_footprint};
pub use setup::{DeviceName, Setup, comma_list};
pub use sweep::{BudgetSweep, Outcome};

use crate::decode::auto::Record;
use crate::decode::{Budget, Decoder, Drafter, Generation, Listener, Request, Stats};
use crate::draft::{Proposer, Scripted, Shape};
use crate::model::{Devices, Staged};
use crate::support::Monitor;

/// How far a script knows the answer beyond the last token asked for.
const REFERENCE_EXTRA: usize = 16;

/// A target and its draft, loaded on their devices, with all the memory that they will ever need.
pub struct Engine {
    devices: Devices,
    target: Staged,
    proposer: Option<Box<dyn Proposer>>,
    auto: budget::Auto,
    pub(crate) pair: Pair,
    pub(crate) plan: Plan,
    pub(crate) load_time: Duration,
}

impl Engine {
    /// The tokens of a prompt.
    pub fn encode(&self, prompt: Prompt<'_>) -> Result<Vec<u32>> {
        self.pair.encode(prompt)
    }

    /// Answers a prompt. `on_text` hears the text as it becomes final, and may call the run off.
    ///
    /// An error means that the request was refused and nothing ran. A failure during the run is a
    /// [`Finish::Error`](crate::Finish::Error), beside the text so far.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        request: &Request,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Generation> {
        request.check()?;
        self.pair.check_prompt(prompt, self.plan.context)?;
        let (generation, record) = self.decode(prompt, request, &mut on_text)?;
        // A text that does not repeat is no fault of n-gram lookup.
        if self.pair.models.draft_has_weights() && request.budget != Some(Budget::Nodes(0)) {
            judge_draft(&generation.stats, record, &*self.pair.monitor);
        }
        Ok(generation)
    }

    /// Under `auto`, also says how the draft has guessed.
    fn decode(
        &mut self,
        prompt: &[u32],
        request: &Request,
        listener: &mut Listener<'_>,
    ) -> Result<(Generation, Option<Record>)> {
        let budget = request.budget.unwrap_or(self.pair.setup.budget);
        let shape = self.shape(budget, request.chain)?;
        let reference =
            request.script.as_ref().map(|script| anyhow::Ok((script, self.reference_run(prompt, request)?)));
        let (reference, vocabulary) = (reference.transpose()?, self.pair.models.target.vocabulary());
        // One token takes no step, and so needs no measurement.
        let chooses = budget == Budget::Auto && shape.budget > 0 && request.max_tokens > 1;
        let mut policy = chooses.then(|| self.take_policy(request));

        let mut scripted;
        let mut decoder = Decoder { policy: policy.as_mut(), ..self.decoder(shape, request) };
        if let Some((script, text)) = reference.filter(|_| shape.budget > 0) {
            scripted = Scripted::new(script, text, vocabulary, decoder.drafter.take().map(|real| real.proposer));
            decoder.drafter = Some(Drafter::new(&mut scripted));
        }
        let generation = decoder.generate(prompt, listener);
        let record = policy.as_ref().map(|policy| policy.record);
        policy.into_iter().for_each(|policy| self.keep_policy(request, policy));
        Ok((generation, record))
    }

    fn decoder<'a>(&'a mut self, shape: Shape, request: &'a Request) -> Decoder<'a> {
        Decoder {
            devices: &mut self.devices,
            target: &mut self.target,
            drafter: self.proposer.as_mut().filter(|_| shape.budget > 0).map(|real| Drafter::new(&mut **real)),
            shape,
            policy: None,
            tokenizer: &self.pair.models.tokenizer,
            monitor: &*self.pair.monitor,
            context: self.plan.context,
            request,
        }
    }

    /// A script learns the answer from a plain run, which goes on past every stop so that one can fall inside a step.
    fn reference_run(&mut self, prompt: &[u32], request: &Request) -> Result<Vec<u32>> {
        let plain = Request {
            max_tokens: request.max_tokens.saturating_add(REFERENCE_EXTRA),
            sampling: request.sampling,
            ignore_eos: true,
            budget: Some(Budget::Nodes(0)),
            ..Request::default()
        };
        let (answer, _) = self.decode(prompt, &plain, &mut |_| ControlFlow::Continue(()))?;
        Ok([prompt, &answer.tokens].concat())
    }
}

/// A mistake in a draft raises no error and changes no output, so a poor result is the only sign of one.
fn judge_draft(stats: &Stats, record: Option<Record>, monitor: &dyn Monitor) {
    let (steps, drafted, accepted) = (stats.steps(), stats.drafted(), stats.accepted);
    // `auto` may pass over a draft that is right but slow, so there it is judged by its guesses, verified or not.
    let Record { guesses, right } = record.unwrap_or(Record { guesses: steps, right: accepted });
    if steps == 0 {
        monitor.notice("the draft was not used: the run ended before its first step");
    } else if drafted == 0 {
        monitor.notice("the draft proposed nothing: its guesses were too unlikely to verify, or its logits not finite");
    } else if (guesses >= 12 || guesses >= 4 && steps >= 64) && right * 8 < guesses {
        monitor.notice(&format!(
            "the target accepted almost nothing from the draft ({accepted} of {drafted} guesses in {steps} steps): \
             it may be made for another model, and --draft none would be faster"
        ));
    }
}
