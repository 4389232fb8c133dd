//! A request is started, advanced step by step, and finished.

use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;

use super::loaded::Engine;
use super::prompt::Prompt;
use super::run::Run;
use crate::chat::{ChatPrompt, Conversation};
use crate::constraint::{Constraint, parse_schema};
use crate::decode::{Budget, FirstGuesses, Generation, Mode, Overrides, Profile, Request, RunState, Stats, StepOutput};
use crate::support::Monitor;
use crate::support::setting::DRAFT;

/// How far a script knows the answer beyond the last token asked for.
const REFERENCE_EXTRA: usize = 16;

impl Engine {
    /// The tokens of a prompt.
    pub fn encode(&self, prompt: Prompt<'_>) -> Result<Vec<u32>> {
        self.pair.encode(prompt)
    }

    /// A whole conversation, through the model's chat template. Spellings of control tokens in it stay text.
    pub fn encode_chat(&self, conversation: &Conversation) -> Result<ChatPrompt> {
        self.pair.encode_chat(conversation)
    }

    /// Compiles the text of a JSON schema, for [`Request::constraint`]. One that cannot be enforced is refused.
    pub fn json_schema(&self, schema: &str) -> Result<Constraint> {
        self.pair.models.grammars.json_schema(&parse_schema(schema)?)
    }

    /// Starts to answer a prompt. Up to [`Setup::parallel`](crate::Setup::parallel) runs go on together, and
    /// any others wait for them to end.
    ///
    /// An error means that the request was refused and nothing ran.
    pub fn start(&mut self, prompt: &[u32], request: &Request) -> Result<Run> {
        self.start_with(prompt, request, &Overrides::default())
    }

    /// Runs one pass for the runs in progress: over parts of their prompts, or one step of decoding. Each keeps its new tokens
    /// until they are [collected](Self::collect).
    ///
    /// A failure ends a run with a [`Finish::Error`](crate::Finish::Error). Only a failure of the devices ends all.
    pub fn advance(&mut self) {
        self.scheduler.advance(&mut self.decoder, &mut self.policy);
    }

    /// Brings a run's handle up to date, and returns what its answer has gained. A run that has ended gives nothing more.
    ///
    /// # Panics
    /// If the run is another engine's.
    pub fn collect(&mut self, run: &mut Run) -> StepOutput {
        if run.answer.is_some() {
            return StepOutput::default();
        }
        let state = self.scheduler.find(&run.handle).expect("a run belongs to the engine that started it");
        (run.is_waiting, run.is_prefilling) = (!state.lease.is_admitted(), state.is_prefilling());
        run.stats.update(state.stats());
        let output = state.output.drain();
        if state.finish().is_some() {
            run.answer = Some(self.conclude(&run.handle));
        }
        output
    }

    /// [Advances](Self::advance) the engine, unless this run has ended, and [collects](Self::collect) this run. A pass over
    /// its prompt gives no token unless it is the last.
    pub fn step(&mut self, run: &mut Run) -> StepOutput {
        if run.answer.is_none() {
            self.advance();
        }
        self.collect(run)
    }

    /// The answer and its figures. A run that has not ended is [`Finish::Interrupted`](crate::Finish::Interrupted).
    pub fn finish(&mut self, run: Run) -> Generation {
        run.answer.unwrap_or_else(|| self.conclude(&run.handle))
    }

    fn conclude(&mut self, handle: &Arc<()>) -> Generation {
        let run =
            self.scheduler.remove(&mut self.decoder, handle).expect("a run belongs to the engine that started it");
        // A text that does not repeat is no fault of n-gram lookup.
        if self.pair.models.draft_has_weights() && run.shape.budget > 0 {
            judge_draft(&run, &*self.pair.monitor);
        }
        run.into_generation()
    }

    /// Answers a prompt. `on_text` hears the text as it becomes final, and may call the run off.
    ///
    /// An error means that the request was refused and nothing ran. A failure during the run is a
    /// [`Finish::Error`](crate::Finish::Error), beside the text so far.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        request: &Request,
        on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Generation> {
        let run = self.start(prompt, request)?;
        Ok(self.complete(run, on_text))
    }

    /// Steps until the run ends or `on_text` calls it off.
    pub(crate) fn complete(&mut self, mut run: Run, mut on_text: impl FnMut(&str) -> ControlFlow<()>) -> Generation {
        while run.finish().is_none() {
            let text = self.step(&mut run).text;
            if !text.is_empty() && on_text(&text).is_break() {
                break;
            }
        }
        self.finish(run)
    }

