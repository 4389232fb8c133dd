//! Experts on a card, real or emulated, and the faults that users have reported of other engines' caches.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::models::{EXPERTS, USED, qwen3moe, qwen35moe};
use crate::batch::{CODE, Line, SAMPLED, assert_same, counting, line, run_batch};
use crate::harness::{DFLASH, Finish, Sandbox, device, integers, on_gpu, skip};
use crate::placements::emulator::Emulator;

/// A model with unlike layers and a router in BF16, and a way to run it on a card.
struct Rig {
    sandbox: Sandbox,
    model: PathBuf,
    emulator: Option<&'static Emulator>,
}

impl Rig {
    fn new() -> Option<Self> {
        let (sandbox, mut model) = (Sandbox::new(), qwen3moe());
        for name in ["blk.0.ffn_gate_inp.weight", "blk.1.ffn_down_exps.weight"] {
            let narrowed = model.take(name).into_bf16();
            model.add(narrowed);
        }
        let emulator = if on_gpu() { None } else { Some(Emulator::get()?) };
        Some(Self { model: model.save(&sandbox, "model.gguf"), sandbox, emulator })
    }

    fn command(&self, flags: &str) -> Command {
        let model = self.model.to_str().unwrap();
        let mut command = match self.emulator {
            Some(emulator) => emulator.run(&self.sandbox, "8192", [model, "none"], "--kernels hopper --device cuda:0"),
            None => self.sandbox.run(model, "none"),
        };
        command.args("--ctx 64 --logprobs 3 --ignore-eos --budget 3".split(' ')).args(flags.split_whitespace());
        command
    }

    /// Plain steps on a cold cache, and then trees of three on a warm one.
    fn run(&self, flags: &str) -> Vec<Value> {
        let lines = ["-n 5 --budget 0", "-n 5 --script 1/1x3,2/3"].map(|way| line("import os", way));
        run_batch(&self.sandbox, &mut self.command(flags), &lines)
    }

    fn plan(&self, flags: &str) -> Value {
        self.command(flags).arg("--dry-run").json()["memory"].clone()
    }

    fn slot_bytes(&self) -> u64 {
        let share = &self.plan("--expert-cache 1MiB")[0]["experts"];
        number(&share["card_bytes"]) / number(&share["on_card"])
    }
}

#[track_caller]
fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[track_caller]
fn expect_bits_and_the_planned_peak(runs: &[Value], plain: &Value, what: &str) {
    for run in runs {
        assert_same(run, plain, what);
        let sites = run["memory"].as_array().unwrap();
        assert!(sites.iter().all(|site| site["peak_bytes"] == site["planned_bytes"]), "{what}: {sites:?}");
    }
}

#[test]
fn the_dense_matrices_stream_beside_an_expert_cache_and_change_no_bit() {
    let Some(mut rig) = Rig::new() else { return };
    rig.model = qwen35moe().save(&rig.sandbox, "deep.gguf");
    let run = |flags| run_batch(&rig.sandbox, &mut rig.command(flags), &[line("def", "-n 3")]);
    let streamed = run("--resident-weights 0 --expert-cache 1MiB");
    let site = &streamed[0]["memory"][0];
    assert!(number(&site["streamed_bytes"]) > 0 && number(&site["experts"]["host_bytes"]) > 0);
    expect_bits_and_the_planned_peak(&streamed, &run("")[0], "streamed");
}

#[test]
fn no_size_of_cache_changes_a_bit_with_mixed_types_trees_and_a_bf16_router() {
    let Some(rig) = Rig::new() else { return };
    let (resident, slot_bytes) = (rig.run(""), rig.slot_bytes());
    expect_bits_and_the_planned_peak(&resident, &resident[0], "all resident");
    assert!(resident[0]["stats"]["experts"].is_null());
    // The first two have fewer slots than one token needs, and so take waves.
    for slots in [1, u64::from(USED) - 1, EXPERTS + 4] {
        let runs = rig.run(&format!("--expert-cache {}", slots * slot_bytes));
        expect_bits_and_the_planned_peak(&runs, &resident[0], &format!("{slots} slots"));
        assert_eq!(runs[0]["memory"][0]["experts"]["on_card"], slots);
        let [hits, misses, bytes] =
            ["hits", "misses", "uploaded_bytes"].map(|name| number(&runs[0]["stats"]["experts"][name]));
        assert_eq!(hits + misses, 4 * 2 * u64::from(USED), "four steps through two layers");
        assert!((hits > 0) == (slots > EXPERTS) && (misses * slot_bytes / 2..=misses * slot_bytes).contains(&bytes));
        assert!(slots < EXPERTS || number(&runs[1]["stats"]["experts"]["hits"]) > 0, "the cache serves trees too");
    }
}

