//! The file in which `auto` keeps its costs.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use super::{tuning_file, tuning_files};
use crate::batch::{CODE, line};
use crate::harness::{DFLASH, Finish, Outcome, Sandbox, TARGET, device, on_gpu};

#[track_caller]
fn run(sandbox: &Sandbox, flags: &str) -> Outcome {
    sandbox.run(TARGET, DFLASH).args(line(CODE, &format!("-n 6 --json {flags}"))).finish().expect_code(0)
}

#[test]
fn the_costs_are_measured_once_for_each_set_of_conditions_and_only_if_needed() {
    let (sandbox, one) = (Sandbox::new(), device());
    for flags in ["--budget 7", "-d none", "-n 1", "--dry-run"] {
        run(&sandbox, flags);
        assert!(tuning_files(&sandbox).is_empty(), "{flags}");
    }
    let first = run(&sandbox, "").document();
    let (path, document) = tuning_file(&sandbox);
    assert_eq!(
        [&document["format"], &document["conditions"]["version"]],
        [&json!(1), &json!(env!("CARGO_PKG_VERSION"))]
    );
    let times: Vec<(usize, f64)> = serde_json::from_value(document["costs"]["step_ms"].clone()).unwrap();
    assert!(times.len() >= 2 && document["costs"]["first_pass_ms"].as_f64() > Some(0.0), "{document}");
    // Each of those sizes ran at least once, and within the loading.
    assert!(first["stats"]["load_ms"].as_f64() > Some(times.iter().map(|time| time.1).sum()), "{first}");

    let written = fs::metadata(&path).unwrap().ino();
    let copy = sandbox.write("renamed.gguf", fs::read(TARGET).unwrap());
    for flags in ["", "--chain --temperature 1 --ctx 900", &format!("-m {}", copy.display())] {
        assert!(!run(&sandbox, flags).stderr.contains("measure"));
        assert_eq!(fs::metadata(tuning_file(&sandbox).0).unwrap().ino(), written, "{flags}");
    }
    let split = format!("--device {one},{one} --split");
    let others =
        ["-d mtp", "--kv-type q8_0", "--draft-set block_size=8", &format!("{split} 3,5"), &format!("{split} 4,4")];
    for (files, flags) in (2..).zip(others.into_iter().chain((!on_gpu()).then_some("--threads 37"))) {
        run(&sandbox, flags);
        assert_eq!(tuning_files(&sandbox).len(), files, "{flags}");
    }
}

#[test]
fn a_damaged_file_is_reported_and_measured_again() {
    let sandbox = Sandbox::new();
    let tokens = run(&sandbox, "").document()["tokens"].clone();
    let (path, good) = tuning_file(&sandbox);
    let edited = |pointer: &str, value: Value| {
        let mut document = good.clone();
        *document.pointer_mut(pointer).unwrap() = value;
        document.to_string().into_bytes()
    };
    let step = json!({"tokens": 2, "plain_steps": 0});
    let tuned = json!({"warmth": 0, "chain": false, "calibration": [0, 1, 0, 0, 0, 0], "step": step});
    let damages = [
        (Vec::new(), "EOF"),
        (good.to_string().as_bytes()[..300].to_vec(), "EOF"),
        (vec![0; 700], "NUL"),
        (vec![b' '; 2 << 20], "1 MiB"),
        (edited("/format", json!(2)), "format 2"),
        (edited("/conditions/kv_type", json!("q8_0")), "other conditions"),
        (edited("/costs/step_ms", json!([])), "one row"),
        (edited("/costs/step_ms", json!([[1, 1.0], [4, 2.0], [4, 3.0]])), "out of order"),
        (edited("/costs/step_ms/1/1", json!(-2.5)), "-2.5 ms"),
        (edited("/costs/first_pass_ms", json!("1,5")), "expected f64"),
        (edited("/tuned", tuned), "out of range"),
    ];
    for (bytes, cause) in damages {
        fs::write(&path, &bytes).unwrap();
        let outcome = run(&sandbox, "").expect_says(&[path.to_str().unwrap(), "is damaged", "measured again", cause]);
        assert_eq!(outcome.document()["tokens"], tokens);
        assert!(fs::read(&path).unwrap() != bytes && tuning_file(&sandbox).1["conditions"] == good["conditions"]);
    }
    assert!(!run(&sandbox, "").stderr.contains("damaged"));
}

#[test]
fn a_file_that_an_editor_has_saved_is_used_and_so_are_absurd_costs() {
    let sandbox = Sandbox::new();
    let tokens = run(&sandbox, "").document()["tokens"].clone();
    let (path, mut document) = tuning_file(&sandbox);
    let windows = format!("\u{feff}{document:#}").replace('\n', "\r\n");
    let mut files = vec![windows.encode_utf16().flat_map(u16::to_le_bytes).collect(), windows.into_bytes()];
    let tuned = r#"{"warmth": 0, "chain": false, "calibration": [0, 1.00, 0, 0, 0, 0], "step": {"tokens": 2E0, "plain_steps": 1.50}}"#;
    files.push(document.to_string().replace(r#""tuned":null"#, &format!(r#""tuned":{tuned}"#)).into_bytes());
    for curve in [json!([[1, 1e8], [2, 1e-6]]), json!([[1, 1e-6], [2, 1e8]]), json!([[1, 3]])] {
        document["costs"]["step_ms"] = curve;
        files.push(document.to_string().into_bytes());
    }
    for bytes in files {
        fs::write(&path, &bytes).unwrap();
        assert_eq!(run(&sandbox, "").document()["tokens"], tokens);
        assert_eq!(fs::read(&path).unwrap(), bytes);
    }
}

#[test]
fn costs_that_cannot_be_measured_are_guessed_and_not_stored() {
    let sandbox = Sandbox::new();
    let outcome = run(&sandbox, "--fail-measurement").expect_says(&["starts from a guess", "out of memory"]);
    assert_eq!(outcome.document()["tokens"], run(&sandbox, "-d none").document()["tokens"]);
    assert!(tuning_files(&sandbox).is_empty());
}

#[test]
fn costs_that_cannot_be_stored_are_still_used() {
    let sandbox = Sandbox::new();
    sandbox.write("cache/tuning", "a file where the folder belongs");
    let outcome = run(&sandbox, "").expect_says(&["measure its costs again in the next run", "cannot write"]);
    assert_eq!(outcome.document()["tokens"], run(&sandbox, "-d none").document()["tokens"]);
}
