//! Runs the real binary in a scratch home.
//!
//! The test executable needs no cargo: copy it to any machine and run it in the repository's root.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `DRAFTREE_TEST_BINARY` | the binary to test, in place of the one that cargo built |
//! | `DRAFTREE_TEST_DEVICE` | passed as `--device`; `cpu` by default |
//! | `DRAFTREE_TEST_KERNELS` | passed as `--kernels`, to force a variant |
//! | `DRAFTREE_TEST_CARD` | passed as `--card`, to make the GPU stand in for a card of the table |
//! | `DRAFTREE_TEST_RUNS` | the requests that each random or repeated test of `parallel` makes |
//! | `DRAFTREE_TEST_TINY` | a folder with the tiny drafts that are too large to be fixtures |
//! | `DRAFTREE_TEST_REQUANTISED` | the tiny target in each type, as `scripts/fixtures/requantised.py` writes it |
//! | `DRAFTREE_TEST_DERIVED` | a folder to write the derived models to, for `scripts/fixtures/derived.py` |
//! | `DRAFTREE_TEST_TEMPLATES` | a folder with Qwen's chat templates |
//! | `DRAFTREE_TEST_PYTHON` | a Python with the packages of `.ci/requirements.txt`, for the server's clients |
//! | `DRAFTREE_TEST_DATA` | the folder of the public sets (see `docs/bench.md`); without it their tests skip |

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::{env, fs, thread};

use serde_json::Value;
use tempfile::TempDir;

/// The tiny `qwen35` target, and its DFlash draft.
pub const TARGET: &str = "tests/fixtures/target-q4_k_m.gguf";
pub const DFLASH: &str = "tests/fixtures/dflash-q8_0.gguf";

/// A run that hangs is ended by SIGALRM, so that it fails its test and does not stall the suite.
const DEADLINE_SECONDS: u32 = 600;

pub fn device() -> String {
    variable("DRAFTREE_TEST_DEVICE").unwrap_or_else(|| "cpu".to_owned())
}

pub fn on_gpu() -> bool {
    device() != "cpu"
}

pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Says so past the test runner, which hides what a passing test prints.
pub fn skip(reason: &str) {
    let line = format!("SKIPPED {}: {reason}\n", thread::current().name().unwrap_or("a test"));
    io::stderr().write_all(line.as_bytes()).unwrap();
}

pub fn read_json(path: &str) -> Value {
    let text = fs::read_to_string(path).unwrap_or_else(|error| panic!("{path}: {error}; run in the repository's root"));
    serde_json::from_str(&text).unwrap()
}

/// A test's own folder, with empty caches and no configuration.
pub struct Sandbox {
    root: TempDir,
}

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self { root: TempDir::with_prefix("draftree-test-").unwrap() };
        if on_gpu() {
            sandbox.share_kernels();
        }
        sandbox
    }

    /// Compiling for each test would take far longer than the tests, so all use the user's kernels and compiler.
    fn share_kernels(&self) {
        let caches = variable("XDG_CACHE_HOME").map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from);
        let shared = variable("DRAFTREE_CACHE").map_or_else(|| caches.join("draftree"), PathBuf::from);
        fs::create_dir_all(shared.join("kernels")).unwrap();
        fs::create_dir(self.path("cache")).unwrap();
        for entry in fs::read_dir(absolute(shared)).unwrap().flatten() {
            let name = entry.file_name();
            if name == "kernels" || name.to_string_lossy().starts_with("nvrtc") {
                std::os::unix::fs::symlink(entry.path(), self.path("cache").join(name)).unwrap();
            }
        }
    }

    /// `cache` is `DRAFTREE_CACHE`, `hf` is `HF_HOME`, and `config` is `XDG_CONFIG_HOME`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// Writes a file, and the folders above it.
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    /// The binary with no arguments and no input. It is offline until a test removes `HF_HUB_OFFLINE`.
    pub fn command(&self) -> Command {
        let binary = variable("DRAFTREE_TEST_BINARY").unwrap_or_else(|| env!("CARGO_BIN_EXE_draftree").to_owned());
        let mut command = Command::new(if binary.contains('/') { absolute(&binary) } else { binary.into() });
        for (name, _) in env::vars_os() {
            if ["HF_", "HUGGINGFACE_", "HUGGING_FACE_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
                command.env_remove(name);
            }
        }
        command.env("DRAFTREE_CACHE", self.path("cache")).env("XDG_CACHE_HOME", self.path("xdg-cache"));
        command.env("XDG_CONFIG_HOME", self.path("config")).env("HF_HOME", self.path("hf")).env("HF_HUB_OFFLINE", "1");
        command.env("OLLAMA_MODELS", self.path("ollama")).env_remove("COLUMNS");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let set_deadline = || {
            // SAFETY: `alarm` has no preconditions.
            unsafe { libc::alarm(DEADLINE_SECONDS) };
            Ok(())
        };
        // SAFETY: `alarm` is one of the calls allowed between fork and exec.
        unsafe { command.pre_exec(set_deadline) };
        command
    }

    /// `draftree run` on the device under test.
    pub fn run(&self, model: impl AsRef<OsStr>, draft: impl AsRef<OsStr>) -> Command {
        let mut command = self.command();
        command.args(["run", "--device", &device(), "-m"]).arg(model).arg("-d").arg(draft);
        if let Some(kernels) = variable("DRAFTREE_TEST_KERNELS") {
            command.args(["--kernels", &kernels]);
        }
        if let Some(card) = variable("DRAFTREE_TEST_CARD") {
            command.args(["--card", &card]);
        }
        command
    }
}