#[test]
fn experts_that_cannot_be_pinned_come_from_the_file_with_a_notice() {
    let Some(rig) = Rig::new() else { return };
    let (plain, slot_bytes) = (rig.run("").remove(0), rig.slot_bytes());
    let one_layer = format!("--host-memory {}", EXPERTS * slot_bytes);
    for (flags, cause) in [("--no-pinning", "pinning was refused"), (&one_layer, "host memory is short")] {
        let flags = format!("{flags} --expert-cache {}", 5 * slot_bytes);
        let outcome = rig.command(&flags).args(line("import os", "-n 5 --json --script 2/3")).finish().expect_code(0);
        assert_same(&outcome.expect_says(&["read from the file", cause]).document(), &plain, &flags);
    }
}

#[test]
fn each_entry_of_a_split_caches_its_own_experts_under_its_cap_or_is_refused() {
    let Some(rig) = Rig::new() else { return };
    let (plain, split) = (rig.run("").remove(0), "--device cuda:0,cuda:0 --split 1,1 --script 0/1");
    let needs = [0, 1].map(|site| number(&rig.plan(split)[site]["planned_bytes"]));
    let (cache, cap) = (4 * rig.slot_bytes(), needs[0].min(needs[1]) / 3);
    let runs = rig.run(&format!("{split} --expert-cache {cache}"));
    expect_bits_and_the_planned_peak(&runs, &plain, "a split");
    assert_eq!(integers(&runs[0]["settings"]["split"]), [1, 1]);
    for site in runs[0]["memory"].as_array().unwrap() {
        assert!(site["experts"]["experts"] == EXPERTS && number(&site["experts"]["card_bytes"]) <= cache, "{site}");
    }
    rig.command(&format!("{split} --max-memory {cap} --raw a")).finish().expect_refusal(&["--max-memory allows"]);
}

#[test]
fn auto_prefers_a_cache_to_the_cpu_and_says_so() {
    let Some(rig) = Rig::new() else { return };
    let cap = number(&rig.plan("")[0]["planned_bytes"]) - 1;
    let outcome = rig.command(&format!("--device auto --max-memory {cap} --dry-run --json")).finish().expect_code(0);
    let document = outcome.expect_says(&["cuda:0 keeps an expert cache", "of host memory"]).document();
    let [site] = &document["memory"].as_array().unwrap()[..] else { panic!("{document}") };
    assert!(number(&site["planned_bytes"]) <= cap && number(&site["experts"]["on_card"]) < 2 * EXPERTS, "{site}");
}

#[test]
fn drafts_and_long_prompts_give_the_bits_of_resident_experts() {
    if !on_gpu() {
        return skip("the emulator is too slow for the tiny target's experts");
    }
    let sandbox = Sandbox::new();
    let model = qwen35moe().save(&sandbox, "model.gguf");
    let lines: [Line; 3] =
        [line(CODE, "-n 32"), line(&counting(1500), &format!("-n 12 {SAMPLED}")), line(CODE, "-n 9")];
    let run = |draft: &Path, flags: &str| {
        let flags = format!("--logprobs 3 --budget 15 {flags}");
        run_batch(&sandbox, sandbox.run(&model, draft).args(flags.split_whitespace()), &lines)
    };
    let (plain, split) = (run("none".as_ref(), ""), format!("--expert-cache 4MiB --device {0},{0}", device()));
    for (draft, flags) in [
        (DFLASH, "--expert-cache 512KiB"),
        (DFLASH, "--expert-cache 16MiB --prefill-rows 256"),
        (DFLASH, &split),
        ("mtp", "--expert-cache 8MiB"),
        ("mtp", "--expert-cache 8MiB --no-pinning"),
    ] {
        for (run, plain) in run(draft.as_ref(), flags).iter().zip(&plain) {
            assert_same(run, plain, &format!("{draft} {flags}"));
            assert!(number(&run["stats"]["experts"]["misses"]) > 0);
        }
    }
}
