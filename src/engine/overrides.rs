//! What hidden flags do to one request. Each is a wrapper, around the proposer or around the back end's passes, so that
//! the loop runs as it always does.

use anyhow::{Result, bail};

use super::loaded::Engine;
use crate::backend::{Backend, Choice, Pass, ProgramId, Rows};
use crate::draft::{Script, Scripted};
use crate::model::PassWrapper;

#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// Proposes in place of the draft.
    pub script: Option<Script>,
    /// Makes the target's pass fail in this step, counted from one.
    pub fail_at_step: Option<usize>,
    /// Makes the target choose these tokens, and then a stop token.
    pub reply: Option<Vec<u32>>,
}

impl Engine {
    /// A script comes with the text that it is to guess: the prompt and its plain continuation.
    pub(super) fn apply_overrides(
        &mut self,
        overrides: &Overrides,
        script: Option<(&Script, Vec<u32>)>,
        prompt: usize,
    ) {
        let models = &self.pair.models;
        if let Some((script, text)) = script {
            self.proposer =
                Some(Box::new(Scripted::new(script, text, models.target.vocabulary(), self.proposer.take())));
        }
        self.target.wrapper = match (overrides.fail_at_step, &overrides.reply) {
            (Some(step), _) => Some(Box::new(FailingStep { step, seen: 0 })),
            (None, Some(reply)) => {
                let stop = (0..models.target.vocabulary() as u32).rfind(|&token| models.tokenizer.is_stop(token));
                Some(Box::new(ForcedReply { prompt, tokens: reply.clone(), stop }))
            }
            (None, None) => None,
        };
    }

    pub(super) fn remove_overrides(&mut self) {
        self.proposer = self.proposer.take().and_then(Scripted::unwrap);
        self.target.wrapper = None;
    }
}

struct FailingStep {
    step: usize,
    seen: usize,
}

impl PassWrapper for FailingStep {
    fn run(&mut self, backend: &mut dyn Backend, program: ProgramId, pass: &Pass<'_>) -> Result<Vec<Choice>> {
        if let Rows::Nodes { .. } = pass.rows {
            self.seen += 1;
            if self.seen == self.step {
                bail!("the device failed in step {}, as asked", self.step);
            }
        }
        backend.run(program, pass)
    }
}

struct ForcedReply {
    /// The prompt's length, which is the position of the first of the tokens.
    prompt: usize,
    tokens: Vec<u32>,
    /// A model that has none goes on by itself.
    stop: Option<u32>,
}

impl PassWrapper for ForcedReply {
    fn run(&mut self, backend: &mut dyn Backend, program: ProgramId, pass: &Pass<'_>) -> Result<Vec<Choice>> {
        let mut choices = backend.run(program, pass)?;
        for (row, choice) in choices.iter_mut().enumerate() {
            let token = self.tokens.get(pass.position(row) + 1 - self.prompt).copied().or(self.stop);
            choice.token = token.unwrap_or(choice.token);
        }
        Ok(choices)
    }
}
