//! Times work on a stream with events, so that the host never waits for the sake of a figure.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use cudarc::driver::sys;

use super::gpu::{Event, Gpu};
use super::status::{call, call_on};

pub struct Timer {
    gpu: Rc<Gpu>,
    began: Event,
    ended: Event,
    /// Whether the events hold a time that has not been added to the total.
    running: bool,
    total: Duration,
}

impl Gpu {
    pub fn timer(self: &Rc<Self>) -> Result<Timer> {
        let [began, ended] = [(); 2].map(|()| self.event_with(sys::CUevent_flags::CU_EVENT_DEFAULT));
        Ok(Timer { gpu: Rc::clone(self), began: began?, ended: ended?, running: false, total: Duration::ZERO })
    }
}

impl Timer {
    /// If the work before has not ended yet, the two are timed as one, with whatever lies between them.
    pub fn time(&mut self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.collect();
        if !self.running {
            self.gpu.record(&self.began)?;
        }
        work()?;
        self.running = true;
        self.gpu.record(&self.ended)
    }

    /// The time of the work that has ended since the last call.
    pub fn take(&mut self) -> Duration {
        self.collect();
        std::mem::take(&mut self.total)
    }

    /// The query fails while the work goes on. Any other failure shows in the stream's next call too.
    fn collect(&mut self) {
        let (mut milliseconds, Self { gpu, began, ended, .. }) = (0.0, &*self);
        // compute-sanitizer counts a time that is asked for too early as an error, and a query as none.
        let has_ended = self.running && call_on!(gpu, cuEventQuery(ended.handle)).is_ok();
        if has_ended && call_on!(gpu, cuEventElapsedTime(&mut milliseconds, began.handle, ended.handle)).is_ok() {
            self.total += Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default();
            self.running = false;
        }
    }
}
