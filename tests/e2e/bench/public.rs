//! The public sets: their download, and the graders held against them.

use std::io::read_to_string;

use super::*;
use crate::harness::{Finish, skip, variable};
use crate::hub_server::{Fault, Hub};

const MATH500: &str = "datasets/HuggingFaceH4/MATH-500/resolve/6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be/test.jsonl";

fn data() -> Option<PathBuf> {
    let folder = variable("DRAFTREE_TEST_DATA").map(|folder| std::path::absolute(folder).unwrap());
    if folder.is_none() {
        skip("DRAFTREE_TEST_DATA does not name a folder with the public sets");
    }
    folder
}

fn unpacked(folder: &Path, set: &str) -> String {
    read_to_string(flate2::read::GzDecoder::new(fs::File::open(folder.join(format!("{set}.jsonl.gz"))).unwrap()))
        .unwrap()
}

fn download(hub: &Hub, sandbox: &Sandbox) -> Command {
    let mut command = hub.command(sandbox);
    command.args(["bench", "math500", "--limit", "1"]).args(tiny_pair());
    command
}

#[test]
fn a_download_with_another_checksum_is_discarded() {
    let (sandbox, hub) = (Sandbox::new(), Hub::start());
    hub.publish(MATH500, lines([json!({"problem": "1+1?", "answer": "3"})]));
    download(&hub, &sandbox).finish().expect_code(1).expect_says(&["Hendrycks", "SHA-256", "--data-dir"]);
    assert!(!sandbox.path("cache/sets/math500.jsonl").exists());
}

#[test]
fn a_set_is_downloaded_once_and_again_if_damaged() {
    let Some(folder) = data() else { return };
    let (sandbox, hub) = (Sandbox::new(), Hub::start());
    hub.publish(MATH500, unpacked(&folder, "math500"));
    hub.state().faults.push_back(Fault::Cut(1000));
    download(&hub, &sandbox).finish().expect_code(0).expect_says(&["trying again"]);
    download(&hub, &sandbox).finish().expect_code(0);
    assert_eq!(hub.offsets("test.jsonl").len(), 2);
    sandbox.write("cache/sets/math500.jsonl", "{}");
    hub.publish(MATH500, fs::read(folder.join("math500.jsonl.gz")).unwrap());
    download(&hub, &sandbox).finish().expect_code(0).expect_says(&["is damaged"]);
    bench(&sandbox, "math500 --limit 1").finish().expect_code(0);
}

#[test]
fn all_three_sets_match_their_pins_and_run() {
    let Some(folder) = data() else { return };
    let sandbox = Sandbox::new();
    let mut command = bench(&sandbox, "humaneval math500 gsm8k --limit 2 --json --data-dir");
    let outcome = command.arg(folder).finish().expect_code(0);
    assert!(!outcome.stderr.contains("not the published file"));
    assert!((0..3).all(|set| outcome.document()["sets"][set]["modes"][2]["equal_to_plain"] == 2));
}

/// The share of rows that get the grade in their `label`.
fn agreement(folder: &Path, set: &str, rows: Vec<Value>) -> f64 {
    let (sandbox, count) = (Sandbox::new(), rows.len());
    sandbox.write("a.jsonl", lines(rows));
    let outcome = draftree(&sandbox, &format!("grade {set} a.jsonl --run-code --data-dir")).arg(folder).finish();
    parse(&outcome.expect_code(0).stdout).iter().filter(|row| row["correct"] == row["label"]).count() as f64
        / count as f64
}

#[test]
fn the_maths_grader_agrees_with_another_and_with_the_sets_own_solutions() {
    let Some(folder) = data() else { return };
    let labelled = rows(folder.join("math-grading.jsonl"));
    let labelled =
        labelled.iter().map(|row| json!({"output": row["output"], "answer": row["answer"], "label": row["correct"]}));
    assert!(agreement(&folder, "math500", labelled.collect()) >= 0.97);
    for (set, solution) in [("math500", "solution"), ("gsm8k", "answer")] {
        let own = |row: &Value| json!({"output": row[solution], "answer": row["answer"], "label": true});
        assert!(agreement(&folder, set, parse(&unpacked(&folder, set)).iter().map(own).collect()) == 1.0, "{set}");
    }
}

#[test]
fn each_answer_that_an_earlier_grader_misjudged_gets_its_right_verdict() {
    let Some(folder) = data().filter(|_| is_installed("python3")) else { return };
    let faults = folder.join("../faults/grading.jsonl");
    if !faults.exists() {
        return skip("there is no faults/grading.jsonl beside DRAFTREE_TEST_DATA");
    }
    for set in ["gsm8k", "math500", "humaneval"] {
        let mut rows = rows(&faults);
        rows.retain(|row| row["set"] == set);
        rows.iter_mut().for_each(|row| row["label"] = row["expected"].clone());
        assert_eq!(agreement(&folder, set, rows), 1.0, "{set}");
    }
}

#[test]
fn every_canonical_solution_of_humaneval_passes() {
    let Some(folder) = data().filter(|_| is_installed("python3")) else { return };
    let own = |row: &Value| json!({"task_id": row["task_id"], "output": row["canonical_solution"], "label": true});
    let solutions: Vec<_> = parse(&unpacked(&folder, "humaneval")).iter().map(own).collect();
    assert_eq!((solutions.len(), agreement(&folder, "humaneval", solutions)), (164, 1.0));
}
