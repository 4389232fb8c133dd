//! Tokens and log-probabilities are those of plain decoding, bit for bit, whatever the draft, tree or prefix.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::batch::{CODE, FIBONACCI, Line, SAMPLED, assert_same, count, counting, expect_plain, line, run_batch};
use crate::harness::{DFLASH, Finish, Sandbox, TARGET, device, integers, logprobs, on_gpu, skip, variable};
use crate::patch::Patch;

/// Both sides of each row bucket, counting the root.
const BUDGETS: [u64; 21] = [1, 2, 3, 7, 8, 15, 16, 23, 24, 31, 32, 47, 48, 63, 64, 95, 96, 127, 128, 191, 255];

fn command(sandbox: &Sandbox, draft: impl AsRef<Path>, flags: &str) -> Command {
    let mut command = sandbox.run(TARGET, draft.as_ref());
    command.args(flags.split_whitespace());
    command
}

fn greedy_and_sampled(flags: &str) -> [Line; 2] {
    [line(CODE, flags), line(CODE, &format!("{flags} {SAMPLED}"))]
}

/// The tiny target without its last layer: a hybrid model that is often right, and often not.
pub fn shallow_target(sandbox: &Sandbox) -> PathBuf {
    Patch::of(TARGET).set("qwen35.nextn_predict_layers", 2_u32).save(sandbox, "shallow.gguf")
}

fn check_budgets(sandbox: &Sandbox, draft: impl AsRef<Path>, flags: &str, budgets: &[u64]) {
    let trees = budgets.iter().map(|budget| format!("--budget {budget}"));
    let ways: Vec<String> = trees.chain(["--budget 5 --chain", "--budget auto"].map(str::to_owned)).collect();
    let command = || command(sandbox, &draft, &format!("--budget 255 {flags}"));
    for documents in expect_plain(sandbox, command, &greedy_and_sampled("-n 24 --ignore-eos"), &ways) {
        for (document, &budget) in documents.iter().zip(budgets.iter().chain(&[5])) {
            assert!(count(document, "accepted") > 0, "nothing was accepted at budget {budget}");
            assert_eq!(integers(&document["stats"]["step_nodes"]).into_iter().max(), Some(budget));
        }
    }
}

#[test]
fn dflash_gives_plain_bits_at_every_budget() {
    check_budgets(&Sandbox::new(), DFLASH, "", &BUDGETS);
}

#[test]
fn a_small_model_gives_plain_bits_at_every_budget() {
    let sandbox = Sandbox::new();
    check_budgets(&sandbox, shallow_target(&sandbox), "", &BUDGETS);
}

#[test]
fn the_mtp_head_gives_plain_bits() {
    let sandbox = Sandbox::new();
    check_budgets(&sandbox, "mtp", "", &[1, 4, 8, 31, 64, 255]);
    // Prompts that end around a chunk, and the longest path that a step can hand to the head. From a GPU, they travel.
    let one = device();
    let flags = format!("--budget 255 --kv-type q8_0 --device {one},{one} --split 3,5 --draft-device cpu --ignore-eos");
    let lines = [line(&counting(1), "-n 262"), line(&counting(256), "-n 9"), line(&counting(257), "-n 9")];
    expect_plain(&sandbox, || command(&sandbox, "mtp", &flags), &lines, &["--script 255/255"]);
}

#[test]
fn ngram_lookup_gives_plain_bits() {
    let sandbox = Sandbox::new();
    let lines = [line(&counting(60), "-n 32 --ignore-eos"), line(&counting(60), &format!("-n 32 {SAMPLED}"))];
    let ways = ["--budget 1", "--budget 31", "--budget 255", "--budget 7 --chain", "--budget auto"];
    let documents = expect_plain(&sandbox, || command(&sandbox, "ngram", "--budget 255"), &lines, &ways);
    // What `auto` verifies depends on timings.
    assert!(documents.iter().flat_map(|ways| &ways[..4]).all(|document| count(document, "accepted") > 0));
}

