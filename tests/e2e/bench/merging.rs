//! Rows that come twice, files that change under a run, a raised `--limit`, charts that cannot be written, and memory.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use super::resuming::{frozen, signal};
use super::*;
use crate::harness::{Finish, Outcome};

fn write_edited(sandbox: &Sandbox, name: &str, edit: impl Fn(&mut Value)) {
    let mut rows = stored_rows();
    rows.iter_mut().for_each(edit);
    sandbox.write(name, lines(rows));
}

#[test]
fn duplicates_that_disagree_are_named_in_either_order() {
    let sandbox = Sandbox::new();
    write_edited(&sandbox, "a.jsonl", |_| {});
    type Edit = fn(&mut Value);
    let edits: [(Edit, &str); 3] = [
        (|row| row["tokens"][4] = json!(7), "differ at token 5"),
        (|row| drop(row["tokens"].as_array_mut().unwrap().pop()), "differ at token 12"),
        (|row| row["correct"] = json!(true), "grade the same answer differently"),
    ];
    for (edit, phrase) in edits {
        write_edited(&sandbox, "b.jsonl", |row| {
            if row["id"] == "half" && row["mode"] == "tree" {
                edit(row);
            }
        });
        for (first, second) in [("a.jsonl", "b.jsonl"), ("b.jsonl", "a.jsonl")] {
            let outcome = draftree(&sandbox, &format!("report {first} {second}")).finish().expect_code(1);
            let line = format!("Conflict: set.jsonl half, tree: {first} and {second} {phrase}");
            assert!(outcome.stdout.contains(&line), "{}", outcome.stdout);
        }
    }
    let joined = ["a.jsonl", "b.jsonl"].map(|name| fs::read(sandbox.path(name)).unwrap()).concat();
    let report = draftree(&sandbox, "report - --json").finish_with_input(&joined).expect_code(1).document();
    assert_eq!((&report["conflicts"][0]["id"], report["conflicts"].as_array().unwrap().len()), (&json!("half"), 1));
}

#[test]
fn the_newest_grade_counts_in_any_order() {
    let sandbox = Sandbox::new();
    for (name, correct, version) in
        [("none", json!(null), json!(null)), ("old", json!(false), json!(null)), ("new", json!(true), json!(2))]
    {
        write_edited(&sandbox, name, |row| {
            (row["grader"], row["settings"]["run_code"]) = (json!("code"), json!(name == "old"));
            (row["correct"], row["grader_version"]) = (correct.clone(), version.clone());
        });
    }
    for (files, expected) in [
        ("none", [0, 0, 3]),
        ("none old", [0, 3, 0]),
        ("old none", [0, 3, 0]),
        ("none old new", [3, 3, 0]),
        ("new old none", [3, 3, 0]),
    ] {
        let tree = &draftree(&sandbox, &format!("report {files}")).json()["sets"][0]["modes"][2];
        assert_eq!([&tree["correct"], &tree["graded"], &tree["not_run"]], expected, "{files}");
    }
}

#[test]
fn a_file_that_is_replaced_removed_or_cut_during_a_run_is_an_error() {
    let first_line = |path: &Path| format!("{}\n", fs::read_to_string(path).unwrap().lines().next().unwrap());
    for change in ["replaced", "removed", "changed"] {
        let sandbox = Sandbox::new();
        prompts(&sandbox, 100);
        let (child, path) = (frozen(&sandbox, "p.jsonl -n 32 --out r.jsonl"), sandbox.path("r.jsonl"));
        match change {
            "replaced" => fs::rename(sandbox.write("edited", first_line(&path)), &path).unwrap(),
            "removed" => fs::remove_file(&path).unwrap(),
            _ => fs::write(&path, first_line(&path)).unwrap(),
        }
        signal(&child, libc::SIGCONT);
        Outcome::new(child.wait_with_output().unwrap(), " bench").expect_code(1).expect_says(&["r.jsonl was", change]);
        assert!(!fs::read(&path).unwrap_or_default().contains(&0), "the file was padded");
    }
}

