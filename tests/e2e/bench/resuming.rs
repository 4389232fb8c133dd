//! Result files survive kills, full disks and mistakes.

use std::os::unix::process::CommandExt;
use std::process::Child;
use std::time::Duration;

use super::*;
use crate::harness::{Finish, Outcome, on_gpu};

pub fn signal(child: &Child, signal: i32) {
    // SAFETY: the child has not been waited for, so the id is still its own.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

/// Starts a run, and freezes it once it has written two rows.
pub fn frozen(sandbox: &Sandbox, words: &str) -> Child {
    let mut child = bench(sandbox, words).spawn().unwrap();
    while fs::read(sandbox.path("r.jsonl")).unwrap_or_default().split(|&byte| byte == b'\n').count() < 3 {
        assert!(child.try_wait().unwrap().is_none(), "the run ended early");
        std::thread::sleep(Duration::from_millis(1));
    }
    signal(&child, libc::SIGSTOP);
    child
}

#[test]
fn a_run_killed_in_mid_line_resumes_with_its_own_seed_and_placement() {
    let sandbox = Sandbox::new();
    prompts(&sandbox, 8);
    let words = "p.jsonl -n 24 --temperature 1 --out r.jsonl";
    let mut child = frozen(&sandbox, &format!("{words} --device {0},{0} --split 3,5", device()));
    let second = bench(&sandbox, words).finish();
    child.kill().unwrap();
    child.wait().unwrap();
    second.expect_refusal(&["another run is writing"]);
    let written = fs::read(sandbox.path("r.jsonl")).unwrap();
    sandbox.write("r.jsonl", &written[..written.len() - 300]);
    let partial = draftree(&sandbox, "report r.jsonl").finish().expect_code(0).expect_says(&["unfinished row"]);
    assert!(partial.stdout.contains("Incomplete: p.jsonl lacks"));

    bench(&sandbox, words).args(["--device", "auto"]).finish().expect_code(0).expect_says(&["resuming"]);
    let resumed = rows(sandbox.path("r.jsonl"));
    assert_eq!(resumed[23]["settings"]["split"], json!([3, 5]));
    let seed = &resumed[0]["settings"]["seed"];
    bench(&sandbox, &format!("{words} --seed {seed} --out whole.jsonl")).finish().expect_code(0);
    assert_eq!(answers(&resumed), answers(&rows(sandbox.path("whole.jsonl"))));
}

#[test]
fn an_interrupted_run_reports_its_whole_rows() {
    let sandbox = Sandbox::new();
    prompts(&sandbox, 200);
    let child = frozen(&sandbox, "p.jsonl -n 32 --out r.jsonl --json");
    signal(&child, libc::SIGINT);
    signal(&child, libc::SIGCONT);
    let report = Outcome::new(child.wait_with_output().unwrap(), " bench").expect_code(130).document();
    let rows = rows(sandbox.path("r.jsonl"));
    assert!(rows.iter().all(|row| row["finish_reason"] != "interrupted" && row.get("error").is_none()));
    assert_eq!(
        (&report["sets"][0]["missing_rows"], &report["error"]),
        (&json!(600 - rows.len()), &json!("interrupted"))
    );
}

#[test]
fn a_full_disk_is_an_error_and_loses_no_earlier_row() {
    let sandbox = Sandbox::new();
    prompts(&sandbox, 3);
    bench(&sandbox, "p.jsonl --out /dev/full").finish().expect_code(1).expect_says(&["No space left"]);
    if on_gpu() {
        return crate::harness::skip("a limit on file size would also hit the cache of kernels");
    }
    let mut limited = bench(&sandbox, "p.jsonl --out r.jsonl");
    let limit = libc::rlimit { rlim_cur: 5000, rlim_max: 5000 };
    // SAFETY: `setrlimit` may be called between fork and exec, and the pointer is valid.
    unsafe { limited.pre_exec(move || Ok(_ = libc::setrlimit(libc::RLIMIT_FSIZE, &limit))) };
    limited.finish().expect_code(1).expect_says(&["cannot write r.jsonl", "resumes"]);
    let kept = rows(sandbox.path("r.jsonl"));
    assert!((1..9).contains(&kept.len()));
    bench(&sandbox, "p.jsonl --out r.jsonl").finish().expect_code(0);
    let all = rows(sandbox.path("r.jsonl"));
    assert_eq!((answers(&all).len(), &all[..kept.len()]), (9, &kept[..]));
}

#[test]
fn changed_settings_and_prompts_are_refused_by_name() {
    let sandbox = Sandbox::new();
    let file = prompts(&sandbox, 2);
    let words = "p.jsonl --temperature 1 --seed 1 --out r.jsonl";
    bench(&sandbox, words).finish().expect_code(0);
    let before = fs::read(sandbox.path("r.jsonl")).unwrap();
    sandbox.write("t.jinja", "{{ messages[0].content }}");
    let changes = [
        ("-n 7", "--max-tokens (8, then 7)"),
        ("--seed 2", "--seed"),
        ("--think", "--think"),
        ("--budget 5", "--budget"),
        ("--kv-type q8_0", "--kv-type"),
        ("--lookup off", "--lookup (true, then false)"),
        ("--chat-template t.jinja", "--chat-template"),
        ("--shard 1/2", "--shard"),
        ("--modes plain", "--modes"),
        ("-d none", "draft_id"),
    ];
    for (change, name) in changes {
        bench(&sandbox, &format!("{words} {change}")).finish().expect_refusal(&[name]);
    }
    sandbox.write("moved.gguf", fs::read(TARGET).unwrap());
    bench(&sandbox, words).args(["-m", "moved.gguf"]).finish().expect_code(0).expect_says(&["6 of 6 rows are done"]);
    crate::patch::Patch::of(TARGET)
        .edit("token_embd.weight", |tensor| tensor.bytes.reverse())
        .save(&sandbox, "moved.gguf");
    bench(&sandbox, words).args(["-m", "moved.gguf"]).finish().expect_refusal(&["model_id"]);
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("add_1", "sub_1")).unwrap();
    bench(&sandbox, words).finish().expect_refusal(&["p.jsonl 2 has changed"]);
    prompts(&sandbox, 3);
    bench(&sandbox, words).finish().expect_refusal(&["had 2 prompts"]);
    assert_eq!(fs::read(sandbox.path("r.jsonl")).unwrap(), before);
}

#[test]
fn a_file_that_is_not_ours_is_left_alone() {
    let sandbox = Sandbox::new();
    for (text, cause) in
        [("my notes", "line 1"), ("{\"prompt\": \"a\"}", "not a row"), ("{\"format\":3}\n", "format 3")]
    {
        let path = sandbox.write("r.jsonl", text);
        bench(&sandbox, "--out r.jsonl").finish().expect_refusal(&[cause]);
        assert_eq!(fs::read_to_string(path).unwrap(), text);
    }
}

#[test]
fn a_failed_row_gives_way_to_its_retry_even_without_a_final_newline() {
    let sandbox = Sandbox::new();
    prompts(&sandbox, 1);
    bench(&sandbox, "p.jsonl --out r.jsonl").finish().expect_code(0);
    let mut stored = rows(sandbox.path("r.jsonl"));
    stored[1]["error"] = "the device fell off the bus".into();
    sandbox.write("r.jsonl", lines(stored).trim_end());
    let report = bench(&sandbox, "p.jsonl --out r.jsonl").json();
    assert_eq!((&report["failed"], &report["duplicates"]), (&json!([]), &json!(0)));
    assert_eq!(rows(sandbox.path("r.jsonl"))[3]["mode"], "chain");
}
