//! Takes the target's tokens one by one, so that a run ends at the same token however they were grouped into steps.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Error, Result};

use super::proposal::Proposal;
use super::request::Request;
use super::stats::Stats;
use super::trace::StepTrace;
use super::transcript::Transcript;
use crate::backend::Choice;
use crate::draft::{Ending, Source};
use crate::support::{Interrupted, RequestFailure};
use crate::text::Tokenizer;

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
    /// The monitor or the caller called the run off.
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
    /// The stop string that ended the text.
    pub stop: Option<String>,
    pub stats: Stats,
    /// The lowest and highest logit for the first token.
    pub(crate) first_logits: Option<(f32, f32)>,
    /// If asked for, what the target made of each of the prompt's tokens after the first.
    pub(crate) prompt_logprobs: Vec<Choice>,
}

/// One new token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Token {
    pub id: u32,
    /// The text that became final with it. Half a character, or what may begin a stop string, comes with a later token.
    pub text: String,
    /// Its log-probability before temperature, if the request asks for any.
    pub logprob: Option<f32>,
    /// The target's best tokens in its place, as many as were asked for.
    pub top: Vec<(u32, f32)>,
    pub source: Source,
    /// The step that this is the first token of, if the request traces its steps.
    pub(crate) step: Option<Arc<StepTrace>>,
}

/// What one step added to the answer.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StepOutput {
    pub tokens: Vec<Token>,
    /// The text of those tokens. If the step failed, what had been held back follows it.
    pub text: String,
}

pub struct Output {
    pub request: Request,
    tokenizer: Arc<Tokenizer>,
    /// The new tokens that the context has room for.
    room: usize,
    stop_tokens: Vec<u32>,
    transcript: Transcript,
    tokens: Vec<u32>,
    logprobs: Vec<Vec<(u32, f32)>>,
    first_logits: Option<(f32, f32)>,
    prompt_logprobs: Vec<Choice>,
    /// What the caller has yet to hear.
    unheard: StepOutput,
    /// When the latest step, or the prefill, gave its tokens.
    last_step: Instant,
    finish: Option<Finish>,
    pub stats: Stats,
}

impl Output {
    pub fn new(request: Request, tokenizer: Arc<Tokenizer>, room: usize) -> Self {
        let (tokens, logprobs, first_logits, prompt_logprobs, unheard, finish, stats) = Default::default();
        let transcript = Transcript::new(request.stop.clone(), request.phase);
        let stop_tokens = request.all_stop_tokens(&tokenizer);
        Self {
            request,
            tokenizer,
            room,
            stop_tokens,
            transcript,
            tokens,
            logprobs,
            first_logits,
            prompt_logprobs,
            unheard,
            last_step: Instant::now(),
            finish,
            stats,
        }
    }

    pub fn finish(&self) -> Option<&Finish> {
        self.finish.as_ref()
    }

    pub fn last_token(&self) -> Option<u32> {
        self.tokens.last().copied()
    }

