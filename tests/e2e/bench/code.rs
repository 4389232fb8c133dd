//! Generated code is run only when asked, and within limits. Every program here is harmless.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use super::*;
use crate::harness::{Finish, Outcome, skip};

const RIGHT: &str = "    return 2 * x\n";

/// A `humaneval` of one problem, and a command that grades these answers to it.
fn grader(sandbox: &Sandbox, outputs: &[&str]) -> Command {
    let stub = "from typing import List\n\ndef double(x: int) -> int:\n    \"\"\"Twice x.\"\"\"\n";
    let test = "def check(candidate):\n    assert candidate(4) == 8\n";
    sandbox.write(
        "humaneval.jsonl",
        lines([json!({"task_id": "T/0", "prompt": stub, "entry_point": "double", "test": test})]),
    );
    sandbox.write("a.jsonl", lines(outputs.iter().map(|output| json!({"task_id": "T/0", "output": output}))));
    fs::create_dir_all(sandbox.path("tmp")).unwrap();
    let mut command = draftree(sandbox, "grade humaneval a.jsonl --data-dir .");
    command.env("TMPDIR", sandbox.path("tmp")).env("A_SECRET", "1");
    command
}

fn verdicts(outcome: &Outcome) -> Value {
    parse(&outcome.stdout).iter().map(|row| row["correct"].clone()).collect()
}

/// Whether any process works in one of this test's temporary folders.
fn has_processes(sandbox: &Sandbox) -> bool {
    let mut folders =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| fs::read_link(entry.path().join("cwd")).ok());
    folders.any(|folder| folder.starts_with(sandbox.path("tmp")))
}

fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let met = (0..3000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        condition()
    });
    assert!(met, "waited in vain until {what}");
}

#[test]
fn code_is_found_in_an_answer_and_run_only_when_asked() {
    if !is_installed("python3") {
        return;
    }
    let sandbox = Sandbox::new();
    let cases = [
        (RIGHT, true),
        ("    return x + x\n\ndef unfinished(", true),
        ("```python\n    return 2 * x\n```", true),
        ("def double(x: List):\n    return 2 * x", true),
        (
            "Here:\n```python\ndef double(x):\n    return 2 * x\n```\nUse it:\n```python\nprint(double(input()))\n```",
            true,
        ),
        ("1. Code:\n   ```py\n   def double(x):\n       return 2 * x\n   ```", true),
        (
            "```\nfrom __future__ import annotations\ndef double(x): return 2 * x\nif __name__ == '__main__': input()",
            true,
        ),
        ("    import os\n    return 2 * x + len(os.environ.get('A_SECRET', ''))", true),
        (
            "    import threading\n    threading.Thread(target=print).start()\n    open('f', 'w')\n    return 2 * x",
            true,
        ),
        ("def double(x):\n    return 2 * x\n```\n", true),
        ("```python\ndef double(x):\n    return 2 * x```", true),
        ("Here it's:\n\ndef double(x):\n    return 2 * x\n\nIt isn't slow (we hope.", true),
        ("```\ndef double(x):\n    return 2 * x\n\nassert double(1) == 3\nimport unittest\nunittest.main()\n```", true),
        ("```\ndef add(x):\n    return x + x\n```\nThen:\n```\ndef double(x):\n    return add(x)\n```", true),
        ("def double(x):\n    return 2 * x\nIts signature:\n```\ndef double(x):\n```\ndef double(x): ...", true),
        ("T = [\n0,\n]\nfor i in range(1, 9):\n    T.append(2 * i)\ndef double(x):\n    return T[x]", true),
        ("import not_installed\ndef double(x):\n    y = 2 * x\n    return y\ny = input()", true),
        ("import functools\n@functools.cache\ndef double(x):\n    \"\"\"Of\nx.\n\"\"\"\n    return 2 * x", true),
        ("def double(x):\r\n    return 3 * x\r\nNo, rather:\r\ndef double(x):\r\n    return 2 * x\r\n", true),
        ("def double(x):\n    return 2 * x\ndef double(x):\n    return 3 * x", false),
        ("def double(x):\n    return 2 * x\n    if x = 3 then", false),
        ("def triple(x):\n    return 2 * x", false),
        ("<think>```\ndef double(x): return 2 * x\n```</think>No idea.", false),
        ("    return 3 * x", false),
        ("", false),
    ];
    let mut command = grader(&sandbox, &cases.map(|case| case.0));
    assert_eq!(verdicts(&command.finish().expect_code(0).expect_says(&["not run"])), json!(cases.map(|_| ())));
    let outcome =
        command.arg("--run-code").finish().expect_code(0).expect_says(&["temporary folder", "19 of 25 answers"]);
    assert_eq!(verdicts(&outcome), json!(cases.map(|case| case.1)));
    command.env("PATH", "/nowhere").finish().expect_refusal(&["needs python3"]);
}

