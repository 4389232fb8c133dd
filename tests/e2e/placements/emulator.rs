//! Runs the binary on emulated cards (`tests/emulator`), for what takes more cards than a test machine has.

use std::process::Command;
use std::sync::OnceLock;

use super::LLAMA;
use crate::harness::{Finish, Sandbox, on_gpu, skip, variable};

const VARIABLES: [&str; 4] = ["LD_PRELOAD", "LD_LIBRARY_PATH", "DRAFTREE_NVRTC", "DRAFTREE_CACHE"];

pub struct Emulator {
    values: Vec<String>,
}

impl Emulator {
    pub fn get() -> Option<&'static Self> {
        static EMULATOR: OnceLock<Emulator> = OnceLock::new();
        #[cfg(target_arch = "x86_64")]
        let has_compiler = is_x86_feature_detected!("avx2") && Command::new("g++").arg("--version").output().is_ok();
        #[cfg(not(target_arch = "x86_64"))]
        let has_compiler = false;
        if on_gpu() || !has_compiler {
            skip("the emulator needs g++ and AVX2, and is left out of the tests on a card");
            return None;
        }
        Some(EMULATOR.get_or_init(Self::build))
    }

    fn build() -> Self {
        let printed = Command::new("scripts/gpu/emulate.sh").arg("printenv").args(VARIABLES).finish().expect_code(0);
        let emulator = Self { values: printed.stdout.lines().map(str::to_owned).collect() };
        // Otherwise each test that starts now would compile the same kernels.
        emulator.run(&Sandbox::new(), "8192", [LLAMA, "none"], "--kernels hopper -n 1 --raw a").json();
        emulator
    }

    /// `cards` lists each card's memory in MiB.
    pub fn command(&self, sandbox: &Sandbox, cards: &str) -> Command {
        let mut command = sandbox.command();
        command.envs(VARIABLES.iter().zip(&self.values));
        command.env("EMULATED_CARDS", cards).env("EMULATED_COUNTS", sandbox.path("counts.json"));
        command
    }

    /// A card of the table, with kernels from the real NVRTC. The driver holds their launches to its limits and runs none.
    pub fn with_real_compiler(&self, sandbox: &Sandbox, card: &str) -> Option<Command> {
        let Some(nvrtc) = variable("DRAFTREE_NVRTC") else {
            skip("DRAFTREE_NVRTC does not name a real NVRTC");
            return None;
        };
        let mut command = self.command(sandbox, "");
        command.env_remove("EMULATED_CARDS").env("EMULATED_CARD", card).env("DRAFTREE_NVRTC", nvrtc);
        // A driver takes no cubin of a newer major version than its own.
        command.env("EMULATED_DRIVER", "13000");
        Some(command)
    }

    pub fn run(&self, sandbox: &Sandbox, cards: &str, [model, draft]: [&str; 2], flags: &str) -> Command {
        let mut command = self.command(sandbox, cards);
        command.args(["run", "-m", model, "-d", draft]).args(flags.split_whitespace());
        command
    }
}

/// What the driver counted in the sandbox's latest run.
pub fn counted(sandbox: &Sandbox, name: &str) -> u64 {
    crate::harness::read_json(sandbox.path("counts.json").to_str().unwrap())[name].as_u64().unwrap()
}
