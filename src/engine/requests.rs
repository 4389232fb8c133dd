//! A request is started, advanced step by step, and finished.

use std::ops::ControlFlow;

use anyhow::Result;

use super::loaded::Engine;
use super::overrides::Overrides;
use super::prompt::Prompt;
use crate::budget::Mode;
use crate::budget::auto::Record;
use crate::chat::{ChatPrompt, Conversation};
use crate::constraint::{Constraint, parse_schema};
use crate::decode::{Budget, Generation, Request, Run, StepOutput};
use crate::draft::Script;
use crate::prefix::Miss;
use crate::support::setting::DRAFT;
use crate::support::{Interrupted, Monitor, Refusal};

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

    /// Starts to answer a prompt. An engine runs one request at a time, so any earlier [`Run`] cannot go on.
    ///
    /// An error means that the request was refused and nothing ran.
    pub fn start(&mut self, prompt: &[u32], request: &Request) -> Result<Run> {
        self.start_with(prompt, request, &Overrides::default())
    }

    /// Runs one pass over a part of the prompt, which gives no token unless it is the last, or one step of decoding.
    ///
    /// A failure ends the run with a [`Finish::Error`](crate::Finish::Error). A run that has ended gives nothing more.
    pub fn step(&mut self, run: &mut Run) -> StepOutput {
        if self.current != Some(run.began) {
            run.fail(
                Refusal("the engine has started another request since this one".into()).into(),
                &*self.pair.monitor,
            );
        }
        self.decoder().step(run)
    }

    /// The answer and its figures. A run that has not ended is [`Finish::Interrupted`](crate::Finish::Interrupted).
    pub fn finish(&mut self, mut run: Run) -> Generation {
        // A prompt that was given up is often sent again.
        let is_half_read = run.is_prefilling() && run.position > run.stats().cached_tokens;
        let cache = self.cache.as_mut().filter(|_| self.current == Some(run.began) && is_half_read);
        let saved = cache.map_or(Ok(()), |cache| cache.checkpoint(&mut self.devices, run.position));
        run.fail(saved.err().unwrap_or_else(|| Interrupted.into()), &*self.pair.monitor);
        // A text that does not repeat is no fault of n-gram lookup.
        if self.current == Some(run.began) && self.pair.models.draft_has_weights() && run.shape.budget > 0 {
            judge_draft(&run, self.policies.current().map(|policy| policy.record), &*self.pair.monitor);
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
        let budget = request.budget.unwrap_or(self.pair.setup.budget);
        let shape = self.shape(budget, request.chain)?;
        let script = overrides.script.as_ref().filter(|_| shape.budget > 0);
        let script: Option<(&Script, _)> = script.zip(script.map(|_| self.reference_run(prompt, request)).transpose()?);

        self.remove_overrides();
        self.policies.release();
        // One token takes no step, and so needs no measurement.
        if budget == Budget::Auto && shape.budget > 0 && request.max_tokens > 1 {
            let tuning = self.tuning();
            // What a script teaches a policy says nothing about the draft.
            let mode = script.is_none().then(|| Mode::of(request));
            self.policies.choose(mode, self.pair.uses_lookup(request, request.chain), &tuning);
        }
        self.apply_overrides(overrides, script, prompt.len());

        // A forced reply need not follow the grammar.
        let request = &Request {
            constraint: request.constraint.clone().filter(|_| overrides.reply.is_none()),
            ..request.clone()
        };
        let mut run = Run::new(prompt, request, shape, &self.pair.models.tokenizer, self.plan.context);
        (run.position, run.output.stats.cache_miss) = match &mut self.cache {
            Some(cache) => cache.begin(prompt, &request.checkpoints, !request.prompt_logprobs),
            None => (0, Some(Miss::Off)),
        };
        run.output.stats.cached_tokens = run.position;
        self.current = Some(run.began);
        Ok(run)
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
fn judge_draft(run: &Run, record: Option<Record>, monitor: &dyn Monitor) {
    let (steps, drafted, accepted) = (run.stats().steps(), run.stats().drafted(), run.stats().accepted_by.draft);
    // `auto` may pass over a draft that is right but slow, so there it is judged by its guesses, verified or not.
    let Record { guesses, right } = record.unwrap_or(Record { guesses: steps, right: accepted });
    if steps == 0 {
        monitor.notice("the draft was not used: the run ended before its first step");
    } else if run.has_guessed == Some(false) {
        monitor.notice("the draft proposed nothing: its logits may not be finite");
    } else if (guesses >= 12 || guesses >= 4 && steps >= 64) && right * 8 < guesses {
        monitor.notice(&format!(
            "the target accepted almost nothing from the draft ({accepted} of {drafted} guesses in {steps} steps): \
             it may be made for another model, and {DRAFT} none would be faster"
        ));
    }
}
