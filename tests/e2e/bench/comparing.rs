//! `report --compare`, on rows whose figures are set by the test.

use super::*;
use crate::harness::Finish;

/// Three prompts in three modes, each of which decodes 12 tokens in `time` milliseconds, `kept` tokens a step.
fn run(time: u64, kept: usize, settings: Value) -> Vec<Value> {
    let mut rows = rows("tests/fixtures/released/0.1.0/results.jsonl");
    for row in &mut rows {
        (row["stats"]["decode_ms"], row["stats"]["step_tokens"]) = (json!(time), json!(vec![kept; 12 / kept]));
        row["stats"]["prefill_ms"] = json!(5);
        row["settings"].as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    }
    rows
}

#[test]
fn runs_stand_side_by_side_with_the_settings_that_differ() {
    let sandbox = Sandbox::new();
    let mut other = run(40, 4, json!({"kv_type": "q8_0", "draft": "<b>.gguf", "draft_id": "1"}));
    for row in other.iter_mut().filter(|row| row["id"] == "half") {
        (row["tokens"][0], row["correct"]) = (json!(7), json!(true));
    }
    sandbox.write("a.jsonl", lines(run(120, 2, json!({}))));
    sandbox.write("b.jsonl", lines(other));
    draftree(&sandbox, "report a.jsonl b.jsonl").finish().expect_refusal(&["--compare"]);
    draftree(&sandbox, "report --compare a.jsonl").finish().expect_refusal(&["two files"]);

    let set = &draftree(&sandbox, "report --compare a.jsonl b.jsonl").json()["sets"][0];
    assert_eq!(set["runs"][1]["differences"], json!({"draft": "<b>.gguf", "kv_type": "q8_0"}));
    let tree = &set["runs"][1]["modes"][2];
    assert_near(&tree["against_first"]["speedup"], 3.0);
    assert_eq!([&set["common_prompts"], &tree["against_first"]["same_output"], &tree["correct"]], [3, 2, 1]);

    let markdown =
        draftree(&sandbox, "report --compare a.jsonl b.jsonl --markdown --svg c.svg").finish().expect_code(0).stdout;
    for line in [
        "b.jsonl: --draft &lt;b&gt;.gguf, --kv-type q8\\_0",
        "| A | tree | 100.0 | - | 5 | 2.00 | 0.0% (0/1) | 0.0–79.3 | - | - | 3 | - |",
        "| B | tree | 300.0 | 3.00× (3.00–3.00) | 5 | 4.00 | 100.0% (1/1) | 20.7–100.0 | +100.0 (-100.0 to +100.0) | no | 3 | 2/3 |",
    ] {
        assert!(markdown.contains(line), "{markdown}");
    }
    // A has a third of B's speed, half its tokens per step and no right answer, in each of three modes.
    let chart = fs::read_to_string(sandbox.path("c.svg")).unwrap();
    let bars = ["160.0", "240.0", "0.0", "480.0"].map(|width| chart.matches(&format!("width=\"{width}\"")).count());
    assert!(bars == [3, 3, 3, 9] && !chart.contains("<b>"), "{chart}");
}

#[test]
fn only_prompts_that_every_run_answered_are_compared() {
    let sandbox = Sandbox::new();
    let (mut plain, mut tree) =
        (run(120, 1, json!({"modes": ["plain"]})), run(60, 3, json!({"modes": ["tree"], "model_id": "2"})));
    plain.retain(|row| row["mode"] == "plain");
    tree.retain(|row| row["mode"] == "tree");
    (plain[2]["stats"]["decode_ms"], tree[2]["error"]) = (json!(9000), json!("lost"));
    sandbox.write("a.jsonl", lines(plain));
    sandbox.write("b.jsonl", lines(tree));
    let outcome = draftree(&sandbox, "report --compare a.jsonl b.jsonl").finish();
    let table = outcome.expect_code(1).expect_says(&["b.jsonl: 1 row failed"]).stdout;
    for phrase in [
        "b.jsonl: model_id 2",
        "2 prompts",
        " 100.0 ",
        " 2.00×",
        "Left out: 1 prompt",
        "B tree is held against A plain",
    ] {
        assert!(table.contains(phrase), "{phrase} is not in\n{table}");
    }
}
