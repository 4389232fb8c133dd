//! Gives each moment of decoding to exactly one phase, without ever waiting for a device.

use std::time::{Duration, Instant};

use super::stats::Phases;
use crate::model::Devices;

pub struct Clock {
    last: Instant,
    pub phases: Phases,
    /// How much of the commit phase has been handed out by [`take_commit_time`](Self::take_commit_time).
    commit_taken: Duration,
}

impl Clock {
    pub fn start() -> Self {
        Self { last: Instant::now(), phases: Phases::default(), commit_taken: Duration::ZERO }
    }

    /// Charges the time since the last charge, and returns it.
    pub fn charge(&mut self, phase: impl Fn(&mut Phases) -> &mut Duration) -> Duration {
        let now = Instant::now();
        let time = now - std::mem::replace(&mut self.last, now);
        *phase(&mut self.phases) += time;
        time
    }

    /// The same, after a wait for a device. A GPU may have spent some of that on the last step's commit, which it times
    /// itself, so that share goes to the commit phase.
    pub fn charge_wait(&mut self, devices: &mut Devices, phase: fn(&mut Phases) -> &mut Duration) -> Duration {
        let time = self.charge(phase);
        let committing = devices.commit_time().min(time);
        *phase(&mut self.phases) -= committing;
        self.phases.commit += committing;
        time - committing
    }

    /// The time of the commit phase since the last call.
    pub fn take_commit_time(&mut self) -> Duration {
        self.phases.commit - std::mem::replace(&mut self.commit_taken, self.phases.commit)
    }
}
