//! The runs of one request: one for each choice of each prompt. They run together, and the client hears of them in order.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;

use super::answer::{Prompted, Update};
use super::error::ApiError;
use super::journal::{Counts, Outcome, Record};
use super::narration::Narration;
use super::queue::Job;
use crate::decode::{Finish, Request, StatsDocument};
use crate::engine::{Engine, Overrides, Run};
use crate::tree::Sampling;

struct Choice {
    prompt_tokens: usize,
    /// `None` once the choice has ended.
    running: Option<(Run, Narration)>,
    has_begun: bool,
    /// What the client has yet to hear.
    updates: Vec<Update>,
}

pub struct Choices {
    pub job: Job,
    pub record: Record,
    overrides: Overrides,
    /// The choices that have been started, and those of them that the client has not heard the end of.
    started: usize,
    open: VecDeque<Choice>,
}

impl Choices {
    pub fn new(job: Job, overrides: Overrides) -> Self {
        Self { record: Record::unstarted(job.arrived), job, overrides, started: 0, open: VecDeque::new() }
    }

    pub fn running(&self) -> usize {
        self.open.iter().filter(|choice| choice.running.is_some()).count()
    }

    pub fn has_more(&self) -> bool {
        self.started < self.job.work.prompts.len() * self.job.work.choices
    }

    /// Starts the next choice. Those of one prompt have seeds in a row.
    pub fn start(&mut self, engine: &mut Engine) -> Result<()> {
        let work = &self.job.work;
        let (prompt, choice) = (self.started / work.choices, (self.started % work.choices) as u64);
        let reseeded = |sampling: Sampling| Sampling { seed: sampling.seed.wrapping_add(choice), ..sampling };
        let request = Request { sampling: work.request.sampling.map(reseeded), ..work.request.clone() };
        let tokens = work.prompts[prompt].tokens();
        let running = (engine.start_with(tokens, &request, &self.overrides)?, Narration::new(Arc::clone(work), prompt));
        self.open.push_back(Choice {
            prompt_tokens: tokens.len(),
            running: Some(running),
            has_begun: false,
            updates: Vec::new(),
        });
        self.started += 1;
        Ok(())
    }

    /// Passes on what the runs have gained. Returns the outcome once the request has one.
    pub fn relay(&mut self, engine: &mut Engine) -> Result<Option<Outcome>> {
        if self.job.is_abandoned() {
            return Ok(Some(Outcome::Abandoned));
        }
        for choice in &mut self.open {
            if !choice.collect(engine, &self.job, &mut self.record)? {
                return Ok(Some(Outcome::Failed(ApiError::shutting_down())));
            }
        }
        while let Some(choice) = self.open.front_mut() {
            let reason =
                if let Some(Update::End(ending)) = choice.updates.last() { Some(ending.reason.name()) } else { None };
            self.job.send(std::mem::take(&mut choice.updates));
            let Some(reason) = reason else { break };
            self.open.pop_front();
            if self.open.is_empty() && !self.has_more() {
                return Ok(Some(Outcome::Answered(reason)));
            }
        }
        Ok(None)
    }

    /// Calls off the runs that are left, and counts what they have done. The client hears the first choice as far as it got.
    pub fn call_off(&mut self, engine: &mut Engine) {
        self.job.send(self.open.front_mut().map(|choice| std::mem::take(&mut choice.updates)).unwrap_or_default());
        for Choice { prompt_tokens, running, has_begun, .. } in self.open.drain(..) {
            let Some((run, narration)) = running.filter(|_| has_begun) else { continue };
            self.record.counts.add(&Counts::of_run(prompt_tokens, narration.generated, &engine.finish(run).stats));
        }
    }
}

impl Choice {
    /// Turns the run's new tokens into updates. False if the engine has been interrupted.
    fn collect(&mut self, engine: &mut Engine, job: &Job, record: &mut Record) -> Result<bool> {
        let Some((run, narration)) = &mut self.running else { return Ok(true) };
        let tokens = engine.collect(run).tokens;
        if run.is_waiting() {
            return Ok(true);
        }
        if !std::mem::replace(&mut self.has_begun, true) {
            record.begin(job.arrived, run.stats());
            self.updates
                .push(Update::Begin(Prompted { tokens: self.prompt_tokens, cached: run.stats().cached_tokens }));
        }
        for token in tokens {
            record.first_token.get_or_insert_with(|| job.arrived.elapsed());
            narration.push(token);
        }
        self.updates.extend(narration.take());
        let has_ended = |(run, narration): &mut (Run, Narration)| run.finish().is_some() || narration.is_complete();
        let Some((run, narration)) = self.running.take_if(has_ended) else { return Ok(true) };
        let generation = engine.finish(run);
        record.counts.add(&Counts::of_run(self.prompt_tokens, narration.generated, &generation.stats));
        match generation.finish {
            Finish::Error(error) => Err(error),
            Finish::Interrupted if !narration.is_complete() => Ok(false),
            _ => {
                let stats = StatsDocument::new(generation.tokens.len(), &generation.stats, engine.load_time());
                let (updates, ending) = narration.finish(&generation, serde_json::to_value(stats)?);
                self.updates.extend(updates.into_iter().chain([Update::End(ending)]));
                Ok(true)
            }
        }
    }
}
