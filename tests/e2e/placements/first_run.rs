//! A card's first run checks its kernels, and those that fail give way to the portable ones.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Once;

use serde_json::Value;

use super::LLAMA;
use super::emulator::Emulator;
use crate::batch::assert_same;
use crate::harness::{Finish, Outcome, Sandbox, device, on_gpu};

const FLAGS: &str = "--raw import -n 3 --logprobs 2 --ignore-eos -v";

/// A machine whose cache holds compiled kernels, but no result of a check.
struct Machine {
    sandbox: Sandbox,
    emulator: Option<&'static Emulator>,
}

impl Machine {
    fn new() -> Option<Self> {
        let machine = Self { sandbox: Sandbox::new(), emulator: if on_gpu() { None } else { Some(Emulator::get()?) } };
        let mut portable = machine.with_shared_cache("--kernels portable");
        static COMPILED: Once = Once::new();
        COMPILED.call_once(|| drop(portable.finish().expect_code(0)));
        let shared = portable.get_envs().find(|(name, _)| *name == "DRAFTREE_CACHE").unwrap().1.unwrap();
        fs::create_dir_all(machine.sandbox.path("own/kernels")).unwrap();
        for folder in ["", "kernels"] {
            for entry in fs::read_dir(PathBuf::from(shared).join(folder)).unwrap().flatten() {
                let name = entry.file_name().into_string().unwrap();
                if name.starts_with("nvrtc") || name.ends_with(".kernel") {
                    let link = machine.sandbox.path("own").join(folder).join(name);
                    std::os::unix::fs::symlink(entry.path(), link).unwrap();
                }
            }
        }
        Some(machine)
    }

    fn with_shared_cache(&self, flags: &str) -> Command {
        let mut command = self.emulator.map_or_else(|| self.sandbox.command(), |it| it.command(&self.sandbox, "8192"));
        command.args([
            "run",
            "-m",
            LLAMA,
            "-d",
            "none",
            "--device",
            &if on_gpu() { device() } else { "cuda:0".into() },
        ]);
        command.args(FLAGS.split(' ')).args(flags.split_whitespace());
        command
    }

    fn run(&self, flags: &str) -> Outcome {
        self.with_shared_cache(flags).arg("--json").env("DRAFTREE_CACHE", self.sandbox.path("own")).finish()
    }

    fn own_kernels(&self) -> String {
        kernels(&self.with_shared_cache("--dry-run").finish().expect_code(0).stdout).to_owned()
    }

    fn files(&self, extension: &str) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.sandbox.path("own/kernels")).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
    }

    /// Returns the document of a run that gave way.
    #[track_caller]
    fn expect_portable(&self, defect: &str, cause: &str) -> Value {
        let outcome = self.run(&format!("--break-kernels {defect}")).expect_code(0);
        outcome.expect_says(&["failed their check", cause, "portable kernels)"]).document()
    }
}

/// The name of the kernels in a line about memory.
fn kernels(said: &str) -> &str {
    said.split(" kernels)").next().unwrap().rsplit(' ').next().unwrap()
}