#[test]
fn loops_hogs_and_early_exits_fail_and_leave_nothing_behind() {
    if !is_installed("python3") {
        return;
    }
    let sandbox = Sandbox::new();
    // Each would pass if it got beyond its first line.
    let starts = [
        "while True: pass",
        "hog = bytearray(2 << 30)",
        "exit(0)",
        "import os; os._exit(0)",
        "print('x' * (4 << 20), flush=True)",
        "import os, time; exit(0) if os.fork() else time.sleep(60)",
        "[open(f'f{n}', 'w').write('x' * 1000000) for n in range(3000)]",
        "pass",
    ];
    let outputs = starts.map(|start| format!("    {start}\n{RIGHT}"));
    let outcome = grader(&sandbox, &outputs.each_ref().map(String::as_str)).arg("--run-code").finish().expect_code(0);
    assert_eq!(verdicts(&outcome), json!([false, false, false, false, false, false, false, true]));
    let reasons = ["3 s of CPU time", "MemoryError", "SystemExit: 0", "ended before the tests did", "File too large"];
    for (row, reason) in parse(&outcome.stdout).iter().zip(reasons) {
        assert!(row["reason"].as_str().unwrap().contains(reason), "{row}");
    }
    wait_until("no process is left", || !has_processes(&sandbox));
    assert_eq!(fs::read_dir(sandbox.path("tmp")).unwrap().count(), 0);
}

#[test]
fn code_dies_with_the_grader() {
    if !is_installed("python3") {
        return;
    }
    let sandbox = Sandbox::new();
    let sleeper = "    import time; open('asleep', 'w'); time.sleep(60)";
    let mut child = grader(&sandbox, &[sleeper]).arg("--run-code").spawn().unwrap();
    let asleep =
        || fs::read_dir(sandbox.path("tmp")).unwrap().flatten().any(|folder| folder.path().join("asleep").exists());
    wait_until("the code runs", || asleep() && has_processes(&sandbox));
    child.kill().unwrap();
    child.wait().unwrap();
    wait_until("no process is left", || !has_processes(&sandbox));
}

