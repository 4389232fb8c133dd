//! `--prefill int8`. `doctor` holds its kernels to the reference, also on the emulator, where whole prompts take too long.

use serde_json::Value;

use super::emulator::Emulator;
use super::{bytes, command};
use crate::batch::{CODE, Line, assert_same, expect_plain, line, run_batch};
use crate::harness::{DFLASH, Finish, Sandbox, TARGET, on_gpu, skip};

/// Prompts of code, of which the first is short on every card, and the second on Hopper.
fn lines() -> Vec<Line> {
    Vec::from_iter([200, 1100, 2500, 6000].map(|bytes| {
        let code = std::fs::read_to_string("scripts/harness/server.py").unwrap().repeat(2);
        line(&format!("{}\n{CODE}", &code[..bytes]), "-n 12 --ignore-eos")
    }))
}

/// Whether the card under test runs prompts in int8.
fn has_int8(sandbox: &Sandbox) -> bool {
    let plan = || command(sandbox, [TARGET, "none"], "--prefill int8 --dry-run --ctx 999").json();
    let has_int8 = on_gpu() && plan()["settings"]["prefill"] == "int8";
    if !has_int8 {
        skip("only a card has a prefill in int8");
    }
    has_int8
}

#[test]
fn answers_are_those_of_plain_decoding_however_the_prompt_is_cut_or_the_weights_stream() {
    let sandbox = Sandbox::new();
    if !has_int8(&sandbox) {
        return;
    }
    let int8 = |flags: &str| command(&sandbox, [TARGET, DFLASH], &format!("--prefill int8 --budget 15 {flags}"));
    let whole = expect_plain(&sandbox, || int8(""), &lines(), &["--budget 15"]);
    for flags in ["--prefill-rows 256", "--prefill-rows 4096", "--resident-weights 0"] {
        for (document, whole) in run_batch(&sandbox, int8(flags).args(["--logprobs", "4"]), &lines()).iter().zip(&whole)
        {
            assert_same(document, &whole[0], flags);
            assert_eq!(bytes(document, "peak_bytes"), bytes(document, "planned_bytes"), "{flags}");
        }
    }
}

#[test]
fn a_short_prompt_keeps_the_bits_of_f16_and_a_long_one_stays_near_them() {
    let sandbox = Sandbox::new();
    if !has_int8(&sandbox) {
        return;
    }
    let [int8, f16] = ["int8", "f16"].map(|arithmetic| {
        let flags = format!("--prefill {arithmetic} --logprobs 1");
        run_batch(&sandbox, &mut command(&sandbox, [TARGET, "none"], &flags), &lines())
    });
    assert_same(&int8[0], &f16[0], "a short prompt");
    let first = |document: &Value| document["logprobs"][0][0][1].as_f64().unwrap();
    for (int8, f16) in int8.iter().zip(&f16).skip(2) {
        let error = (first(int8) - first(f16)).abs();
        assert!(error > 0.0 && error < 0.1, "{error}");
    }
}

#[test]
fn int8_is_the_default_where_it_applies_and_the_plan_says_where_it_does_not() {
    let (Some(emulator), sandbox) = (Emulator::get(), Sandbox::new()) else { return };
    // The Llama fixture has only Q8_0 and F16.
    for (model, place, expected) in [
        (TARGET, "--card rtx2060", "int8"),
        (TARGET, "--card rtx5090", "int8"),
        (TARGET, "--device cpu,cuda:0", "int8"),
        (TARGET, "--card v100", "f16"),
        (TARGET, "--device cpu", "f16"),
        (super::LLAMA, "--card rtx3060", "f16"),
    ] {
        let flags = format!("--prefill int8 --dry-run --json --ctx 256 {place}");
        let outcome = emulator.run(&sandbox, "8192", [model, "none"], &flags).finish().expect_code(0);
        assert_eq!(outcome.stderr.contains("--prefill int8 has no effect"), expected == "f16", "{place}");
        assert_eq!(outcome.document()["settings"]["prefill"], expected, "{place}");
        for (asked, expected) in [("", expected), ("--prefill f16", "f16")] {
            let flags = format!("{asked} --dry-run --json --ctx 256 {place}");
            let outcome = emulator.run(&sandbox, "8192", [model, "none"], &flags).finish().expect_code(0);
            assert!(!outcome.stderr.contains("has no effect"), "{flags}");
            assert_eq!(outcome.document()["settings"]["prefill"], expected, "{flags}");
        }
    }
}
