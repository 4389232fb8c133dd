//! Answers from our own engine.

use std::ops::ControlFlow;

use anyhow::Result;

use super::row::Mode;
use super::runner::{Answerer, Job, Outcome, WARM_UP_TOKENS};
use crate::decode::{Finish, Generation, Request, StatsDocument};
use crate::engine::Engine;
use crate::support::Interrupted;

pub struct Local<'a> {
    engine: Engine,
    /// What all jobs have in common.
    request: &'a Request,
    ended: Vec<(usize, Outcome)>,
}

impl<'a> Local<'a> {
    pub fn new(engine: Engine, request: &'a Request) -> Self {
        Self { engine, request, ended: Vec::new() }
    }

    fn request(&self, job: &Job<'_>) -> Request {
        let mut request = job.mode.request(self.request);
        request.sampling.iter_mut().for_each(|sampling| sampling.seed = sampling.seed.wrapping_add(job.sample.into()));
        request
    }

    fn outcome(&self, prompt: &[u32], generation: Generation) -> Result<Outcome, Interrupted> {
        let Generation { tokens, text, stats, finish, .. } = generation;
        let ending = match finish {
            Finish::Eos => Ok("eos"),
            Finish::Stop => Ok("stop"),
            Finish::Length => Ok("length"),
            Finish::Context => Ok("context"),
            Finish::Error(error) => Err(format!("{error:#}")),
            Finish::Interrupted => return Err(Interrupted),
        };
        Ok(Outcome {
            stats: StatsDocument::new(tokens.len(), &stats, self.engine.load_time()),
            tokens,
            text,
            prompt_length: Some(prompt.len()),
            starts_in_reasoning: self.opens_reasoning(prompt),
            ending: ending.map(str::to_owned),
        })
    }

    fn opens_reasoning(&self, prompt: &[u32]) -> bool {
        let (tokenizer, end) = (self.engine.tokenizer(), &prompt[prompt.len().saturating_sub(16)..]);
        let text = Vec::from_iter(end.iter().flat_map(|&token| tokenizer.token_bytes(token).iter().copied()));
        text.trim_ascii_end().ends_with(b"<think>")
    }
}

impl Answerer for Local<'_> {
    fn warm_up(&mut self, jobs: &[Job<'_>]) -> Result<()> {
        let context = self.engine.context();
        let mut prompts = jobs.iter().filter_map(|job| job.case.tokens.as_ref().ok());
        let Some(prompt) = prompts.find(|prompt| prompt.len() < context) else { return Ok(()) };
        for mode in Mode::LOCAL.into_iter().filter(|&mode| jobs.iter().any(|job| job.mode == mode)) {
            let request = Request { max_tokens: WARM_UP_TOKENS, ignore_eos: true, ..mode.request(self.request) };
            // Whatever fails here fails again in a row, where it is reported.
            let _ = self.engine.generate(prompt, &request, |_| ControlFlow::Continue(()));
        }
        Ok(self.engine.monitor().check()?)
    }

    fn start(&mut self, ticket: usize, job: &Job<'_>) -> Result<()> {
        let request = self.request(job);
        let outcome = match &job.case.tokens {
            Ok(prompt) => match self.engine.generate(prompt, &request, |_| ControlFlow::Continue(())) {
                Ok(generation) => self.outcome(prompt, generation)?,
                Err(error) => Outcome::failed(format!("{error:#}")),
            },
            Err(error) => Outcome::failed(error.clone()),
        };
        self.ended.push((ticket, outcome));
        Ok(())
    }

    fn advance(&mut self) -> Result<Vec<(usize, Outcome)>> {
        Ok(std::mem::take(&mut self.ended))
    }
}
