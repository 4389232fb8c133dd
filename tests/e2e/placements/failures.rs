//! What is optional never ends a run, and what does end one leaves a clear error and the text so far.

use std::collections::BTreeSet;
use std::process::Command;
use std::thread;

use super::emulator::{Emulator, counted};
use super::{LLAMA, command};
use crate::batch::{assert_same, check_sums, count};
use crate::harness::{DFLASH, Finish, Outcome, Sandbox, TARGET, integers, on_gpu};

const COMMON: &str = "--poison --logprobs 2 --ignore-eos --json -q --raw import";
const FALLBACKS: [&str; 3] = ["CUDA graphs", "pinned memory for loading", "pinned memory between devices"];
/// The calls that a run cannot do without.
const VITAL: [&str; 3] = ["cuMemAlloc_v2", "cuModuleLoadData", "cuEventCreate"];

/// How many there were in a run with `--fail-allocation 0`.
#[track_caller]
pub fn allocations(outcome: &Outcome) -> usize {
    let said = outcome.stderr.split_once("--fail-allocation has no effect: there were ").expect("no count").1;
    said.split(' ').next().unwrap().parse().unwrap()
}

/// Fails each allocation in turn. Returns what the runs that went on did without, and the calls that ended the others.
fn walk(command: impl Fn(&Sandbox) -> Command + Sync, afterwards: impl Fn(&Sandbox) + Sync) -> BTreeSet<String> {
    let run = |number: usize| {
        let sandbox = Sandbox::new();
        let outcome = command(&sandbox).args(["--fail-allocation", &number.to_string()]).finish();
        afterwards(&sandbox);
        outcome
    };
    let sound = run(0).expect_code(0);
    let (total, sound) = (allocations(&sound), sound.document());
    let ending = |number| {
        let outcome = run(number).expect_says(&["out of memory"]);
        if outcome.code == 0 {
            assert_same(&outcome.document(), &sound, &format!("allocation {number}"));
            let spared = outcome.stderr.split_once("note: going on without ").expect("a silent fallback").1;
            return spared.split(',').next().unwrap().to_owned();
        }
        let error = outcome.expect_code(1).document()["error"].as_str().unwrap().to_owned();
        error.rsplit_once("(in ").map_or("the CPU", |(_, call)| call.trim_end_matches(')')).to_owned()
    };
    // A card spends most of each run in opening its context.
    let (workers, ending) = (if on_gpu() { 8 } else { 1 }, &ending);
    thread::scope(|scope| {
        let share = |first| scope.spawn(move || Vec::from_iter((first..=total).step_by(workers).map(ending)));
        Vec::from_iter((1..=workers).map(share)).into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

fn set<'a>(endings: impl IntoIterator<Item = &'a str>) -> BTreeSet<String> {
    endings.into_iter().map(str::to_owned).collect()
}

#[test]
fn each_failed_allocation_ends_in_an_announced_fallback_or_a_clean_error() {
    // Each run on a card opens a context, so there the model is the one with the fewest allocations.
    let (pair, placement) =
        if on_gpu() { ([LLAMA, "none"], "") } else { ([TARGET, DFLASH], "--device cpu,cpu --budget 3") };
    let endings = walk(|sandbox| command(sandbox, pair, &format!("{placement} -n 4 {COMMON}")), |_| ());
    let on_card = FALLBACKS.into_iter().take(2).chain(VITAL);
    assert_eq!(endings, if on_gpu() { set(on_card) } else { set(["the CPU"]) });
}

#[test]
fn so_does_each_on_two_emulated_cards_and_nothing_stays_held() {
    let Some(emulator) = Emulator::get() else { return };
    let flags = format!("--device cuda:0,cuda:1 --kernels hopper -n 2 {COMMON}");
    let endings = walk(
        |sandbox| emulator.run(sandbox, "8192,8192", [LLAMA, "none"], &flags),
        |sandbox| assert_eq!(counted(sandbox, "held"), 0),
    );
    assert_eq!(endings, set(FALLBACKS.into_iter().chain(VITAL).chain(["peer copies from cuda:0 to cuda:1"])));
}

/// A kernel really writes to an address that is not there, and every later call of the driver fails. A real card's
/// driver would log that as a fault of the machine, so it is done only on the emulator.
#[test]
fn a_device_error_in_mid_run_leaves_the_text_so_far_and_its_statistics() {
    let (Some(emulator), sandbox) = (Emulator::get(), Sandbox::new()) else { return };
    let start = |flags: &str| {
        emulator.run(
            &sandbox,
            "8192,8192",
            [LLAMA, "none"],
            &format!("--device cuda:0,cuda:1 --kernels hopper {flags}"),
        )
    };
    let whole = start(&format!("-n 6 {COMMON}")).finish().expect_code(0).document();
    // The prompt takes a pass on each stage and one for its logits, and each step one on each stage.
    for (pass, tokens) in [(1, 0), (8, 3), (9, 3)] {
        let outcome = start(&format!("-n 6 --crash-in-pass {pass} {COMMON}")).finish();
        let cut = outcome.expect_code(1).expect_says(&["illegal memory access"]).document();
        check_sums(&cut);
        assert_eq!(cut["finish_reason"], "error");
        assert_eq!(integers(&cut["tokens"]), integers(&whole["tokens"])[..tokens]);
        assert_eq!(count(&cut, "steps") as usize, tokens.saturating_sub(1));
        assert_eq!(cut["text"].as_str().unwrap().is_empty(), tokens == 0);
    }
}
