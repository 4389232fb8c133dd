//! The engine's thread: it takes jobs from the queue, and advances all their runs together.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Error, Result, anyhow};

use super::answer::Update;
use super::choices::Choices;
use super::error::ApiError;
use super::journal::{Journal, Load, Outcome};
use super::queue::Queue;
use crate::engine::{Engine, Overrides};
use crate::support::{Refusal, RequestFailure};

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
        let (mut replies, mut requests) = (std::mem::take(&mut self.replies).into_iter().cycle(), Vec::new());
        loop {
            self.publish();
            for job in self.queue.take() {
                let overrides =
                    Overrides { reply: replies.next(), fail_at_step: self.fail_at_step, ..Overrides::default() };
                requests.push(Choices::new(job, overrides));
            }
            if requests.is_empty() {
                return Ok(());
            }
            let turn = catch_unwind(AssertUnwindSafe(|| self.take_turn(&mut requests)));
            if let Err(error) = turn.unwrap_or_else(|_| Err(anyhow!("the engine panicked"))) {
                let message = format!("the engine has failed, and the server is exiting: {error:#}");
                self.queue.close(&ApiError::unavailable(&message));
                requests
                    .into_iter()
                    .for_each(|request| self.conclude(request, Outcome::Failed(ApiError::internal(&message))));
                return Err(error);
            }
        }
    }

    /// Gives each free slot to the request that has the fewest, runs one pass, and passes its tokens on.
    fn take_turn(&mut self, requests: &mut Vec<Choices>) -> Result<()> {
        while requests.iter().map(Choices::running).sum::<usize>() < self.engine.parallel() {
            let wanting = (0..requests.len()).filter(|&index| requests[index].has_more());
            let Some(index) = wanting.min_by_key(|&index| requests[index].running()) else { break };
            // The client hears that its answer has begun before the first pass, which may be long.
            let outcome =
                requests[index].start(&mut self.engine).and_then(|()| requests[index].relay(&mut self.engine));
            self.settle(requests, index, outcome)?;
        }
        self.engine.advance();
        let mut index = 0;
        while index < requests.len() {
            let outcome = requests[index].relay(&mut self.engine);
            index += usize::from(!self.settle(requests, index, outcome)?);
        }
        Ok(())
    }

    /// Concludes a request that has an outcome or an error of its own, and returns whether it did.
    fn settle(&mut self, requests: &mut Vec<Choices>, index: usize, outcome: Result<Option<Outcome>>) -> Result<bool> {
        let is_its_own = |error: &Error| error.is::<Refusal>() || error.is::<RequestFailure>();
        let outcome = match outcome {
            Ok(None) => return Ok(false),
            Ok(Some(outcome)) => outcome,
            Err(error) if is_its_own(&error) => Outcome::Failed(error.into()),
            Err(error) => return Err(error),
        };
        requests[index].call_off(&mut self.engine);
        self.publish();
        self.conclude(requests.remove(index), outcome);
        Ok(true)
    }

    fn publish(&mut self) {
        self.journal.set_memory(self.engine.occupancy(), self.engine.cache_bytes());
    }

    /// The client hears last, so that its next request finds its slot free and the totals up to date.
    fn conclude(&self, Choices { job, record, .. }: Choices, outcome: Outcome) {
        let load = self.queue.load();
        self.journal.finished(job.route, &record, &outcome, Some(Load { running: load.running - 1, ..load }));
        self.queue.finish();
        job.send(vec![if let Outcome::Failed(error) = outcome { Update::Failed(error) } else { Update::Done }]);
    }
}
