//! `draftree tune`.

use std::ffi::OsStr;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::{tuning_file, tuning_files};
use crate::batch::{CODE, FIBONACCI, Line, SAMPLED, count, counting, line, run_batch};
use crate::exact::shallow_target;
use crate::harness::{DFLASH, Finish, Sandbox, TARGET, device, on_gpu};

/// On `prompts`, which are raw.
fn tune(sandbox: &Sandbox, draft: impl AsRef<OsStr>, prompts: &[&str], flags: &str) -> Command {
    let file = sandbox
        .write("p.jsonl", String::from_iter(prompts.iter().map(|text| format!("{}\n", json!({"prompt": text})))));
    let mut command = sandbox.command();
    command.args(["tune", "--raw", "--device", &device(), "-m", TARGET, "-d"]).arg(draft).arg(file);
    command.args(flags.split_whitespace());
    command
}

fn curve(document: &Value) -> &[Value] {
    document["curve"].as_array().unwrap()
}

fn ways(document: &Value) -> String {
    let way = |point: &Value| format!("{} {}", point["mode"], point["budget"]).replace('"', "");
    curve(document).iter().map(way).collect::<Vec<_>>().join(", ")
}

#[test]
fn one_answer_gives_the_steps_of_a_real_run_at_each_budget() {
    let (sandbox, repeating) = (Sandbox::new(), counting(50));
    let prompts = [FIBONACCI, &repeating];
    let drafts = [DFLASH.into(), "mtp".into(), shallow_target(&sandbox), "ngram".into()];
    for (draft, sampling) in
        drafts.iter().map(|draft| (draft, "")).chain([(&drafts[0], SAMPLED), (&drafts[1], SAMPLED)])
    {
        let document = tune(&sandbox, draft, &prompts, &format!("-n 44 --budgets 9,3,0,3 {sampling}")).json();
        assert_eq!(ways(&document), "plain 0, tree 3, tree 9, chain 3, chain 9, tree auto");
        let fixed = &curve(&document)[..5];
        let real = |point: &Value| {
            let chain = if point["mode"] == "chain" { "--chain" } else { "" };
            prompts.map(|prompt| line(prompt, &format!("-n 44 {sampling} --budget {} {chain}", point["budget"])))
        };
        let lines: Vec<Line> = fixed.iter().flat_map(real).collect();
        let runs = run_batch(&sandbox, sandbox.run(TARGET, draft).args(["--budget", "31"]), &lines);
        for (point, runs) in fixed.iter().zip(runs.chunks(prompts.len())) {
            let total = |name| runs.iter().map(|run| count(run, name)).sum::<u64>();
            assert_eq!([&point["steps"], &point["drafted"]], [total("steps"), total("drafted")], "{draft:?} {point}");
            assert_eq!(document["tokens"], total("generated") - prompts.len() as u64);
        }
        assert!(fixed[2]["steps"].as_u64() < fixed[0]["steps"].as_u64(), "{document}");
    }
}

#[test]
fn it_names_the_fastest_and_stores_what_auto_then_uses() {
    let sandbox = Sandbox::new();
    let document = tune(&sandbox, DFLASH, &[CODE], "-n 40 --budgets 1,4,70 --lookup off").json();
    assert_eq!(ways(&document), "plain 0, tree 1, tree 4, tree 70, chain 4, chain 70, tree auto");
    let number = |point: &Value, name: &str| point[name].as_f64().unwrap();
    for point in curve(&document) {
        let speed = 39e3 / (number(point, "draft_ms") + number(point, "target_ms"));
        assert!((number(point, "tokens_per_second") / speed - 1.0).abs() < 1e-9, "{point}");
        assert!(point["budget"] == "auto" || number(point, "speedup") <= number(&document["best"], "speedup"));
    }
    assert!(curve(&document).contains(&document["best"]));

    let (path, stored) = tuning_file(&sandbox);
    assert_eq!(document["file"], json!(path));
    assert_ne!(stored["tuned"]["calibration"], json!([0.0, 1.0, 0.0, 0.0, 0.0, 0.0]));
    let run = |flags| sandbox.run(TARGET, DFLASH).args(line(CODE, flags)).args(["--lookup", "off"]).json();
    run("-n 8");
    assert_eq!(tuning_file(&sandbox).1, stored);

    // Had drafting lost by far, a run would probe once and rest, unless it samples.
    let mut hopeless = stored;
    hopeless["tuned"]["step"] = json!({"tokens": 1, "plain_steps": 1000});
    hopeless["tuned"]["calibration"] = json!([5, 0, 0, 0, 0, 0]);
    fs::write(path, hopeless.to_string()).unwrap();
    let drafted_steps = |flags| {
        let nodes = crate::harness::integers(&run(flags)["stats"]["step_nodes"]);
        nodes.into_iter().filter(|&nodes| nodes > 0).count()
    };
    assert_eq!(drafted_steps("-n 64"), 1);
    assert!(drafted_steps("-n 64 --ignore-eos --temperature 1 --seed 1") > 1);
}