#[test]
fn dflash2_gives_plain_bits() {
    let Some(folder) = variable("DRAFTREE_TEST_TINY").map(PathBuf::from) else {
        return skip("DRAFTREE_TEST_TINY does not name a folder with the tiny DFlash2 draft");
    };
    check_budgets(&Sandbox::new(), folder.join("dflash2-q8_0.gguf"), "", &[1, 8, 31, 255]);
}

#[test]
fn a_q8_0_cache_gives_plain_bits_with_each_draft() {
    let sandbox = Sandbox::new();
    for draft in [DFLASH.into(), shallow_target(&sandbox)] {
        check_budgets(&sandbox, draft, "--kv-type q8_0", &[1, 8, 31, 64]);
    }
    let run = |kind| command(&sandbox, "none", "-n 8 --raw --logprobs 2").args([CODE, "--kv-type", kind]).json();
    let (wide, narrow) = (run("f16"), run("q8_0"));
    assert_ne!(wide["logprobs"], narrow["logprobs"]);
    assert!(narrow["memory"][0]["caches_bytes"].as_u64() < wide["memory"][0]["caches_bytes"].as_u64());
}

#[test]
fn keys_and_values_of_any_types_give_plain_bits_and_stay_near_f16() {
    let sandbox = Sandbox::new();
    check_budgets(&sandbox, DFLASH, "--kv-type q8_0,q4_0", &[1, 31, 64]);
    check_budgets(&sandbox, "mtp", "--kv-type f16,q8_0", &[8]);
    let run = |kind| {
        let flags = "-n 1 --raw --logprobs 8 --ctx 2000";
        command(&sandbox, "none", flags).args([&counting(200), "--kv-type", kind]).json()
    };
    let [wide, mixed, narrow] = ["f16", "Q8_0, q4_0", "q4_0"].map(run);
    assert_eq!(mixed["settings"]["kv_type"], "q8_0,q4_0");
    let size = |document: &serde_json::Value| document["memory"][0]["caches_bytes"].as_u64();
    assert!(size(&narrow) < size(&mixed) && size(&mixed) < size(&run("q8_0")));
    for document in [&mixed, &narrow] {
        let [own, exact] = [document, &wide].map(|document| logprobs(&document["logprobs"]).remove(0));
        assert!(own != exact && own.iter().zip(&exact).all(|(own, exact)| (own.1 - exact.1).abs() < 0.5), "{own:?}");
    }
}

#[test]
fn dense_targets_give_plain_bits() {
    let sandbox = Sandbox::new();
    for architecture in ["llama", "qwen2", "qwen3"] {
        let model = format!("tests/fixtures/{architecture}.gguf");
        let command = || {
            let mut command = sandbox.run(&model, &model);
            command.args(["--budget", "40"]);
            command
        };
        let ways = ["--budget 7", "--budget 40", "--script 5/8x3+"];
        let documents = expect_plain(&sandbox, command, &greedy_and_sampled("-n 24 --ignore-eos"), &ways);
        assert!(documents.concat().iter().all(|document| count(document, "accepted") > 0), "{architecture}");
    }
}

/// A draft that is the target itself must be right every time, which it is only if its own caches follow each path.
#[test]
fn the_target_as_its_own_draft_is_always_right() {
    let sandbox = Sandbox::new();
    let lines = [line(CODE, "-n 43"), line(&counting(250), "-n 43 --ignore-eos --temperature 1 --seed 3")];
    let documents = expect_plain(&sandbox, || command(&sandbox, TARGET, "--budget 6"), &lines, &["--chain"]);
    for document in documents.concat() {
        assert_eq!(integers(&document["stats"]["step_tokens"]), [7; 6]);
    }
}

