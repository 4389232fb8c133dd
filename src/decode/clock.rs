//! Gives each moment of a step to exactly one phase, without ever waiting for a device.

use std::time::{Duration, Instant};

use super::stats::Phases;
use crate::model::Devices;

pub struct Clock {
    last: Instant,
    /// The phases of the step in progress.
    pub phases: Phases,
    /// The time of the commit phase that [`take_commit_time`](Self::take_commit_time) has not handed out.
    committing: Duration,
}

impl Clock {
    pub fn start() -> Self {
        Self { last: Instant::now(), phases: Phases::default(), committing: Duration::ZERO }
    }

    pub fn start_step(&mut self) {
        (self.last, self.phases) = (Instant::now(), Phases::default());
    }

    /// Charges the time since the last charge, and returns it.
    pub fn charge(&mut self, phase: impl Fn(&mut Phases) -> &mut Duration) -> Duration {
        let (now, committed) = (Instant::now(), self.phases.commit);
        let time = now - std::mem::replace(&mut self.last, now);
        *phase(&mut self.phases) += time;
        self.committing += self.phases.commit - committed;
        time
    }

    /// Charges the time after a wait for a device. A GPU may have spent some of that on the last step's commit, which it
    /// times itself, so that share goes to the commit phase.
    pub fn charge_wait(&mut self, devices: &mut Devices, phase: fn(&mut Phases) -> &mut Duration) -> Duration {
        let time = self.charge(phase);
        let committing = devices.commit_time().min(time);
        *phase(&mut self.phases) -= committing;
        self.phases.commit += committing;
        self.committing += committing;
        time - committing
    }

    /// The time of the commit phase since the last call.
    pub fn take_commit_time(&mut self) -> Duration {
        std::mem::take(&mut self.committing)
    }
}
