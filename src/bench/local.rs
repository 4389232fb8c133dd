//! Answers from our own engine.

use anyhow::Result;

use super::row::Mode;
use super::runner::{Answerer, Job, Outcome, WARM_UP_TOKENS};
use crate::decode::{Finish, Generation, Request, StatsDocument};
use crate::engine::{Engine, Run};
use crate::support::Interrupted;

pub struct Local<'a> {
    engine: Engine,
    /// What all jobs have in common.
    request: &'a Request,
    running: Vec<Running>,
    /// The jobs that were refused, and so ended as they started.
    refused: Vec<(usize, Outcome)>,
}

struct Running {
    ticket: usize,
    run: Run,
    prompt_length: usize,
    starts_in_reasoning: bool,
}

impl<'a> Local<'a> {
    pub fn new(engine: Engine, request: &'a Request) -> Self {
        Self { engine, request, running: Vec::new(), refused: Vec::new() }
    }

    fn request(&self, job: &Job<'_>) -> Request {
        let mut request = job.mode.request(self.request);
        request.sampling.iter_mut().for_each(|sampling| sampling.seed = sampling.seed.wrapping_add(job.sample.into()));
        request
    }

    fn begin(&mut self, ticket: usize, job: &Job<'_>, request: &Request) -> Result<(), String> {
        let prompt = job.case.tokens.as_ref()?;
        let run = self.engine.start(prompt, request).map_err(|error| format!("{error:#}"))?;
        let starts_in_reasoning = self.opens_reasoning(prompt);
        self.running.push(Running { ticket, run, prompt_length: prompt.len(), starts_in_reasoning });
        Ok(())
    }

    fn conclude(&mut self, running: Running) -> Result<(usize, Outcome)> {
        let Running { ticket, run, prompt_length, starts_in_reasoning } = running;
        let Generation { tokens, text, stats, finish, .. } = self.engine.finish(run);
        let ending = match finish {
            Finish::Eos => Ok("eos"),
            Finish::Stop => Ok("stop"),
            Finish::Length => Ok("length"),
            Finish::Context => Ok("context"),
            Finish::Error(error) => Err(format!("{error:#}")),
            Finish::Interrupted => return Err(Interrupted.into()),
        };
        let stats = StatsDocument::new(tokens.len(), &stats, self.engine.load_time());
        let (prompt_length, ending) = (Some(prompt_length), ending.map(str::to_owned));
        Ok((ticket, Outcome { tokens, text, stats, prompt_length, starts_in_reasoning, ending }))
    }

    fn opens_reasoning(&self, prompt: &[u32]) -> bool {
        let (tokenizer, end) = (self.engine.tokenizer(), &prompt[prompt.len().saturating_sub(16)..]);
        let text = Vec::from_iter(end.iter().flat_map(|&token| tokenizer.token_bytes(token).iter().copied()));
        text.trim_ascii_end().ends_with(b"<think>")
    }
}

impl Answerer for Local<'_> {
    fn warm_up(&mut self, jobs: &[Job<'_>]) -> Result<()> {
        let (context, parallel) = (self.engine.context(), self.engine.parallel());
        let fitting = jobs.iter().filter(|job| job.case.tokens.as_ref().is_ok_and(|prompt| prompt.len() < context));
        for mode in Mode::LOCAL {
            for (place, job) in fitting.clone().filter(|job| job.mode == mode).take(parallel).enumerate() {
                // The runs end one after another, so that passes of every size have been seen.
                let request = Request { max_tokens: WARM_UP_TOKENS + place, ignore_eos: true, ..self.request(job) };
                // Whatever fails here fails again in a row, where it is reported.
                let _ = self.begin(place, job, &request);
            }
            while !self.running.is_empty() {
                self.advance()?;
            }
        }
        Ok(self.engine.monitor().check()?)
    }

    fn start(&mut self, ticket: usize, job: &Job<'_>) -> Result<()> {
        let refusal = self.begin(ticket, job, &self.request(job)).err();
        self.refused.extend(refusal.map(|error| (ticket, Outcome::failed(error))));
        Ok(())
    }

    fn advance(&mut self) -> Result<Vec<(usize, Outcome)>> {
        let mut ended = std::mem::take(&mut self.refused);
        while ended.is_empty() {
            self.engine.advance();
            self.running.iter_mut().for_each(|running| drop(self.engine.collect(&mut running.run)));
            for running in Vec::from_iter(self.running.extract_if(.., |running| running.run.finish().is_some())) {
                ended.push(self.conclude(running)?);
            }
        }
        Ok(ended)
    }
}
