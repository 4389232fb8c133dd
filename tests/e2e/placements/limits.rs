//! The kernels, compiled by the real NVRTC for cards that we cannot run, keep to those cards' limits.

use super::emulator::{Emulator, counted};
use crate::harness::{DFLASH, Finish, Sandbox, TARGET};

/// The draft's Q8_0 matrices make the prompt's matmul take nearly all of a GeForce's shared memory.
#[test]
fn the_tiny_pair_runs_within_the_shared_memory_of_an_rtx_3060() {
    let (Some(emulator), sandbox) = (Emulator::get(), Sandbox::new()) else { return };
    let Some(mut command) = emulator.with_real_compiler(&sandbox, "rtx3060") else { return };
    command.args(["run", "-m", TARGET, "-d", DFLASH]).args("--kernels ampere --budget 7 -n 3 --raw a".split(' '));
    let outcome = command.finish().expect_code(0);
    assert!(!outcome.stderr.contains("BREACH"), "{}", outcome.stderr);
    assert!(counted(&sandbox, "checked_launches") > 100);
}
