//! Each card of the table, by its limits: with kernels that the real NVRTC compiled for it, and on the emulator.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::emulator::{Emulator, counted};
use super::{LLAMA, bytes, shapes};
use crate::batch::assert_same;
use crate::harness::{DFLASH, Finish, Outcome, Sandbox, TARGET};

const CACHE_TYPES: [&str; 4] = ["f16", "q8_0", "q8_0,q4_0", "q4_0"];

/// The names of the table's cards with these compute capabilities.
fn cards(architectures: &[&str]) -> Vec<String> {
    let table = fs::read_to_string("src/backend/cuda/cards.csv").unwrap();
    let rows = table.lines().map(|row| Vec::from_iter(row.split(',')));
    rows.filter(|row| architectures.contains(&row[2])).map(|row| row[0].to_owned()).collect()
}

/// The plan, in either stream, must have all of the model on one card with these kernels.
#[track_caller]
fn expect_own_kernels(outcome: Outcome, kernels: &str, sandbox: &Sandbox) {
    let Outcome { stdout, stderr, .. } = outcome.expect_code(0);
    let said = stdout + &stderr;
    assert!(said.contains(&format!(", {kernels} kernels")), "{said}");
    assert!(!["BREACH", "portable", "going on without", "cpu ("].iter().any(|word| said.contains(word)), "{said}");
    assert!(counted(sandbox, "checked_launches") > 200);
}

/// Rehearses every bucket of every program, for the published shapes and for every tensor type with every cache type.
fn check_launches(architectures: &[&str], kernels: &str) {
    let (Some(emulator), sandbox) = (Emulator::get(), Sandbox::new()) else { return };
    let mut cases = Vec::new();
    for (name, target, draft) in shapes::published() {
        let draft = draft.map_or("mtp".into(), |draft| draft.save(&sandbox, &format!("{name}-draft.gguf")));
        cases.push((target.save(&sandbox, &format!("{name}.gguf")), draft, "f16"));
    }
    let every_type = shapes::every_type().save(&sandbox, "every-type.gguf");
    let draft = shapes::draft_for_every_type().save(&sandbox, "draft.gguf");
    cases.extend(CACHE_TYPES.map(|kv_type| (every_type.clone(), draft.clone(), kv_type)));

    let cards = cards(architectures);
    assert!(!cards.is_empty());
    for (card, (target, draft, kv_type)) in cards.iter().flat_map(|card| cases.iter().map(move |case| (card, case))) {
        let Some(mut command) = emulator.with_real_compiler(&sandbox, card) else { return };
        // With memory to spare, the plan has the largest passes and trees that there are.
        command.env("EMULATED_CARDS", "200000").args(["run", "--kv-type", kv_type, "-m"]).args([
            target,
            Path::new("-d"),
            draft,
        ]);
        command.args(
            "--dry-run --rehearse --host-memory 200GiB --budget 255 --ctx 131072 --prefill-rows 4096 --prefill int8"
                .split(' '),
        );
        expect_own_kernels(command.finish(), kernels, &sandbox);
    }
    // The launches for a forest also grow with its members.
    for (target, draft, _) in &cases[..2] {
        let Some(mut command) = emulator.with_real_compiler(&sandbox, &cards[0]) else { return };
        command.env("EMULATED_CARDS", "200000").args(["serve", "-m"]).args([target, Path::new("-d"), draft]);
        command.args("--dry-run --rehearse --host-memory 200GiB --parallel 64 --budget 255 --ctx 32768".split(' '));
        expect_own_kernels(command.finish(), kernels, &sandbox);
    }
}

#[test]
fn no_launch_breaks_a_limit_of_volta() {
    check_launches(&["70"], "volta");
}

#[test]
fn no_launch_breaks_a_limit_of_turing() {
    check_launches(&["75"], "turing");
}

#[test]
fn no_launch_breaks_a_limit_of_ampere_or_ada() {
    check_launches(&["80", "86", "89"], "ampere");
}