    pub(crate) fn start_with(&mut self, prompt: &[u32], request: &Request, overrides: &Overrides) -> Result<Run> {
        request.check()?;
        request.constraint.iter().try_for_each(|constraint| self.pair.models.grammars.check(constraint))?;
        self.pair.check_prompt(prompt, self.plan.context)?;
        let limits = request.limits(&self.pair.models.tokenizer, self.pair.models.target.vocabulary())?;
        let budget = request.budget.unwrap_or(self.pair.setup.budget);
        let shape = self.shape(budget, request.chain)?;
        let overrides = self.complete_overrides(overrides, prompt, request, shape.budget > 0)?;
        self.scheduler.sweep(&mut self.decoder);
        self.started += 1;
        // One token takes no step, and so needs no measurement.
        let profile = (budget == Budget::Auto && shape.budget > 0 && request.max_tokens > 1).then(|| Profile {
            mode: Mode::of(request),
            lookup: self.pair.uses_lookup(request, request.chain),
            // What a script teaches the policy says nothing about the draft.
            apart: if overrides.script.is_some() { self.started } else { 0 },
        });
        if let Some(profile) = profile {
            self.find_costs();
            self.policy.start_prompt(profile);
        }

        // A forced reply need not follow the grammar.
        let request = &Request {
            constraint: request.constraint.clone().filter(|_| overrides.reply.is_none()),
            ..request.clone()
        };
        let mut state = RunState::new(prompt, request, shape, &self.pair.models.tokenizer, self.plan.context);
        state.rules.limits = limits;
        let handle = Arc::new(());
        (state.handle, state.profile, state.overrides) = (Arc::downgrade(&handle), profile, overrides);
        let is_short = self.decoder.target.is_short(prompt);
        state.lease = self.scheduler.pool.lease(prompt, is_short, &request.checkpoints, !request.prompt_logprobs);
        self.scheduler.add(&mut self.decoder, state);
        let mut run = Run { handle, stats: Stats::default(), is_waiting: true, is_prefilling: true, answer: None };
        self.collect(&mut run);
        Ok(run)
    }

    fn complete_overrides(
        &mut self,
        given: &Overrides,
        prompt: &[u32],
        request: &Request,
        has_trees: bool,
    ) -> Result<Overrides> {
        let script = given.script.clone().filter(|_| has_trees);
        let reference = script.as_ref().map(|_| self.reference_run(prompt, request)).transpose()?.unwrap_or_default();
        let stop = self.pair.models.tokenizer.stop_tokens().iter().copied().max();
        Ok(Overrides { script, reference, stop, ..given.clone() })
    }

    /// A script learns the answer from a plain run, which goes on past every stop so that one can fall inside a step.
    fn reference_run(&mut self, prompt: &[u32], request: &Request) -> Result<Vec<u32>> {
        let plain = Request {
            max_tokens: request.max_tokens.saturating_add(REFERENCE_EXTRA),
            stop: Vec::new(),
            ignore_eos: true,
            budget: Some(Budget::Nodes(0)),
            chain: false,
            ..request.clone()
        };
        Ok([prompt, &self.generate(prompt, &plain, |_| ControlFlow::Continue(()))?.tokens].concat())
    }
}

/// A mistake in a draft raises no error and changes no output, so a poor result is the only sign of one.
fn judge_draft(run: &RunState, monitor: &dyn Monitor) {
    let (steps, drafted, accepted) = (run.stats().steps(), run.stats().drafted(), run.stats().accepted_by.draft);
    // `auto` may pass over a draft that is right but slow, so there it is judged by its guesses, verified or not.
    let FirstGuesses { steps: drafted_steps, made, right } = run.first_guesses;
    let (guesses, right) = if run.profile.is_some() { (made, right) } else { (steps, accepted) };
    if steps == 0 {
        monitor.notice("the draft was not used: the run ended before its first step");
    } else if drafted_steps > 0 && made == 0 {
        monitor.notice("the draft proposed nothing: its logits may not be finite");
    } else if (guesses >= 12 || guesses >= 4 && steps >= 64) && right * 8 < guesses {
        monitor.notice(&format!(
            "the target accepted almost nothing from the draft ({accepted} of {drafted} guesses in {steps} steps): \
             it may be made for another model, and {DRAFT} none would be faster"
        ));
    }
}