#[test]
fn the_built_in_prompts_give_a_curve_and_advice() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command();
    command.args(["tune", "--device", &device(), "-m", TARGET, "-d", DFLASH, "-n", "14", "--limit", "3", "-v"]);
    let outcome = command.env("COLUMNS", "80").finish().expect_code(0).expect_says(&["[3/3] quick prose-1: "]);
    let fits = |line: &str| line.chars().count() <= 80 || line.starts_with("Stored");
    assert!(outcome.stdout.lines().all(fits), "{}", outcome.stdout);
    let bars: Vec<&str> = outcome.stdout.lines().filter(|line| line.contains('█')).collect();
    assert!(bars.len() >= 12 && bars[0].starts_with("plain"), "{}", outcome.stdout);
    let [best] = bars.iter().filter(|line| line.ends_with(" best")).collect::<Vec<_>>()[..] else { panic!("{bars:?}") };
    let advice = match best.split_whitespace().collect::<Vec<_>>()[..2] {
        ["plain", _] if outcome.stdout.contains("auto, does better") => "beats plain decoding here.\n".to_owned(),
        ["plain", _] => "Use no draft: --draft none\n".to_owned(),
        ["chain", budget] => format!(": --chain --budget {budget}\n"),
        [_, budget] => format!(": --budget {budget}\n"),
        _ => unreachable!(),
    };
    assert!(outcome.stdout.contains(&advice) && outcome.stdout.contains("Stored for"), "{}", outcome.stdout);
}

#[test]
fn its_flags_are_obeyed_or_refused() {
    let (sandbox, long) = (Sandbox::new(), counting(90));
    let command = |flags| tune(&sandbox, DFLASH, &[&long, CODE], flags);
    for (flags, cause) in [
        ("-d none", "--draft none"),
        ("--budgets 0", "above 0"),
        ("--budget 0", "above 0"),
        ("--budgets 3,256", "0 to 255"),
        ("--budgets 3 --budget 4", "cannot be used with"),
        ("--seconds 0", "--seconds"),
        ("-n 1", "2 or more"),
        ("--ctx 4", "none of the prompts"),
    ] {
        command(flags).finish().expect_refusal(&[cause]);
    }
    assert!(tuning_files(&sandbox).is_empty());

    let outcome = command("--ctx 30 --chain --budget 1 --json").finish().expect_code(0);
    let document = outcome.expect_says(&["leaving out p.jsonl 1", "90 tokens"]).document();
    assert_eq!((&document["prompts"], &*ways(&document)), (&json!(1), "plain 0, chain 1, chain auto"));

    let outcome = tune(&sandbox, DFLASH, &[CODE; 9000], "--seconds 3 --budget 2 --json").finish().expect_code(0);
    assert!(outcome.expect_says(&["--seconds 3"]).document()["prompts"].as_u64() < Some(9000));
}

#[test]
fn too_little_evidence_leaves_a_stored_tuning_alone() {
    let sandbox = Sandbox::new();
    tune(&sandbox, DFLASH, &[CODE], "-n 40 --budget 2").json();
    let stored = tuning_file(&sandbox);
    let brief = tune(&sandbox, DFLASH, &[CODE], "-n 4 --budget 2 --json").finish().expect_code(0);
    assert!(brief.expect_says(&["nothing is stored"]).document()["file"].is_null());
    if !on_gpu() {
        let outcome = tune(&sandbox, DFLASH, &[&counting(30_000)], "--seconds 1 --budget 2 --threads 1").finish();
        outcome.expect_code(1).expect_says(&["--seconds 1 passed after only 0 tokens"]);
    }
    assert_eq!(tuning_file(&sandbox), stored);
}

#[test]
fn figures_that_cannot_be_stored_are_still_printed() {
    let sandbox = Sandbox::new();
    sandbox.write("cache/tuning", "a file where the folder belongs");
    let outcome = tune(&sandbox, DFLASH, &[CODE], "-n 40 --budget 2 --json").finish().expect_code(1);
    let document = outcome.expect_says(&["cannot write"]).document();
    assert!(document["file"].is_null() && document["error"].is_string() && curve(&document).len() == 4);
}
