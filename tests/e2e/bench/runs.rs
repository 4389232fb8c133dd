//! What a benchmark runs, and what it reads.

use std::io::Write;

use super::*;
use crate::harness::Finish;

#[test]
fn quick_runs_offline_in_alternating_modes_and_equals_plain() {
    let sandbox = Sandbox::new();
    let outcome = bench(&sandbox, "-n 4 --out r.jsonl").finish().expect_code(0);
    let rows = rows(sandbox.path("r.jsonl"));
    assert_eq!(answers(&rows).len(), 72);
    let modes: Vec<_> = rows[..9].iter().map(|row| row["mode"].as_str().unwrap()).collect();
    assert_eq!(modes.join(" "), "plain chain tree chain tree plain tree plain chain");
    assert!(rows.iter().all(|row| (row["stats"]["drafted"] == 0) == (row["mode"] == "plain")));
    assert_eq!(rows.iter().filter(|row| row["correct"].is_boolean()).count(), 18);
    assert_eq!(outcome.stdout.matches("24/24").count(), 2, "{}", outcome.stdout);
    assert!(outcome.stdout.contains("verify") && outcome.stdout.contains("Tokens kept from a step, tree"));
    assert_eq!(draftree(&sandbox, "report r.jsonl").finish().expect_code(0).stdout, outcome.stdout);
}

#[test]
fn a_row_is_what_run_gives_with_the_same_flags() {
    let sandbox = Sandbox::new();
    prompts(&sandbox, 2);
    let flags = "--temperature 0.7 --seed 5 --think --system Brief. --kv-type q8_0 -n 16";
    bench(&sandbox, &format!("p.jsonl --out r.jsonl {flags}")).finish().expect_code(0);
    for row in rows(sandbox.path("r.jsonl")).iter().filter(|row| row["id"] == 2) {
        let mode = match row["mode"].as_str().unwrap() {
            "plain" => "--budget 0",
            "chain" => "--chain",
            _ => "",
        };
        let words = format!("{flags} {mode}");
        let run =
            draftree(&sandbox, "run").arg("def add_1(x):").args(tiny_pair()).args(words.split_whitespace()).json();
        for pointer in ["/tokens", "/text", "/finish_reason", "/stats/step_tokens", "/stats/step_nodes"] {
            assert_eq!(row.pointer(pointer), run.pointer(pointer), "{pointer} of {}", row["mode"]);
        }
        for name in ["seed", "think", "system", "kv_type", "temperature", "device", "split"] {
            assert_eq!(row["settings"][name], run["settings"][name], "{name}");
        }
        assert!(row["stats"].as_object().unwrap().keys().eq(run["stats"].as_object().unwrap().keys()));
    }
}

#[test]
fn a_failed_prompt_is_marked_left_out_of_the_means_and_tried_again() {
    let sandbox = Sandbox::new();
    let texts = ["def f(x):", &"many words ".repeat(80), "import os"];
    sandbox.write("p.jsonl", lines(texts.map(|text| json!({"prompt": text, "answer": 1}))));
    let command = "p.jsonl --ctx 64 --out r.jsonl";
    let report =
        bench(&sandbox, command).arg("--json").finish().expect_code(1).expect_says(&["3 rows failed"]).document();
    let (failed, good): (Vec<_>, Vec<_>) = rows(sandbox.path("r.jsonl")).into_iter().partition(|row| row["id"] == 2);
    assert!(failed.iter().all(|row| row["error"].as_str().unwrap().contains("--ctx") && row["correct"].is_null()));
    assert!(good.iter().all(|row| row.get("error").is_none()));
    for figures in report["sets"][0]["modes"].as_array().unwrap() {
        let own = good.iter().filter(|row| row["mode"] == figures["mode"]).map(|row| &row["stats"]);
        let total = |name: &str| own.clone().map(|stats| stats[name].as_f64().unwrap()).sum::<f64>();
        assert_near(&figures["tokens_per_second"], (total("generated") - 2.0) * 1e3 / total("decode_ms"));
        assert_eq!([&figures["prompts"], &figures["failed"], &figures["graded"]], [2, 1, 2]);
    }
    let again = bench(&sandbox, command).finish().expect_code(1).expect_says(&["6 of 9 rows are done"]);
    assert!(again.stdout.contains("2 (1 failed)") && again.stdout.contains("Failed: p.jsonl 2, tree: the prompt has"));
    assert_eq!(rows(sandbox.path("r.jsonl")).len(), 12);
}

#[test]
fn answers_of_one_token_have_no_speed() {
    let sandbox = Sandbox::new();
    let report = bench(&sandbox, "--limit 2 -n 1").json();
    for figures in report["sets"][0]["modes"].as_array().unwrap() {
        assert!(["tokens_per_second", "speedup", "tokens_per_step"].iter().all(|name| figures[name].is_null()));
    }
}