    pub fn ending(&self) -> Ending<'_> {
        Ending {
            stop_tokens: &self.stop_tokens,
            tokens_left: self.request.max_tokens.min(self.room) - self.tokens.len(),
        }
    }

    pub fn score_prompt(&mut self, choices: Vec<Choice>) -> Result<()> {
        if choices.iter().any(|choice| choice.range.is_none()) {
            return Err(RequestFailure(
                "the model's logits are not finite in the prompt: its file may be damaged".into(),
            )
            .into());
        }
        self.prompt_logprobs.extend(choices);
        Ok(())
    }

    /// Takes the token that the prefill gave.
    pub fn first(&mut self, choice: &Choice) -> Result<()> {
        (self.first_logits, self.last_step) = (choice.range, Instant::now());
        self.take(choice, Source::Target)
    }

    /// Takes the choices along a path until a rule ends the run, and records the step whatever happens.
    pub fn step(&mut self, proposal: &Proposal, path: &[usize], choices: &[Choice]) -> Result<()> {
        let before = self.tokens.len();
        // The choice at a node is the token of the next node on the path.
        let sources = path[1..].iter().map(|&node| proposal.source(node)).chain([Source::Target]);
        let outcome = path.iter().zip(sources).try_for_each(|(&node, source)| match self.finish {
            None => self.take(&choices[node], source),
            Some(_) => Ok(()),
        });
        let kept = self.tokens.len() - before;
        self.stats.step_tokens.push(kept);
        self.stats.step_nodes.push(proposal.growth.tree.size() - 1);
        path[1..].iter().take(kept).for_each(|&node| self.stats.accepted_by.count(proposal.source(node)));
        if self.request.traces_steps && kept > 0 {
            let time = std::mem::replace(&mut self.last_step, Instant::now()).elapsed();
            let first = self.unheard.tokens.len() - kept;
            let trace = StepTrace::new(&proposal.growth, path, &self.unheard.tokens[first..], time, &self.tokenizer);
            self.unheard.tokens[first].step = Some(Arc::new(trace));
        }
        outcome
    }

    fn take(&mut self, choice: &Choice, source: Source) -> Result<()> {
        if choice.range.is_none() {
            let number = self.tokens.len() + 1;
            let cause = format!("the model's logits are not finite at new token {number}: its file may be damaged");
            return Err(RequestFailure(cause).into());
        }
        let id = choice.token;
        self.tokens.push(id);
        if self.request.logprobs > 0 {
            self.logprobs.push(choice.top.clone());
        }
        self.finish = if self.ending().stop_tokens.contains(&id) {
            Some(Finish::Eos)
        } else if self.spell(id) {
            Some(Finish::Stop)
        } else if self.tokens.len() == self.request.max_tokens {
            Some(Finish::Length)
        } else {
            (self.tokens.len() == self.room).then_some(Finish::Context)
        };
        let logprob = (self.request.logprobs > 0).then_some(choice.logprob);
        let text = self.release();
        self.unheard.tokens.push(Token { id, text, logprob, top: choice.top.clone(), source, step: None });
        Ok(())
    }

    /// Adds the newest token to the text. True if it completes a stop string.
    fn spell(&mut self, id: u32) -> bool {
        self.transcript.may_stop = self.tokens.len() > self.request.min_tokens;
        let printed = self.tokenizer.token_bytes(id);
        if printed.is_empty() {
            return self.transcript.push_unprinted(&String::from_utf8_lossy(self.tokenizer.spelling(id)));
        }
        let is_first_word = self.tokens.len() == 1 && self.request.opens_text && self.tokenizer.has_space_prefix();
        self.transcript.push(printed.strip_prefix(b" ").filter(|_| is_first_word).unwrap_or(printed))
    }

    /// Ends the run, unless it has ended already.
    pub fn fail(&mut self, error: Error) {
        self.finish.get_or_insert(if error.is::<Interrupted>() { Finish::Interrupted } else { Finish::Error(error) });
        self.release();
    }

    /// Passes on the text that has become final, which at the end of the run is all of it.
    fn release(&mut self) -> String {
        if self.finish.is_some() {
            self.transcript.close();
        }
        let text = self.transcript.release();
        self.unheard.text += &text;
        text
    }

    /// What has been added since the last call.
    pub fn drain(&mut self) -> StepOutput {
        std::mem::take(&mut self.unheard)
    }

    pub fn into_generation(self) -> Generation {
        let Self { transcript, tokens, logprobs, stats, first_logits, prompt_logprobs, finish, .. } = self;
        let (finish, stop) = (finish.expect("the run has ended"), transcript.stop().map(str::to_owned));
        Generation {
            text: transcript.into_text(),
            tokens,
            logprobs,
            finish,
            stop,
            stats,
            first_logits,
            prompt_logprobs,
        }
    }
}