#[test]
fn a_higher_limit_adds_prompts_and_a_lower_one_reports_fewer() {
    let sandbox = Sandbox::new();
    let file = prompts(&sandbox, 7);
    let run = |words: &str| bench(&sandbox, &format!("p.jsonl --shuffle 1 --modes tree -n 3 {words}"));
    let mut before = Vec::new();
    for (limit, prompts, stored) in
        [("--limit 4", 4, 4), ("--limit 6", 6, 6), ("--limit 2", 2, 6), ("", 7, 7), ("--limit 9", 7, 7)]
    {
        let set = &run(&format!("{limit} --out r.jsonl")).json()["sets"][0];
        assert_eq!([&set["size"], &set["modes"][0]["prompts"], &set["missing_rows"]], [prompts, prompts, 0], "{limit}");
        let now = rows(sandbox.path("r.jsonl"));
        assert!(now.len() == stored && now.starts_with(&before), "{limit}");
        before = now;
    }
    run("--out whole.jsonl").finish().expect_code(0);
    assert_eq!(answers(&before), answers(&rows(sandbox.path("whole.jsonl"))));
    let set = &draftree(&sandbox, "report r.jsonl").json()["sets"][0];
    assert_eq!([&set["size"], &set["modes"][0]["prompts"], &set["missing_rows"]], [7, 7, 0]);

    bench(&sandbox, "p.jsonl --limit 1 --out first.jsonl").finish().expect_code(0);
    fs::write(&file, format!("{{\"id\": \"new\", \"prompt\": \"a\"}}\n{}", fs::read_to_string(&file).unwrap()))
        .unwrap();
    bench(&sandbox, "p.jsonl --limit 2 --out first.jsonl").finish().expect_refusal(&["order of the prompts"]);
}

#[test]
fn a_chart_is_svg_and_is_written_whole_or_not_at_all() {
    let sandbox = Sandbox::new();
    write_edited(&sandbox, "r.jsonl", |_| {});
    for name in ["x.png", "x.PDF", "x.svgz", "new.jsonl"] {
        draftree(&sandbox, &format!("report r.jsonl --svg {name}")).finish().expect_refusal(&["only SVG", ".svg"]);
    }
    sandbox.write("old.svg", "the last chart");
    let files = || fs::read_dir(sandbox.path("")).unwrap().count();
    let before = files();
    for name in ["new.svg", "old.svg"] {
        let (mut limited, limit) =
            (draftree(&sandbox, "report r.jsonl --svg"), libc::rlimit { rlim_cur: 99, rlim_max: 99 });
        // SAFETY: `setrlimit` may be called between fork and exec, and the pointer is valid.
        unsafe { limited.pre_exec(move || Ok(_ = libc::setrlimit(libc::RLIMIT_FSIZE, &limit))) };
        limited.arg(name).finish().expect_code(1).expect_says(&["cannot write", name]);
    }
    assert_eq!(files(), before);
    assert_eq!(fs::read_to_string(sandbox.path("old.svg")).unwrap(), "the last chart");
    fs::set_permissions(sandbox.path("old.svg"), fs::Permissions::from_mode(0o640)).unwrap();
    draftree(&sandbox, "report r.jsonl --svg old.svg").finish().expect_code(0);
    assert_eq!(fs::metadata(sandbox.path("old.svg")).unwrap().permissions().mode() & 0o777, 0o640);
    draftree(&sandbox, "report r.jsonl --svg /dev/full").finish().expect_code(1).expect_says(&["No space left"]);
    draftree(&sandbox, "report r.jsonl --svg r.jsonl/x.svg").finish().expect_refusal(&["cannot write"]);
}

#[test]
fn a_report_takes_less_than_twice_the_memory_of_its_file() {
    const ROWS: usize = 30_000;
    let sandbox = Sandbox::new();
    let (row, mut file) = (stored_rows()[0].to_string(), fs::File::create(sandbox.path("r.jsonl")).unwrap());
    for index in 0..ROWS {
        file.write_all((row.replace("\"rivers\"", &index.to_string()) + "\r\n").as_bytes()).unwrap();
    }
    let (mut limited, bytes) = (draftree(&sandbox, "report r.jsonl"), 2 * file.metadata().unwrap().len());
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: `setrlimit` may be called between fork and exec, and the pointer is valid.
    unsafe { limited.pre_exec(move || Ok(_ = libc::setrlimit(libc::RLIMIT_DATA, &limit))) };
    assert_eq!(limited.json()["sets"][0]["modes"][0]["prompts"], ROWS);
}
