//! Lookup and a model draft in one tree.

use std::path::PathBuf;

use serde_json::Value;

use crate::batch::{Line, SAMPLED, count, expect_plain, line, run_batch, with};
use crate::exact::shallow_target;
use crate::harness::{DFLASH, Finish, Sandbox, TARGET, integers, skip, variable};
use crate::reference::Case;

#[test]
fn a_path_two_hundred_deep_gives_plain_bits_with_each_draft() {
    let sandbox = Sandbox::new();
    let repeating = line(&"0, ".repeat(90), "-n 420 --ignore-eos");
    let lines = [repeating.clone(), with(&repeating, &format!("{SAMPLED} --temperature 0.3 --presence-penalty -0.5"))];
    for draft in [DFLASH.into(), "mtp".into(), shallow_target(&sandbox)] {
        let command = || {
            let mut command = sandbox.run(TARGET, &draft);
            command.args(["--budget", "255"]);
            command
        };
        for ways in expect_plain(&sandbox, command, &lines, &["--budget 255"]) {
            let stats = &ways[0]["stats"];
            assert!(integers(&stats["step_tokens"]).into_iter().max() > Some(200), "{draft:?}: {stats}");
            let [by_draft, by_lookup] =
                ["draft", "lookup"].map(|source| stats["accepted_by"][source].as_u64().unwrap());
            assert!(by_lookup > by_draft && by_draft + by_lookup == count(&ways[0], "accepted"), "{stats}");
        }
    }
}

#[test]
fn a_small_model_that_reads_lookups_runs_changes_no_bit() {
    let sandbox = Sandbox::new();
    let repeating = line(&"a = f(1)\nb = g(2)\n".repeat(8), "-n 120 --ignore-eos");
    let lines = [repeating.clone(), with(&repeating, SAMPLED)];
    for draft in [TARGET.into(), shallow_target(&sandbox)] {
        let runs = expect_plain(&sandbox, || sandbox.run(TARGET, &draft), &lines, &["--budget auto"]);
        assert!(runs[0][0]["stats"]["accepted_by"]["lookup"].as_u64() > Some(0), "{draft:?}: {}", runs[0][0]["stats"]);
    }
}

#[test]
fn auto_verifies_no_guess_beyond_the_last_token() {
    let (sandbox, limits) = (Sandbox::new(), [2, 3, 5, 9, 20]);
    let lines = limits.map(|limit| line(&"0, ".repeat(30), &format!("-n {limit} --chain --lookup on")));
    let runs = run_batch(&sandbox, sandbox.run(TARGET, TARGET).args(["--budget", "auto"]), &lines);
    for (run, limit) in runs.iter().zip(limits) {
        let (stats, mut left) = (&run["stats"], limit - 1);
        for (nodes, tokens) in integers(&stats["step_nodes"]).into_iter().zip(integers(&stats["step_tokens"])) {
            assert!(nodes < left, "{stats}");
            left -= tokens;
        }
    }
    assert!(runs.iter().any(|run| count(run, "accepted") > 0));
}

fn expect_the_better_of_both(draft: PathBuf) {
    let (sandbox, cases) = (Sandbox::new(), Case::read("tests/fixtures/expected.json"));
    let lines: Vec<Line> = cases.iter().map(|case| case.arguments(&[])).collect();
    let steps = |draft: &PathBuf, lookup: &str| {
        let runs = run_batch(&sandbox, sandbox.run(TARGET, draft).args(["--budget", "31", "--lookup", lookup]), &lines);
        Vec::from_iter(runs.iter().map(|run| count(run, "steps")))
    };
    let (alone, looked_up, merged) = (steps(&draft, "off"), steps(&"ngram".into(), "on"), steps(&draft, "on"));
    let better = Vec::from_iter(alone.iter().zip(&looked_up).map(|(alone, looked_up)| *alone.min(looked_up)));
    eprintln!("draft {alone:?}\nlookup {looked_up:?}\nmerged {merged:?}");
    assert!(10 * merged.iter().sum::<u64>() <= 11 * better.iter().sum::<u64>(), "{merged:?} against {better:?}");
}

#[test]
fn the_merged_tree_takes_about_the_steps_of_the_better_source() {
    [DFLASH, "mtp"].into_iter().for_each(|draft| expect_the_better_of_both(draft.into()));
}

#[test]
fn the_same_holds_for_dflash2() {
    match variable("DRAFTREE_TEST_TINY") {
        Some(folder) => expect_the_better_of_both(PathBuf::from(folder).join("dflash2-q8_0.gguf")),
        None => skip("DRAFTREE_TEST_TINY does not name a folder with the tiny DFlash2 draft"),
    }
}

#[test]
fn lookup_is_off_in_a_chain_unless_asked_for() {
    let sandbox = Sandbox::new();
    let lines = ["--chain", "--chain --lookup on", "--lookup off"]
        .map(|flags| line(&"0, ".repeat(30), &format!("-n 60 {flags}")));
    let runs = run_batch(&sandbox, sandbox.run(TARGET, DFLASH).args(["--budget", "31"]), &lines);
    let used = |run: &Value| (run["settings"]["lookup"] == true, run["stats"]["accepted_by"]["lookup"] != 0);
    assert_eq!(Vec::from_iter(runs.iter().map(used)), [(false, false), (true, true), (false, false)]);
}

#[test]
fn show_steps_colours_tokens_by_their_source_and_changes_no_text() {
    let sandbox = Sandbox::new();
    let run = |forces_colour| {
        let mut command = sandbox.run(TARGET, DFLASH);
        command.args([&"0, ".repeat(30), "--raw", "-n", "60", "--budget", "31", "--show-steps"]);
        command.env("CLICOLOR_FORCE", forces_colour).env_remove("NO_COLOR").finish().expect_code(0)
    };
    let (coloured, piped) = (run("1").stdout, run("0").expect_says(&["--show-steps has no effect"]).stdout);
    let text = coloured.lines().next().unwrap();
    assert!(text.contains("\x1b[32m") && text.contains("\x1b[35m"), "{text:?}");
    assert_eq!(
        ["\x1b[32m", "\x1b[35m", "\x1b[0m"].iter().fold(text.to_owned(), |text, code| text.replace(code, "")),
        piped
    );
}
