//! Prompts that run at once get the answers that they get alone, and are never timed as if they were alone.

use super::resuming::frozen;
use super::*;
use crate::harness::Finish;

#[test]
fn eight_at_once_give_the_answers_of_one_at_a_time_across_a_kill_and_in_shards() {
    for sampling in ["", "--temperature 1 --seed 4 --samples 2 --limit 5"] {
        let sandbox = Sandbox::new();
        prompts(&sandbox, 10);
        let words = format!("p.jsonl -n 12 --baseline-limit 3 {sampling}");
        bench(&sandbox, &format!("{words} --out alone.jsonl")).finish().expect_code(0);
        let alone = answers(&rows(sandbox.path("alone.jsonl")));

        let mut killed = frozen(&sandbox, &format!("{words} --parallel 8 --out r.jsonl"));
        killed.kill().and_then(|()| killed.wait()).unwrap();
        bench(&sandbox, &format!("{words} --parallel 8 --out r.jsonl"))
            .finish()
            .expect_code(0)
            .expect_says(&["resuming"]);
        assert_eq!(answers(&rows(sandbox.path("r.jsonl"))), alone, "{sampling}");

        let shards = [1, 2].map(|shard| {
            bench(&sandbox, &format!("{words} --parallel 8 --shard {shard}/2 --out {shard}")).finish().expect_code(0);
            rows(sandbox.path(&shard.to_string()))
        });
        assert_eq!(answers(&shards.concat()), alone, "{sampling}");
    }
}

#[test]
fn shared_passes_are_told_and_their_time_is_counted_once() {
    let sandbox = Sandbox::new();
    let mut set = Vec::from_iter((0..8).map(|index| json!({"prompt": format!("def add_{index}(x):")})));
    set.insert(3, json!({"prompt": "long ".repeat(600)}));
    sandbox.write("p.jsonl", lines(set));
    // The pool has room for only some of the runs, and one prompt does not fit at all.
    let words = "p.jsonl -n 24 --modes tree --ctx 200 --out r.jsonl";
    let table =
        bench(&sandbox, &format!("{words} --parallel 8")).finish().expect_code(1).expect_says(&["1 row failed"]).stdout;
    assert!(table.contains("total tokens/s") && table.contains("up to 8 requests at once"), "{table}");
    let mut all = rows(sandbox.path("r.jsonl"));
    all.retain(|row| row.get("error").is_none());
    assert!(all.len() == 8 && all.iter().all(|row| row["format"] == 2 && row["settings"]["parallel"] == 8));
    let total = |pointer: &str| all.iter().map(|row| row.pointer(pointer).unwrap().as_f64().unwrap()).sum::<f64>();
    // Each row's own times span the others' work too, and its share of the wall clock does not.
    assert!(2.0 * total("/wall_ms") < total("/stats/prefill_ms") + total("/stats/decode_ms"));
    let report = draftree(&sandbox, "report r.jsonl --json").finish().expect_code(1).document();
    assert_near(
        &report["sets"][0]["modes"][0]["total_tokens_per_second"],
        1e3 * total("/stats/generated") / total("/wall_ms"),
    );

    let table = bench(&sandbox, words).finish().expect_code(1).stdout;
    assert!(table.contains("up to 1 or 8 requests at once"), "{table}");
    bench(&sandbox, "--parallel 65").finish().expect_refusal(&["--parallel"]);
}