#[test]
fn sound_kernels_are_checked_once_and_nothing_else_is_compiled_for_that() {
    let Some(machine) = Machine::new() else { return };
    let own = machine.own_kernels();
    machine.run("--dry-run").expect_code(0);
    machine.run("--max-memory 1MiB").expect_code(2);
    // The check holds trees of every size to the same bits, so it takes the matmuls of all of them.
    let forced = machine.run(&format!("--kernels {own} -d ngram --budget 127")).expect_code(0).document();
    let compiled = machine.files("kernel").len();
    assert_eq!(machine.files("check").len(), 0);

    let first = machine.run("").expect_code(0);
    assert!(kernels(&first.stderr) == own && !first.stderr.contains("note: "), "{}", first.stderr);
    assert_same(&first.document(), &forced, "the first run");
    assert_eq!(machine.files("kernel").len(), compiled);
    let [record] = &machine.files("check")[..] else { panic!("not one record") };
    let written = || record.metadata().unwrap().modified().unwrap();
    let before = written();
    machine.run("").expect_code(0);
    assert_eq!(written(), before);

    // A damaged record counts as none.
    fs::write(record, "damaged").unwrap();
    assert_eq!(kernels(&machine.run("").expect_code(0).stderr), own);
    assert!(fs::read(record).unwrap().ends_with(br#"{"format":1,"fault":null}"#));
}

#[test]
fn kernels_that_are_wrong_crash_or_do_not_compile_give_way_unless_they_are_forced() {
    let Some(machine) = Machine::new() else { return };
    let portable = machine.run("--kernels portable").expect_code(0).document();
    // A real card's driver would log the illegal address as a fault of the machine.
    let crash = machine.emulator.map(|_| ("address", "illegal memory access"));
    for (defect, cause) in [("results", "matmul"), ("source", "broken, as asked")].into_iter().chain(crash) {
        for run in ["the first run", "a run that recalls the fault"] {
            assert_same(&machine.expect_portable(defect, cause), &portable, run);
        }
    }
    let own = machine.own_kernels();
    let forced = machine.run(&format!("--kernels {own} --break-kernels source")).expect_code(1);
    assert!(!forced.expect_says(&["broken, as asked"]).stderr.contains("portable"));
}

#[test]
fn a_check_that_stalls_costs_only_that_run_its_kernels() {
    let Some(machine) = Machine::new() else { return };
    machine.expect_portable("stall", "the next start will try again");
    for record in machine.files("check") {
        assert!(fs::read(record).unwrap().ends_with(br#""fault":null}"#));
    }
}

/// The emulator's NVRTC is 12.9, whose PTX a driver for CUDA 12.4 cannot read.
#[test]
fn an_older_driver_runs_kernels_other_than_the_cards_own() {
    let Some(machine) = Emulator::get().and_then(|_| Machine::new()) else { return };
    machine.with_shared_cache("--kernels portable").env("EMULATED_DRIVER", "12040").finish().expect_code(0);
}

#[test]
fn each_known_card_gets_tensor_cores_and_an_unknown_one_the_portable_kernels() {
    let Some(emulator) = Emulator::get() else { return };
    for (capability, expected) in [("75", "turing"), ("89", "ampere"), ("121", "blackwell"), ("150", "portable")] {
        let sandbox = Sandbox::new();
        let mut command = emulator.run(&sandbox, "8192", [LLAMA, "none"], "--device cuda:0 --dry-run --raw a");
        assert_eq!(kernels(&command.env("EMULATED_CAPABILITY", capability).finish().expect_code(0).stdout), expected);
    }
}

/// Started through the loader, the program cannot start itself again. Nor can one that uses the library.
#[test]
fn a_check_in_the_runs_own_process_is_passed_over_without_memory_and_a_crash_in_it_is_remembered() {
    let Some(machine) = Emulator::get().and_then(|_| Machine::new()) else { return };
    let run = |flags| {
        let direct = machine.with_shared_cache(flags);
        let mut loader = Command::new("/lib64/ld-linux-x86-64.so.2");
        loader.arg(direct.get_program()).args(direct.get_args());
        loader.envs(direct.get_envs().filter_map(|(name, value)| Some((name, value?))));
        loader.env("DRAFTREE_CACHE", machine.sandbox.path("own")).finish()
    };
    run("--fail-allocation 1").expect_code(0).expect_says(&["without a check of the kernels", "out of memory"]);
    assert_eq!(machine.files("check").len(), 0);
    run("--break-kernels address").expect_code(1).expect_says(&["illegal memory access", "The next start will"]);
    assert!(String::from_utf8_lossy(&fs::read(&machine.files("check")[0]).unwrap()).contains("illegal memory access"));
}