#[test]
fn the_loaded_budget_context_and_threads_change_nothing() {
    let sandbox = Sandbox::new();
    let lines = greedy_and_sampled("-n 24 --logprobs 4");
    let plain = run_batch(&sandbox, &mut command(&sandbox, "none", ""), &lines);
    for flags in
        ["", "--budget 1 --ctx 35", "--budget 8 --threads 1", "--budget 22 --ctx 9000", "--budget 64 --threads 3"]
    {
        for (document, plain) in run_batch(&sandbox, &mut command(&sandbox, DFLASH, flags), &lines).iter().zip(&plain) {
            assert_same(document, plain, flags);
        }
    }
}

/// Prompts as long as a tree, a tile or a prefill chunk, and trees that reach across each of those edges.
#[test]
fn prefixes_on_both_sides_of_each_edge_give_plain_bits() {
    let sandbox = Sandbox::new();
    for (kv_type, edges) in [("f16", &[2, 8, 16, 32, 64, 96, 128, 256, 512][..]), ("q8_0", &[2, 32, 128, 256])] {
        let lengths: Vec<usize> = edges
            .iter()
            .flat_map(|&edge: &usize| [edge.saturating_sub(6), edge - 1, edge, edge + 1])
            .filter(|&length| length > 0)
            .collect();
        let lines: Vec<Line> = lengths.iter().map(|&length| line(&counting(length), "-n 14 --ignore-eos")).collect();
        let command = || command(&sandbox, DFLASH, &format!("--budget 31 --kv-type {kv_type}"));
        let documents = expect_plain(&sandbox, command, &lines, &["--budget 15", "--script 8/10x2+"]);
        for (documents, length) in documents.iter().zip(lengths) {
            assert_eq!(integers(&documents[0]["prompt_tokens"]).len(), length);
            assert_eq!(integers(&documents[1]["stats"]["step_tokens"]), [9, 4]);
        }
    }
}

#[test]
fn no_path_leaves_stale_recurrent_state() {
    let scripts: [(&str, &[u64]); 7] = [
        ("3/3,0/0", &[4, 1]),
        ("4/4x4", &[5]),
        ("0/6x2", &[1]),
        ("6/12x2+", &[7]),
        ("1/1x60,2/3x8+,0/0,5/5", &[2, 3, 1, 6]),
        ("20/40", &[21]),
        ("3/5x2+ --budget 255", &[4]),
    ];
    let sandbox = Sandbox::new();
    let ways = scripts.map(|(script, _)| format!("--budget 63 --script {script}"));
    let command = || command(&sandbox, DFLASH, "--budget 255");
    for documents in expect_plain(&sandbox, command, &greedy_and_sampled("-n 44 --ignore-eos"), &ways) {
        for (document, (script, pattern)) in documents.iter().zip(scripts) {
            let kept = integers(&document["stats"]["step_tokens"]);
            let whole = &kept[..kept.len() - 1];
            assert!(whole.iter().eq(pattern.iter().cycle().take(whole.len())), "{script} kept {kept:?}");
        }
    }
}

#[test]
fn a_chain_of_255_is_accepted_whole() {
    let sandbox = Sandbox::new();
    let lines = [line(CODE, "-n 262 --ignore-eos")];
    let documents = expect_plain(&sandbox, || command(&sandbox, TARGET, "--budget 255"), &lines, &["--script 255/255"]);
    assert_eq!(integers(&documents[0][0]["stats"]["step_tokens"]), [256, 5]);
}

#[test]
fn ties_go_to_the_lower_id_on_every_path() {
    // The space (220) comes first and often. Its twins are "#" (2), and a token that the prompt never leads to.
    for (twin, winner) in [(2, 2), (4000, 220)] {
        let sandbox = Sandbox::new();
        let model = Patch::of(TARGET).edit("output.weight", |rows| rows.copy_row(220, twin)).save(&sandbox, "tie.gguf");
        let lines = [line(FIBONACCI, "-n 40"), line(FIBONACCI, "-n 40 --temperature 1 --top-k 1 --seed 1")];
        let command = || {
            let mut command = sandbox.run(&model, DFLASH);
            command.args(["--budget", "31"]);
            command
        };
        for document in expect_plain(&sandbox, command, &lines, &["", "--budget 4 --chain", "--script 3/3x2"]).concat()
        {
            let (tokens, loser) = (integers(&document["tokens"]), twin as u64 + 220 - winner);
            let first = &logprobs(&document["logprobs"])[0];
            assert_eq!([first[0], first[1]], [(winner, first[0].1), (loser, first[0].1)]);
            assert!(tokens[0] == winner && !tokens.contains(&loser), "{tokens:?}");
        }
    }
}

