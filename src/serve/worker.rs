//! The engine's thread: it takes jobs from the queue, and runs each one step by step.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};

use super::answer::{Prompted, Update};
use super::error::ApiError;
use super::journal::{Counts, Journal, Outcome, Record};
use super::narration::Narration;
use super::prepare::Prompt;
use super::queue::{Job, Queue};
use crate::decode::{Finish, Request, StatsDocument};
use crate::engine::{Engine, Overrides};
use crate::support::{Refusal, RequestFailure};
use crate::tree::Sampling;

pub struct Worker<'a> {
    pub engine: Engine,
    pub queue: &'a Queue,
    pub journal: &'a Journal,
    /// For checks: what the requests are made to say, in turn.
    pub replies: Vec<Vec<u32>>,
    pub fail_at_step: Option<usize>,
}

impl Worker<'_> {
    /// Returns when the queue is closed, or with the error that has left the engine unusable.
    pub fn run(mut self) -> Result<()> {
        let mut replies = std::mem::take(&mut self.replies).into_iter().cycle();
        while let Some(job) = self.queue.next() {
            let overrides =
                Overrides { reply: replies.next(), fail_at_step: self.fail_at_step, ..Overrides::default() };
            let mut record = Record::unstarted(job.arrived);
            let answered = catch_unwind(AssertUnwindSafe(|| self.answer(&job, &overrides, &mut record)));
            match answered.unwrap_or_else(|_| Err(anyhow!("the engine panicked"))) {
                Ok(outcome) => self.conclude(&job, &record, outcome),
                Err(error) if error.is::<Refusal>() || error.is::<RequestFailure>() => {
                    self.conclude(&job, &record, Outcome::Failed(error.into()))
                }
                Err(error) => {
                    let message = format!("the engine has failed, and the server is exiting: {error:#}");
                    self.queue.close(&ApiError::unavailable(&message));
                    self.conclude(&job, &record, Outcome::Failed(ApiError::internal(message)));
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// The client hears last, so that its next request finds the engine free and the totals up to date.
    fn conclude(&self, job: &Job, record: &Record, outcome: Outcome) {
        self.journal.finished(job.route, record, &outcome);
        self.journal.set_cache_bytes(self.engine.cache_bytes());
        self.queue.finish();
        job.send(vec![if let Outcome::Failed(error) = outcome { Update::Failed(error) } else { Update::Done }]);
    }

    fn answer(&mut self, job: &Job, overrides: &Overrides, record: &mut Record) -> Result<Outcome> {
        let mut outcome = Outcome::Abandoned;
        for prompt in &job.work.prompts {
            for choice in 0..job.work.choices as u64 {
                let reseeded = |sampling: Sampling| Sampling { seed: sampling.seed.wrapping_add(choice), ..sampling };
                let request = Request { sampling: job.work.request.sampling.map(reseeded), ..job.work.request.clone() };
                outcome = self.one_choice(job, prompt, (&request, overrides), record)?;
                if !matches!(outcome, Outcome::Answered(_)) {
                    return Ok(outcome);
                }
            }
        }
        Ok(outcome)
    }

    fn one_choice(
        &mut self,
        job: &Job,
        prompt: &Prompt,
        (request, overrides): (&Request, &Overrides),
        record: &mut Record,
    ) -> Result<Outcome> {
        let tokens = prompt.tokens();
        let mut run = self.engine.start_with(tokens, request, overrides)?;
        if record.first_token.is_none() {
            record.cache_miss = run.stats().cache_miss.as_ref().map(ToString::to_string);
        }
        job.send(vec![Update::Begin(Prompted { tokens: tokens.len(), cached: run.stats().cached_tokens })]);

        let mut narration = Narration::new(&job.work, prompt);
        while run.finish().is_none() && !narration.is_complete() && !job.is_abandoned() {
            for token in self.engine.step(&mut run).tokens {
                record.first_token.get_or_insert_with(|| job.arrived.elapsed());
                narration.push(token);
            }
            job.send(narration.take());
        }
        let generation = self.engine.finish(run);
        record.counts.add(&Counts::of_run(tokens.len(), narration.generated, &generation.stats));

        match generation.finish {
            Finish::Error(error) => Err(error),
            Finish::Interrupted if job.is_abandoned() => Ok(Outcome::Abandoned),
            Finish::Interrupted if !narration.is_complete() => Ok(Outcome::Failed(ApiError::shutting_down())),
            _ => {
                let stats = serde_json::to_value(StatsDocument::new(
                    generation.tokens.len(),
                    &generation.stats,
                    self.engine.load_time(),
                ))?;
                let (mut updates, ending) = narration.finish(&generation, stats);
                let outcome = Outcome::Answered(ending.reason.name());
                updates.push(Update::End(ending));
                job.send(updates);
                Ok(outcome)
            }
        }
    }
}
