//! The launches of one program for one bucket of rows, ready to start.

use anyhow::Result;

use super::driver::Graph;
use super::kernels::Kernels;
use super::launch::Launch;

pub trait Routine {
    /// Queues the work, and does not wait for it.
    fn start(&self, kernels: &Kernels) -> Result<()>;
}

impl Routine for Graph {
    fn start(&self, kernels: &Kernels) -> Result<()> {
        kernels.gpu.replay(self)
    }
}

impl Routine for Vec<Launch> {
    fn start(&self, kernels: &Kernels) -> Result<()> {
        kernels.launch(self)
    }
}