#[test]
fn no_state_leaks_from_one_prompt_to_the_next() {
    let sandbox = Sandbox::new();
    let first = line(CODE, "-n 30 --logprobs 4");
    let lines = [first.clone(), line(&counting(300), "-n 37 --temperature 1"), first];
    for draft in ["none".into(), DFLASH.into(), shallow_target(&sandbox)] {
        let documents = run_batch(&sandbox, &mut command(&sandbox, draft, "--budget 15"), &lines);
        assert_same(&documents[2], &documents[0], "the same prompt again");
        // A leak in the draft would change only its guesses.
        assert_eq!(documents[2]["stats"]["step_tokens"], documents[0]["stats"]["step_tokens"]);
    }
}

/// Real shapes with random weights, whose draft is never right, so scripts force the deep and sibling paths.
#[test]
fn the_27b_shaped_pair_gives_plain_bits() {
    let Some(folder) = variable("DRAFTREE_TEST_27B").map(PathBuf::from) else {
        return skip("DRAFTREE_TEST_27B does not name a folder with the synthetic 27B pair");
    };
    let sandbox = Sandbox::new();
    let (largest, tokens, prompt_bytes) = if on_gpu() { (255, 40, 250) } else { (31, 10, 28) };
    let command = || {
        let mut command =
            sandbox.run(folder.join("synthetic-27b-q4_k_m.gguf"), folder.join("synthetic-27b-dflash-q8_0.gguf"));
        command.args(["--ignore-eos", "-n", &tokens.to_string(), "--budget", &largest.to_string()]);
        command
    };
    let scripts = [("6/12x2+", 7), ("4/4x5", 5), ("8/8,0/0,0/3x3", 9)];
    let mut ways = scripts.map(|(script, _)| format!("--budget 31 --script {script}")).to_vec();
    let budgets: &[u64] = if on_gpu() { &[1, 7, 8, 15, 16, 22, 31, 32, 63, 64, 255] } else { &[7] };
    ways.extend(budgets.iter().map(|budget| format!("--budget {budget}")));
    ways.extend(on_gpu().then(|| "--script 30/40x3+".to_owned()));
    let lines = [line(FIBONACCI, ""), line(&counting(prompt_bytes), SAMPLED)];
    for documents in expect_plain(&sandbox, command, &lines, &ways) {
        for (document, (script, kept)) in documents.iter().zip(scripts) {
            assert_eq!(document["stats"]["step_tokens"][0], kept, "{script}");
        }
        assert!(documents.iter().all(|document| count(document, "drafted") > 0));
    }
}

#[test]
fn smaller_passes_over_a_prompt_change_no_bit() {
    let mut forced = ["DRAFTREE_TEST_KERNELS", "DRAFTREE_TEST_CARD"].into_iter().filter_map(variable);
    if !on_gpu() || forced.any(|name| ["portable", "volta", "v100"].contains(&name.as_str())) {
        return skip("these kernels have one size of pass");
    }
    let (sandbox, lines) = (Sandbox::new(), [line(&counting(1100), "-n 6 --logprobs 3")]);
    let run = |flags: &str| run_batch(&sandbox, &mut command(&sandbox, DFLASH, flags), &lines).remove(0);
    let usual = run("--budget 7");
    for rows in ["256", "512"] {
        let smaller = run(&format!("--budget 7 --prefill-rows {rows}"));
        assert_same(&smaller, &usual, rows);
        assert!(smaller["memory"][0]["peak_bytes"].as_u64() < usual["memory"][0]["peak_bytes"].as_u64());
    }
}