#[test]
fn a_prompt_file_as_people_save_it_reads_like_a_clean_one() {
    let sandbox = Sandbox::new();
    let clean =
        lines([json!({"prompt": "é\nx"}), json!({"prompt": "😀", "id": "b"}), json!({"prompt": "def", "answer": 2})]);
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).encode_utf16().flat_map(unit).collect()
    };
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(clean.as_bytes()).unwrap();
    let texts = [
        clean.clone(),
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        format!("\n{}", clean.replace('\n', "\n \t\n\n")),
        clean.trim_end().to_owned(),
    ];
    let files = texts.map(String::into_bytes).into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]);
    let results = files.chain([packer.finish().unwrap()]).enumerate().map(|(index, bytes)| {
        sandbox.write("p.jsonl", bytes);
        bench(&sandbox, &format!("p.jsonl -d none -n 3 --out {index}.jsonl")).finish().expect_code(0);
        let rows = rows(sandbox.path(&format!("{index}.jsonl")));
        (answers(&rows), rows.iter().map(|row| row["problem_digest"].clone()).collect::<Vec<_>>())
    });
    let results: Vec<_> = results.collect();
    assert!(results[0].0.keys().eq([r#""b" "plain" 0"#, r#"1 "plain" 0"#, r#"3 "plain" 0"#]));
    assert!(results.iter().all(|result| *result == results[0]));
}

#[test]
fn a_bad_line_is_named_by_its_number() {
    let sandbox = Sandbox::new();
    let cases: [(&[u8], &str); 8] = [
        (b"{\"prompt\": \"cut", "one JSON object"),
        (b"[1]", "one JSON object"),
        (b"{\"text\": \"a\"}", "no \"prompt\""),
        (b"{\"prompt\": 7}", "must be a string"),
        (b"{\"prompt\": \" \"}", "empty"),
        (b"{\"prompt\": \"a\", \"id\": \"1\"}", "also has the id"),
        (b"{\"prompt\": \"a\", \"answer\": [1]}", "a string or a number"),
        (b"{\"prompt\": \"caf\xe9\"}", "UTF-8"),
    ];
    for (line, cause) in cases {
        sandbox.write("p.jsonl", [b"{\"prompt\": \"a\"}\r\n\r\n", line].concat());
        bench(&sandbox, "p.jsonl -m absent.gguf").finish().expect_refusal(&["p.jsonl line 3", cause]);
    }
}

#[test]
fn wrong_flags_and_sets_are_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("empty.jsonl", "\n");
    fs::File::create(sandbox.path("huge.jsonl")).unwrap().set_len(65 << 20).unwrap();
    let cases = [
        ("empty.jsonl", "no prompts"),
        ("huge.jsonl", "limit of 64 MiB"),
        ("gsm9k", "neither a file nor one of the sets"),
        ("quick quick", "two sets"),
        ("gsm8k", "HF_HUB_OFFLINE"),
        ("gsm8k --data-dir .", "neither gsm8k.jsonl nor"),
        ("--limit 0", "--limit"),
        ("--shard 0/2", "I from 1"),
        ("--shard 3/2", "I from 1"),
        ("--shard 1/2 --temperature 1", "needs --seed"),
        ("--modes tree -d none", "needs a draft"),
        ("--modes chain --budget 0", "needs a draft"),
        ("--modes tree --chain", "cannot be used with"),
        ("--out .", "cannot write"),
    ];
    for (words, cause) in cases {
        bench(&sandbox, words).finish().expect_refusal(&[cause]);
    }
}

#[test]
fn the_public_sets_are_worded_as_published() {
    let sandbox = Sandbox::new();
    let stub = json!({"task_id": "T/7", "prompt": "def f():\n", "entry_point": "f", "test": ""});
    sandbox.write("humaneval.jsonl", lines([stub]));
    sandbox.write("math500.jsonl", lines([json!({"problem": "1+1?", "answer": "2", "unique_id": "a/1.json"})]));
    sandbox.write("gsm8k.jsonl", lines([json!({"question": "2+2?", "answer": "Add.\n#### 4"})]));
    let dflash = [
        "Write a solution to the following problem and make sure that it passes the tests:\n```python\ndef f():\n\n```",
        "1+1?\nPlease reason step by step, and put your final answer within \\boxed{}.",
        "2+2?\nPlease reason step by step, and put your final answer within \\boxed{}.",
    ];
    let lucebox =
        ["def f():\n", "Problem: 1+1?\nSolution: Put your final answer in \\boxed{}.\n", "Question: 2+2?\nAnswer: "];
    for (flag, texts) in [("", dflash), ("--prompt-style lucebox", lucebox)] {
        // Sampled from raw text, the tokens depend on every character of the prompt.
        let flags = "-d none --raw --temperature 2 --seed 1 -n 24";
        sandbox.write("p.jsonl", lines(texts.map(|text| json!({"prompt": text}))));
        let mut command =
            bench(&sandbox, &format!("humaneval math500 gsm8k p.jsonl --data-dir . --out r.jsonl {flags} {flag}"));
        let outcome = command.finish().expect_code(0).expect_says(&["not the published file", "--run-code"]);
        assert!(outcome.stdout.contains("not run"));
        let rows = rows(sandbox.path("r.jsonl"));
        assert!((0..3).all(|set| rows[set]["tokens"] == rows[set + 3]["tokens"]), "{flag}");
        assert_eq!(Value::from_iter(rows[..3].iter().map(|row| row["id"].clone())), json!(["T/7", "a/1.json", 1]));
        fs::remove_file(sandbox.path("r.jsonl")).unwrap();
    }
}

#[test]
fn a_draft_without_a_file_runs_and_resumes() {
    let sandbox = Sandbox::new();
    let words = "--limit 2 -d ngram --out r.jsonl";
    let report = bench(&sandbox, words).json();
    assert_eq!(report["sets"][0]["settings"]["draft_kind"], "ngram");
    assert_eq!(report["sets"][0]["modes"][2]["equal_to_plain"], 2);
    let again = bench(&sandbox, words).finish().expect_code(0).expect_says(&["6 of 6 rows are done"]);
    assert!(!again.stderr.contains("--draft-device"), "{}", again.stderr);
}