/// Makes the command see a kernel with neither seccomp nor Landlock.
fn on_an_old_kernel(command: &mut Command) {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    let calls = [libc::SYS_seccomp, libc::SYS_landlock_create_ruleset].map(|call| (call, Vec::new()));
    let (absent, processor) = (SeccompAction::Errno(libc::ENOSYS as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(calls.into(), SeccompAction::Allow, absent, processor).unwrap();
    let filter = BpfProgram::try_from(filter).unwrap();
    // SAFETY: applying a filter makes two system calls, and allocates nothing. It fails only where there is no seccomp.
    unsafe { command.pre_exec(move || seccompiler::apply_filter(&filter).or(Ok(()))) };
}

#[test]
fn the_protection_that_is_announced_is_the_one_in_force() {
    if !is_installed("python3") {
        return;
    }
    for old_kernel in [false, true] {
        let (sandbox, listener) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap());
        listener.set_nonblocking(true).unwrap();
        let (port, outside) = (listener.local_addr().unwrap().port(), sandbox.write("outside", "kept"));
        let connects = format!("    import socket; socket.create_connection(('127.0.0.1', {port}))\n{RIGHT}");
        let forks = format!("    import os, time; os.fork() or time.sleep(60)\n{RIGHT}");
        let writes = format!("    open({outside:?}, 'w').write('lost')\n{RIGHT}");
        let mut command = grader(&sandbox, &[&connects, &forks, &writes]);
        if old_kernel {
            on_an_old_kernel(&mut command);
        }
        let outcome = command.arg("--run-code").finish().expect_code(0);
        let [offline, confined] = ["no network", "no writing outside"].map(|claim| outcome.stderr.contains(claim));
        assert_eq!(verdicts(&outcome), json!([!offline, !offline, !confined]));
        assert_eq!([listener.accept().is_err(), fs::read(outside).unwrap() == b"kept"], [offline, confined]);
        wait_until("no process is left", || !has_processes(&sandbox));
        if old_kernel {
            outcome.expect_says(&["network is NOT blocked", "files are NOT protected"]);
        } else if !(offline && confined) {
            skip("this system lacks seccomp or Landlock, so only the notice was checked");
        }
    }
}

#[test]
fn code_reads_only_the_folders_of_python_and_its_own() {
    if !is_installed("python3") {
        return;
    }
    // The home folder is Python's prefix too, holds an editable project, and is on the path of libraries.
    let sandbox = Sandbox::new();
    let (home, notes) = (sandbox.path("home"), sandbox.write("home/notes.txt", "mine"));
    Command::new("python3").args(["-m", "venv", "--without-pip"]).arg(&home).finish().expect_code(0);
    let packages = fs::read_dir(home.join("lib")).unwrap().next().unwrap().unwrap().path().join("site-packages");
    let project = sandbox.write("home/project/plans.py", "");
    fs::write(packages.join("project.pth"), project.parent().unwrap().to_str().unwrap()).unwrap();
    fs::write(packages.join("installed.py"), "").unwrap();
    let cases = [
        (format!("open({notes:?}).read()"), false),
        (format!("import os; os.listdir({home:?})"), false),
        (format!("import os; os.symlink({notes:?}, 'link'); open('link').read()"), false),
        (format!("open({project:?}).read()"), false),
        (format!("open({:?}).read()", sandbox.path("humaneval.jsonl")), false),
        ("open('own', 'w').write('1'); open('own').read()".into(), true),
        (
            "import installed, collections, decimal, fractions, hashlib, heapq, random, re, statistics, zlib".into(),
            true,
        ),
    ];
    let outputs = cases.each_ref().map(|(start, _)| format!("    {start}\n{RIGHT}"));
    let mut command = grader(&sandbox, &outputs.each_ref().map(String::as_str));
    let libraries = format!("{}:{}", home.display(), std::env::var("LD_LIBRARY_PATH").unwrap_or_default());
    command.env("HOME", &home).env("PATH", home.join("bin")).env("LD_LIBRARY_PATH", libraries);
    let outcome = command.arg("--run-code").finish().expect_code(0);
    if outcome.stderr.contains("files are NOT protected") {
        return skip("this system lacks Landlock");
    }
    for (row, (_, is_allowed)) in parse(&outcome.stdout).iter().zip(cases) {
        let reason = if is_allowed { "the tests passed" } else { "PermissionError" };
        assert!(row["correct"] == is_allowed && row["reason"].as_str().unwrap().starts_with(reason), "{row}");
    }
}

#[test]
fn each_verdict_has_a_reason_and_each_missing_package_one_notice() {
    if !is_installed("python3") {
        return;
    }
    let cases = [
        ("    import absent_one\n    return 2 * x", "No module named 'absent_one'"),
        ("from absent_one.part import twice\ndef double(x): return twice(x)", "No module named 'absent_one'"),
        ("import absent_two as a\ndef double(x): return a.twice(x)", "No module named 'absent_two'"),
        ("    print('No module named x')\n    return 3 * x", "AssertionError"),
        ("    return x / 0", "ZeroDivisionError"),
        (RIGHT, "the tests passed"),
    ];
    let sandbox = Sandbox::new();
    let mut command = grader(&sandbox, &[]);
    sandbox.write("a.jsonl", lines(cases.map(|(code, _)| json!({"task_id": "T/0", "completion": code}))));
    let outcome =
        command.arg("--run-code").finish().expect_code(0).expect_says(&["absent_one", "absent_two", "pass@6"]);
    assert_eq!(outcome.stderr.matches("an answer imports").count(), 2, "{}", outcome.stderr);
    for (row, (_, reason)) in parse(&outcome.stdout).iter().zip(cases) {
        assert!(row["reason"].as_str().unwrap().contains(reason), "{row}");
    }
}

#[test]
fn a_python_that_fails_in_the_sandbox_is_not_run_without_it() {
    use std::os::unix::fs::PermissionsExt;
    let sandbox = Sandbox::new();
    // It names itself as the interpreter, and then complains.
    let python = sandbox
        .write("bin/python3", "#!/bin/sh\n[ $1 = -I ] && printf '%s\\0/bin/sh' $0 && exit\necho no libpython >&2\n");
    fs::set_permissions(python, fs::Permissions::from_mode(0o755)).unwrap();
    let outcome = grader(&sandbox, &[RIGHT]).arg("--run-code").env("PATH", sandbox.path("bin")).finish();
    assert!(!outcome.expect_code(1).expect_says(&["no libpython"]).stderr.contains("seccomp"));
}

#[test]
fn a_result_file_can_be_graded_afterwards() {
    if !is_installed("python3") {
        return;
    }
    let sandbox = Sandbox::new();
    let mut command = grader(&sandbox, &[]);
    let ran = bench(&sandbox, "humaneval --data-dir . -d none --run-code").json();
    assert_eq!([&ran["sets"][0]["modes"][0]["graded"], &ran["sets"][0]["modes"][0]["not_run"]], [1, 0]);
    bench(&sandbox, "humaneval quick --limit 1 --data-dir . -d none --out r.jsonl").finish().expect_code(0);
    let mut stored = rows(sandbox.path("r.jsonl"));
    stored[0]["text"] = RIGHT.into();
    sandbox.write("a.jsonl", lines(stored));
    sandbox.write("graded.jsonl", command.arg("--run-code").finish().expect_code(0).stdout);
    let table = draftree(&sandbox, "report graded.jsonl").finish().expect_code(0).stdout;
    assert!(table.contains("100.0% (1/1)") && table.contains("quick"), "{table}");
    sandbox.write("a.jsonl", lines([json!({"task_id": "T/1", "output": ""})]));
    command.finish().expect_refusal(&["line 1", "no task \"T/1\""]);
}
