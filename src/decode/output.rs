//! Takes the target's tokens one by one, so that a run ends at the same token however they were grouped into steps.

use anyhow::{Error, Result, ensure};

use super::stats::Clock;
use super::transcript::Transcript;
use super::{Listener, Request, Stats};
use crate::backend::Choice;
use crate::support::Interrupted;
use crate::text::Tokenizer;
use crate::tree::Tree;

/// Why a run ended. When one token meets several rules, the first of these counts.
#[derive(Debug)]
#[non_exhaustive]
pub enum Finish {
    /// A stop token.
    Eos,
    /// A stop string.
    Stop,
    /// The most new tokens.
    Length,
    /// The context is full.
    Context,
    /// The monitor or the listener called the run off.
    Interrupted,
    Error(Error),
}

/// The answer to one prompt, or as much of it as there was when the run ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Generation {
    /// Without the stop token or stop string.
    pub text: String,
    /// With the stop token, or the token that completed the stop string.
    pub tokens: Vec<u32>,
    /// If asked for, for each token: the target's best tokens and their log-probabilities, before temperature.
    pub logprobs: Vec<Vec<(u32, f32)>>,
    pub finish: Finish,
    pub stats: Stats,
    /// The lowest and highest logit for the first token.
    pub(crate) first_logits: Option<(f32, f32)>,
}

pub struct Output<'a, 'b> {
    request: &'a Request,
    tokenizer: &'a Tokenizer,
    /// The new tokens that the context has room for.
    room: usize,
    listener: &'a mut Listener<'b>,
    listening: bool,
    transcript: Transcript<'a>,
    tokens: Vec<u32>,
    logprobs: Vec<Vec<(u32, f32)>>,
    first_logits: Option<(f32, f32)>,
    finish: Option<Finish>,
    pub stats: Stats,
}

impl<'a, 'b> Output<'a, 'b> {
    pub fn new(request: &'a Request, tokenizer: &'a Tokenizer, room: usize, listener: &'a mut Listener<'b>) -> Self {
        let (tokens, logprobs, first_logits, finish, stats) = Default::default();
        let (transcript, listening) = (Transcript::new(&request.stop), true);
        Self {
            request,
            tokenizer,
            room,
            listener,
            listening,
            transcript,
            tokens,
            logprobs,
            first_logits,
            finish,
            stats,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.finish.is_some()
    }

    /// Takes the token that the prefill gave.
    pub fn first(&mut self, choice: &Choice) -> Result<()> {
        self.first_logits = choice.range;
        self.take(choice)?;
        self.stream();
        Ok(())
    }

    /// Takes the choices along a path until a rule ends the run, and records the step whatever happens.
    pub fn step(&mut self, tree: &Tree, path: &[usize], choices: &[Choice]) -> Result<()> {
        let before = self.tokens.len();
        let outcome =
            path.iter().try_for_each(|&node| if self.is_finished() { Ok(()) } else { self.take(&choices[node]) });
        let kept = self.tokens.len() - before;
        self.stats.step_tokens.push(kept);
        self.stats.step_nodes.push(tree.size() - 1);
        self.stats.accepted += kept.min(path.len() - 1);
        outcome
    }

    fn take(&mut self, choice: &Choice) -> Result<()> {
        ensure!(
            choice.range.is_some(),
            "the model's logits are not finite at new token {}: its file may be damaged",
            self.tokens.len() + 1
        );
        self.tokens.push(choice.token);
        if self.request.logprobs > 0 {
            self.logprobs.push(choice.top.clone());
        }
        self.finish = if self.tokenizer.is_stop(choice.token) && !self.request.ignore_eos {
            Some(Finish::Eos)
        } else if self.transcript.push(self.tokenizer.token_bytes(choice.token)) {
            Some(Finish::Stop)
        } else if self.tokens.len() == self.request.max_tokens {
            Some(Finish::Length)
        } else {
            (self.tokens.len() == self.room).then_some(Finish::Context)
        };
        Ok(())
    }

    pub fn stream(&mut self) {
        let text = self.transcript.release();
        if self.listening && !text.is_empty() && (self.listener)(text).is_break() {
            self.listening = false;
            self.finish.get_or_insert(Finish::Interrupted);
        }
    }

    pub fn close(mut self, outcome: Result<()>, mut clock: Clock) -> Generation {
        self.transcript.close();
        self.stream();
        clock.charge(|phases| &mut phases.other);
        let finish = match outcome {
            Ok(()) => self.finish.expect("the loop ends only on a rule or an error"),
            Err(error) if error.is::<Interrupted>() => Finish::Interrupted,
            Err(error) => Finish::Error(error),
        };
        self.stats.phases = clock.phases;
        let Self { transcript, tokens, logprobs, stats, first_logits, .. } = self;
        Generation { text: transcript.into_text(), tokens, logprobs, finish, stats, first_logits }
    }
}
