//! `draftree serve`. The tests themselves are in `tests/clients`, since the official clients are Python packages.

use std::process::Command;

use crate::harness::{Sandbox, on_gpu, skip, variable};

/// Python in a scratch home, with the binary under test in `DRAFTREE_TEST_BINARY`. `None` if it lacks `packages`.
fn python(sandbox: &Sandbox, packages: &[&str]) -> Option<Command> {
    let program = variable("DRAFTREE_TEST_PYTHON").unwrap_or_else(|| "python3".to_owned());
    let probe = "import sys, importlib.util; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))";
    let is_ready =
        Command::new(&program).args(["-c", probe]).args(packages).status().is_ok_and(|status| status.success());
    if on_gpu() || !is_ready {
        skip(&format!("it runs on the CPU, and needs Python with the packages {packages:?}; set DRAFTREE_TEST_PYTHON"));
        return None;
    }
    let (binary, mut python) = (sandbox.command(), Command::new(program));
    python.envs(binary.get_envs().filter_map(|(name, value)| Some((name, value?))));
    python.env("DRAFTREE_TEST_BINARY", binary.get_program()).env("PYTHONPATH", ".:tests");
    Some(python)
}

#[track_caller]
fn expect_success(command: &mut Command) {
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{stdout}\n{stderr}");
}

#[test]
fn the_official_python_clients_work_on_every_protocol() {
    let sandbox = Sandbox::new();
    let Some(mut python) = python(&sandbox, &["openai", "anthropic", "jsonschema", "jinja2"]) else { return };
    expect_success(python.args(["-m", "unittest", "discover", "-s", "tests/clients", "-t", "tests"]));
}

#[test]
fn many_clients_at_once_get_their_cold_answers() {
    let sandbox = Sandbox::new();
    let Some(mut python) = python(&sandbox, &[]) else { return };
    let binary = sandbox.command().get_program().to_owned();
    expect_success(python.args(["-m", "scripts.check.soak"]).arg(binary).args(["--requests", "64"]));
}
