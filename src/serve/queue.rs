//! The requests that wait for the engine, first come, first served.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tokio::sync::mpsc::UnboundedSender;

use super::answer::Update;
use super::error::{ApiError, Result};
use super::journal::{Journal, Load, Outcome, Record};
use super::prepare::Work;

pub struct Job {
    pub route: &'static str,
    pub arrived: Instant,
    pub work: Arc<Work>,
    /// The channel is unbounded, so that a client that does not read never holds up the engine. The answer's limits bound it.
    pub updates: UnboundedSender<Vec<Update>>,
}

impl Job {
    pub fn is_abandoned(&self) -> bool {
        self.updates.is_closed()
    }

    /// Nobody hears if the client has left.
    pub fn send(&self, updates: Vec<Update>) {
        if !updates.is_empty() {
            let _ = self.updates.send(updates);
        }
    }
}

pub struct Queue {
    /// How many requests may wait, and how many may run beside them.
    limit: usize,
    parallel: usize,
    journal: Arc<Journal>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Job>,
    running: usize,
    /// What all requests are told from now on.
    closed: Option<ApiError>,
}

impl Queue {
    pub fn new(limit: usize, parallel: usize, journal: Arc<Journal>) -> Self {
        Self { limit, parallel, journal, state: Mutex::default(), changed: Condvar::new() }
    }

    /// The state, without the requests whose clients have left.
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.waiting.retain(|job| {
            let has_left = job.is_abandoned();
            if has_left {
                self.journal.finished(job.route, &Record::unstarted(job.arrived), &Outcome::Abandoned, None);
            }
            !has_left
        });
        state
    }

    /// Lets a request be refused before its body is read.
    pub fn check_room(&self) -> Result<()> {
        self.check(&self.state())
    }

    fn check(&self, state: &State) -> Result<()> {
        if state.closed.is_none() && state.waiting.len() + state.running >= self.limit.saturating_add(self.parallel) {
            return Err(ApiError::busy(format!("the queue is full: its limit is {} waiting requests", self.limit)));
        }
        state.closed.clone().map_or(Ok(()), Err)
    }

    pub fn push(&self, job: Job) -> Result<()> {
        let mut state = self.state();
        self.check(&state)?;
        state.waiting.push_back(job);
        self.changed.notify_one();
        Ok(())
    }

    /// Takes the jobs that there is room for, each of which counts as running until [`Self::finish`]. If none runs, it waits
    /// for one, and so gives none only when the queue is closed.
    pub fn take(&self) -> Vec<Job> {
        let is_idle = |state: &mut State| state.running == 0 && state.waiting.is_empty() && state.closed.is_none();
        let mut state = self.changed.wait_while(self.state(), is_idle).unwrap_or_else(PoisonError::into_inner);
        let count = state.waiting.len().min(self.parallel - state.running);
        state.running += count;
        state.waiting.drain(..count).collect()
    }

    pub fn finish(&self) {
        self.state().running -= 1;
    }

    /// Fails the waiting requests and all later ones.
    pub fn close(&self, error: &ApiError) {
        let mut state = self.state();
        for job in state.waiting.drain(..) {
            self.journal.finished(job.route, &Record::unstarted(job.arrived), &Outcome::Failed(error.clone()), None);
            job.send(vec![Update::Failed(error.clone())]);
        }
        state.closed.get_or_insert_with(|| error.clone());
        self.changed.notify_one();
    }

    pub fn closed(&self) -> Option<ApiError> {
        self.state().closed.clone()
    }

    pub fn load(&self) -> Load {
        let state = self.state();
        Load { waiting: state.waiting.len(), running: state.running }
    }
}
