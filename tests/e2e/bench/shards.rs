//! Shards, and the documented ways to start them.

use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::harness::Finish;

fn merged(sandbox: &Sandbox, folder: &str, count: usize) -> Vec<Value> {
    (1..=count).flat_map(|shard| rows(sandbox.path(&format!("{folder}/shard-{shard}.jsonl")))).collect()
}

#[test]
fn shards_merge_into_the_whole_run_and_missing_ones_are_named() {
    let sandbox = Sandbox::new();
    prompts(&sandbox, 12);
    let words = "p.jsonl --shuffle 3 --limit 5 --temperature 1 --seed 9";
    let whole = bench(&sandbox, &format!("{words} --out whole.jsonl")).json();
    for shard in 1..=3 {
        bench(&sandbox, &format!("{words} --shard {shard}/3 --out shard-{shard}.jsonl")).finish().expect_code(0);
    }
    let all = rows(sandbox.path("whole.jsonl"));
    assert_eq!((all.len(), answers(&merged(&sandbox, ".", 3))), (15, answers(&all)));
    assert!(all.iter().any(|row| row["id"].as_u64().unwrap() > 5), "the limit comes after the shuffle");

    let report = draftree(&sandbox, "report shard-3.jsonl shard-1.jsonl shard-2.jsonl shard-3.jsonl").json();
    assert_eq!([&report["duplicates"], &report["sets"][0]["missing_rows"]], [3, 0]);
    for name in ["prompts", "tokens_per_step", "correct", "graded", "equal_to_plain", "histogram"] {
        assert_eq!(report["sets"][0]["modes"][2][name], whole["sets"][0]["modes"][2][name], "{name}");
    }
    let table = draftree(&sandbox, "report shard-2.jsonl").finish().expect_code(0).stdout;
    assert!(table.contains("lacks shard 1/3, 3/3, and 9 rows"), "{table}");
    bench(&sandbox, &format!("{words} --shard 6/6")).finish().expect_code(0).expect_says(&["is empty"]);
}

/// Runs a script in which `draftree bench` means the tiny pair on a `gsm8k` of eight questions.
fn run_script(sandbox: &Sandbox, script: &str) -> String {
    let question =
        |index| json!({"question": format!("What is {index} + 1?"), "answer": format!("#### {}", index + 1)});
    sandbox.write("gsm8k.jsonl", lines((0..8).map(question)));
    let model = sandbox.command();
    let (binary, flags) = (model.get_program().display(), tiny_pair().join("' '"));
    let wrapper = format!(
        "#!/bin/sh\necho \"$CUDA_VISIBLE_DEVICES\" >> cards\nunset CUDA_VISIBLE_DEVICES\n\
         [ \"$1\" = bench ] && set -- \"$@\" --data-dir . '{flags}'\nexec '{binary}' \"$@\"\n"
    );
    let mut shell = Command::new("bash");
    shell.envs(model.get_envs().filter_map(|(name, value)| Some((name, value?)))).current_dir(sandbox.path(""));
    // The shell makes the copy that runs: a file that this process wrote may still be open in another test's fork.
    fs::set_permissions(sandbox.write("wrapper", wrapper), PermissionsExt::from_mode(0o755)).unwrap();
    let script =
        format!("mkdir -p bin; cp wrapper bin/draftree; export PATH=$PWD/bin:$PATH PARALLEL_HOME=$PWD\n{script}");
    shell.args(["-ec", &script]).finish().expect_code(0).stdout
}

#[test]
fn the_documented_recipe_for_gnu_parallel_works() {
    if !is_installed("parallel") {
        return;
    }
    let (sandbox, page) = (Sandbox::new(), fs::read_to_string("docs/bench.md").unwrap());
    let recipe = page.split("```").find(|block| block.contains("| parallel")).unwrap().trim_start_matches("sh");
    let table = run_script(&sandbox, recipe);
    assert!(table.contains(" 8/8") && !table.contains("Incomplete"), "{table}");
    assert_eq!(answers(&merged(&sandbox, ".", 8)).len(), 24);
    let cards = fs::read_to_string(sandbox.path("cards")).unwrap();
    assert!(cards.lines().take(8).all(|card| card == "0" || card == "1") && cards.contains('1'), "{cards}");
}

#[test]
fn the_slurm_script_runs_one_shard_a_task() {
    let (sandbox, script) = (Sandbox::new(), std::path::absolute("scripts/bench.slurm").unwrap());
    let task = |variables| format!("{variables} bash '{}' results gsm8k >/dev/null\n", script.display());
    let tasks =
        ["SLURM_ARRAY_TASK_ID=1 SLURM_ARRAY_TASK_COUNT=2", "SLURM_ARRAY_TASK_ID=2 SLURM_ARRAY_TASK_COUNT=1 SHARDS=2"];
    let table = run_script(&sandbox, &(tasks.map(task).concat() + "draftree report results/shard-*.jsonl"));
    assert!(table.contains(" 8/8") && !table.contains("Incomplete"), "{table}");
    assert_eq!(answers(&merged(&sandbox, "results", 2)).len(), 24);
}