#[test]
fn no_launch_breaks_a_limit_of_hopper() {
    check_launches(&["90"], "hopper");
}

#[test]
fn no_launch_breaks_a_limit_of_blackwell() {
    check_launches(&["120", "121"], "blackwell");
}

#[test]
fn the_checks_above_leave_out_no_card() {
    let rows = fs::read_to_string("src/backend/cuda/cards.csv").unwrap().lines().count() - 1;
    assert_eq!(cards(&["70", "75", "80", "86", "89", "90", "120", "121"]).len(), rows);
}

/// The draft's Q8_0 matrices make the prompt's matmul take nearly all of a GeForce's shared memory.
#[test]
fn the_tiny_pair_loads_and_runs_within_the_limits_of_an_rtx_3060() {
    let (Some(emulator), sandbox) = (Emulator::get(), Sandbox::new()) else { return };
    let Some(mut command) = emulator.with_real_compiler(&sandbox, "rtx3060") else { return };
    command.args(["run", "-m", TARGET, "-d", DFLASH]).args("--kernels ampere --budget 7 -n 3 --raw -v a".split(' '));
    expect_own_kernels(command.finish(), "ampere", &sandbox);
}

/// The count of multiprocessors decides where a matmul is cut, so standing in for a card must give that card's bits.
#[test]
fn a_card_that_stands_in_for_another_gives_the_bits_of_that_card_emulated() {
    let (Some(emulator), sandbox) = (Emulator::get(), Sandbox::new()) else { return };
    for (card, kernels) in [("rtx2060", "turing"), ("rtx3060", "ampere")] {
        let run = |flags: &str| {
            let flags = format!("--kernels {kernels} --poison --logprobs 2 --raw -n 4 --ignore-eos {flags} import");
            emulator.run(&sandbox, "6144", [LLAMA, LLAMA], &flags)
        };
        let emulated = run("-d none").env("EMULATED_CARD", card).json();
        assert_same(&run(&format!("--budget 3 --card {card}")).json(), &emulated, card);
    }
}

#[test]
fn a_card_that_stands_in_for_another_has_its_kernels_and_its_memory() {
    let (Some(emulator), sandbox) = (Emulator::get(), Sandbox::new()) else { return };
    let [target, draft] = shapes::qwen_27b();
    let files = [target.save(&sandbox, "target.gguf"), draft.save(&sandbox, "draft.gguf")]
        .map(|path| path.display().to_string());
    let plan = |card: &str| {
        emulator.run(&sandbox, "81920", [&files[0], &files[1]], &format!("--dry-run --ctx 4096 {card}")).finish()
    };
    for (card, kernels, gibibytes) in
        [("rtx2060", "turing", 6), ("rtx4060ti", "ampere", 8), ("RTX5060Ti", "blackwell", 16)]
    {
        let said = plan(&format!("--card {card}")).expect_code(0).stdout;
        assert!(said.contains(kernels) && said.contains("standing in"), "{said}");
        let document = plan(&format!("--card {card} --json")).document();
        assert!(((gibibytes - 1) << 30..gibibytes << 30).contains(&bytes(&document, "planned_bytes")[0]), "{card}");
    }
    plan("--card rtx9090").expect_refusal(&["rtx9090", "rtx3060"]);
    plan("--card rtx3060 --device cpu").expect_refusal(&["--card needs a GPU"]);
    plan("--card rtx3060 --kernels hopper").expect_refusal(&["cannot run", "ampere"]);
}

/// Its driver reports little as free once the page cache has filled the memory.
#[test]
fn an_integrated_card_has_the_memory_that_the_host_has_available() {
    let (Some(emulator), sandbox) = (Emulator::get(), Sandbox::new()) else { return };
    for (card, device) in [("dgxspark", "cuda:0"), ("rtx5090", "cpu")] {
        let mut command = emulator.run(&sandbox, "192", [TARGET, DFLASH], "--dry-run --ctx 999");
        assert_eq!(command.env("EMULATED_CARD", card).json()["settings"]["device"], json!([device]));
    }
}
