//! Reports of rows whose figures are set by the test.

use super::*;
use crate::harness::Finish;

/// Three prompts with 4, 8 and 12 decoded tokens. Plain takes 10 ms a token, and the tree 10, 40 and 30 ms in all.
fn known_rows(sandbox: &Sandbox) -> Vec<Value> {
    prompts(sandbox, 3);
    bench(sandbox, "p.jsonl --modes plain,tree -n 2 --out real.jsonl").finish().expect_code(0);
    let mut rows = rows(sandbox.path("real.jsonl"));
    for row in &mut rows {
        let index = row["index"].as_u64().unwrap() as usize;
        let (steps, time) = match row["mode"] == "plain" {
            true => (vec![1; 4 * (index + 1)], 40 * (index + 1)),
            false => ([1, 3].repeat(index + 1), [10, 40, 30][index]),
        };
        (row["stats"]["drafted"], row["stats"]["decode_ms"]) = (json!(5 * steps.len()), json!(time));
        (row["stats"]["step_tokens"], row["correct"]) = (json!(steps), json!(index > 0));
        row["stats"]["accepted_by"] = json!({"draft": 3, "lookup": index});
        (row["prompt_length"], row["stats"]["prefill_ms"], row["wall_ms"]) = (json!(20), json!(10), json!(45));
        row["stats"]["generated"] = json!(4 * index + 5);
        row["finish_reason"] = json!(["eos", "length", "context"][index]);
    }
    rows
}

#[test]
fn the_figures_are_those_worked_out_by_hand() {
    let sandbox = Sandbox::new();
    sandbox.write("r.jsonl", lines(known_rows(&sandbox)));
    let report = draftree(&sandbox, "report r.jsonl").json();
    let tree = &report["sets"][0]["modes"][1];
    for (name, expected) in
        [("tokens_per_second", 300.0), ("speedup", 3.0), ("tokens_per_step", 2.0), ("tree_size", 5.0)]
    {
        assert_near(&tree[name], expected);
    }
    // Leaving out each prompt gives 20/7, 4 and 2.4. The standard error of their logarithms is 0.29984, and t is 4.303.
    assert_near(&tree["speedup_interval"][0], 0.82565);
    assert_near(&tree["speedup_interval"][1], 10.9004);
    assert_eq!([&tree["correct"], &tree["graded"], &tree["cut_off"], &tree["equal_to_plain"]], [2, 3, 2, 3]);
    assert_eq!(tree["histogram"], json!({"1": 6, "3": 6}));
    let markdown = draftree(&sandbox, "report r.jsonl --markdown --full --svg r.svg").finish().expect_code(0).stdout;
    let line = "| p.jsonl | tree | 3 | 300.0 | 3.00× (0.83–10.90) | 2.00 | 5.0 | 66.7% (2/3) | 20.8–93.9 | 2 | 3/3 | 0.75 + 0.25 |";
    assert!(markdown.contains(line) && markdown.contains("lookup on"), "{markdown}");
    // 60 tokens of prompts in 30 ms, and 27 new tokens in 135 ms by the wall clock.
    assert_near(&tree["total_tokens_per_second"], 200.0);
    let headline = draftree(&sandbox, "report r.jsonl --markdown").finish().expect_code(0).stdout;
    let line = "| target-q4\\_k\\_m.gguf | dflash-q8\\_0.gguf | 3 | 66.7% (2/3) | 20.8–93.9 | 2000 | 300.0 | 3.00× (0.83–10.90) | 9 |";
    assert!(headline.contains(line) && headline.matches("\n| ").count() == 2, "{headline}");
    assert!(!headline.contains("fixtures"), "{headline}");
    let chart = fs::read_to_string(sandbox.path("r.svg")).unwrap();
    assert!(chart.contains(r#"width="160.0""#) && chart.contains(r#"width="480.0""#), "{chart}");
}

#[test]
fn a_speedup_compares_only_prompts_that_both_modes_answered() {
    let sandbox = Sandbox::new();
    let mut rows = known_rows(&sandbox);
    rows.iter_mut().find(|row| row["id"] == 2 && row["mode"] == "plain").unwrap()["error"] = "lost".into();
    sandbox.write("r.jsonl", lines(rows));
    let report = draftree(&sandbox, "report r.jsonl --json").finish().expect_code(1).document();
    assert_near(&report["sets"][0]["modes"][1]["speedup"], 4.0);
}

#[test]
fn a_difference_from_plain_is_an_error_and_unlike_rows_do_not_merge() {
    let sandbox = Sandbox::new();
    let rows = known_rows(&sandbox);
    let report = |pointer: &str, value: Value| {
        let mut rows = rows.clone();
        *rows[1].pointer_mut(pointer).unwrap() = value;
        sandbox.write("r.jsonl", lines(rows));
        draftree(&sandbox, "report r.jsonl").finish()
    };
    let table = report("/tokens/1", json!(99999)).expect_code(1).expect_says(&["differed from plain"]).stdout;
    assert!(table.contains("Wrong: p.jsonl 1, tree: differs from plain decoding at token 2"), "{table}");
    report("/settings/think", json!(true)).expect_refusal(&["--think (false, then true)"]);
    report("/problem_digest", json!("other")).expect_refusal(&["different prompts"]);
    report("/stats/decode_ms", json!("fast")).expect_refusal(&["r.jsonl line 2", "damaged"]);
    assert!(report("/settings/hardware", json!(["Another card"])).expect_code(0).stdout.contains("Mixed hardware"));
    draftree(&sandbox, "report r.jsonl --svg real.jsonl").finish().expect_refusal(&["would overwrite"]);
}

#[test]
fn markup_in_names_stays_text() {
    let sandbox = Sandbox::new();
    let name = "<b>&|*x*[a](b)`\n\u{1b}[2J";
    let mut rows = known_rows(&sandbox);
    for row in &mut rows {
        (row["set"], row["settings"]["model"]) = (name.into(), name.into());
        row["id"] = format!("{name}{}", row["id"]).into();
    }
    rows[0]["error"] = name.into();
    sandbox.write("r.jsonl", lines(rows));
    let table = draftree(&sandbox, "report r.jsonl --svg r.svg").finish().expect_code(1).stdout;
    let markdown = draftree(&sandbox, "report r.jsonl --markdown --full").finish().expect_code(1).stdout;
    let headline = draftree(&sandbox, "report r.jsonl --markdown").finish().expect_code(1).stdout;
    let chart = fs::read_to_string(sandbox.path("r.svg")).unwrap();
    assert!([&table, &markdown, &headline, &chart].iter().all(|text| !text.contains('\u{1b}')));
    assert!(!markdown.contains("<b>") && !headline.contains("<b>") && !chart.contains("<b>"));
    // The model, four lines of tables, the note on mixed graders, and the set, id and error of the failed row.
    assert_eq!(markdown.matches(r"&lt;b&gt;&amp;\|\*x\*\[a\](b)\`\\n\\u{1b}\[2J").count(), 9, "{markdown}");
    if is_installed("python3") {
        let script = "import sys, xml.etree.ElementTree as tree; print(*tree.parse(sys.argv[1]).getroot().itertext())";
        let shown =
            Command::new("python3").args(["-c", script]).arg(sandbox.path("r.svg")).finish().expect_code(0).stdout;
        assert!(shown.contains(r"Model <b>&|*x*[a](b)`\n\u{1b}[2J"), "{shown}");
    }
}
