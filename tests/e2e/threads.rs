//! `--threads` holds for all work on the host, and a thread that cannot start is an error like any other.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::harness::{Finish, Outcome, Sandbox, on_gpu, skip};
use crate::imports::Checkpoint;

const STACK_BYTES: u64 = 2 << 30;

/// Runs a command in an address space that has room for the stacks of only so many threads.
fn with_room_for(threads: u64, command: &mut Command) -> Outcome {
    let bytes = threads * STACK_BYTES + STACK_BYTES * 3 / 4;
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: `setrlimit` may be called between fork and exec, and the pointer is valid.
    unsafe { command.pre_exec(move || Ok(_ = libc::setrlimit(libc::RLIMIT_AS, &limit))) };
    // Rayon would take this many if nothing told it otherwise.
    command.env("RAYON_NUM_THREADS", "64").env("RUST_MIN_STACK", STACK_BYTES.to_string()).finish()
}

#[test]
fn an_import_takes_only_the_threads_it_is_given_and_never_panics_for_want_of_one() {
    if on_gpu() {
        return skip("a driver needs more address space than this leaves");
    }
    let import = |room, threads: &str| {
        let sandbox = Sandbox::new();
        let mut command = sandbox.run(Checkpoint::new().save(&sandbox, "checkpoint"), "none");
        with_room_for(room, command.args(["--dry-run", "--raw", "ab", "--threads", threads]))
    };
    import(8, "2").expect_code(0).expect_says(&["importing"]);
    import(8, "40").expect_code(1).expect_says(&["cannot start 40 threads"]);
    let outcomes = Vec::from_iter((0..8).map(|room| import(room, "1")));
    let is_clear =
        |outcome: &Outcome| outcome.code == 0 || outcome.code == 1 && outcome.stderr.contains("error: cannot ");
    assert!(outcomes.iter().all(is_clear) && [outcomes[0].code, outcomes[7].code] == [1, 0], "{outcomes:#?}");
}