fn absolute(path: impl AsRef<Path>) -> PathBuf {
    std::path::absolute(path).unwrap()
}

/// Ways to run a command to its end.
pub trait Finish {
    fn finish(&mut self) -> Outcome;

    fn finish_with_input(&mut self, input: &[u8]) -> Outcome;

    /// Adds `--json`, and expects success.
    fn json(&mut self) -> Value;
}

impl Finish for Command {
    #[track_caller]
    fn finish(&mut self) -> Outcome {
        Outcome::new(self.output().expect("cannot start the binary"), &describe(self))
    }

    #[track_caller]
    fn finish_with_input(&mut self, input: &[u8]) -> Outcome {
        let mut child = self.stdin(Stdio::piped()).spawn().expect("cannot start the binary");
        let mut stdin = child.stdin.take().unwrap();
        let output = thread::scope(|scope| {
            // The binary may rightly stop reading.
            scope.spawn(move || stdin.write_all(input).ok());
            child.wait_with_output().unwrap()
        });
        Outcome::new(output, &describe(self))
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        self.arg("--json").finish().expect_code(0).document()
    }
}

fn describe(command: &Command) -> String {
    command.get_args().map(|argument| format!(" {:.200}", format!("{argument:?}"))).collect()
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    arguments: String,
}

impl Outcome {
    /// Whatever a test is about, the binary must not panic, die of a signal, or print broken UTF-8.
    #[track_caller]
    pub fn new(output: Output, arguments: &str) -> Self {
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(!stderr.contains("panicked at"), "draftree{arguments} panicked:\n{stderr}");
        let Some(code) = output.status.code() else {
            panic!("draftree{arguments} died of signal {:?}:\n{stderr}", output.status.signal())
        };
        let stdout = String::from_utf8(output.stdout).expect("standard output is not UTF-8");
        Self { code, stdout, stderr, arguments: arguments.to_owned() }
    }

    #[track_caller]
    pub fn expect_code(self, code: i32) -> Self {
        assert_eq!(self.code, code, "the exit code of draftree{}:\n{}", self.arguments, self.stderr);
        self
    }

    /// Standard error must hold each of `phrases`.
    #[track_caller]
    pub fn expect_says(self, phrases: &[&str]) -> Self {
        for phrase in phrases {
            assert!(
                self.stderr.contains(phrase),
                "draftree{} does not say {phrase:?}:\n{}",
                self.arguments,
                self.stderr
            );
        }
        self
    }

    #[track_caller]
    pub fn expect_refusal(self, phrases: &[&str]) -> Self {
        self.expect_code(2).expect_says(phrases)
    }

    /// Standard output, which must be one JSON document.
    #[track_caller]
    pub fn document(&self) -> Value {
        match serde_json::from_str(&self.stdout) {
            Ok(document) => document,
            Err(error) => panic!("draftree{} printed no JSON ({error}):\n{}", self.arguments, self.stdout),
        }
    }
}

/// An array of token ids or counts.
#[track_caller]
pub fn integers(array: &Value) -> Vec<u64> {
    array.as_array().expect("not an array").iter().map(|item| item.as_u64().expect("not a whole number")).collect()
}

/// For each token, the best `(id, logprob)`.
#[track_caller]
pub fn logprobs(array: &Value) -> Vec<Vec<(u64, f64)>> {
    serde_json::from_str(&array.to_string()).expect("not rows of [id, logprob]")
}
