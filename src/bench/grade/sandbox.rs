//! Runs generated Python in a temporary folder, within limits, and leaves no process behind.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use seccompiler::BpfProgram;

use super::confinement::{self, CPU_SECONDS, FILE_BYTES, MEMORY_BYTES};
use crate::support::{Monitor, refuse};

const DRIVER: &str = include_str!("driver.py");
/// Stops a program that sleeps. Work is limited by CPU time, so that a busy machine does not change a score.
const WALL_TIME: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(2);

pub struct Sandbox {
    python: PathBuf,
    filter: Option<BpfProgram>,
    confines_writes: bool,
}

impl Sandbox {
    /// Finds Python and the strongest protection under which it works, and says which that is.
    pub fn open(monitor: &dyn Monitor) -> Result<Self> {
        let python = find_python()?;
        let confines_writes = on_own_thread(|| confinement::confine_writes(&std::env::temp_dir())).is_ok();
        let mut sandbox = Self { python, filter: confinement::system_call_filter(), confines_writes };
        let trial = ["import math, typing".to_owned()];
        if !sandbox.completes(&trial, monitor).unwrap_or(false) {
            sandbox.filter = None;
            if !sandbox.completes(&trial, monitor)? {
                bail!("{} does not work within the sandbox's limits", sandbox.python.display());
            }
        }
        monitor.notice(&sandbox.describe());
        Ok(sandbox)
    }

    fn describe(&self) -> String {
        let calls = match self.filter {
            Some(_) => "no network, new processes or signals (seccomp)",
            None => "the network is NOT blocked: this system has no seccomp",
        };
        let writes = match self.confines_writes {
            true => "no writing outside that folder (Landlock)",
            false => "your files are NOT protected: this system has no Landlock",
        };
        let (wall, memory, output) = (WALL_TIME.as_secs(), MEMORY_BYTES >> 20, FILE_BYTES >> 20);
        format!(
            "generated code runs in a temporary folder, with {CPU_SECONDS} s of CPU time, {wall} s in all, \
             {memory} MiB of memory and {output} MiB of output; {calls}; {writes}"
        )
    }

    /// Whether every piece runs to its end. An exit code cannot tell, since the program may call `exit(0)` early.
    pub(super) fn completes(&self, pieces: &[String], monitor: &dyn Monitor) -> Result<bool> {
        let run = || {
            let folder = tempfile::TempDir::with_prefix("draftree-code-")?;
            let proof = format!("{:x}", rand::random::<u128>());
            let command = self.command(folder.path(), &serde_json::to_vec(&(&proof, pieces))?)?;
            let verdict = File::options().read(true).append(true).create(true).open(folder.path().join("verdict"))?;
            on_own_thread(|| self.supervise(command, folder.path(), monitor))?;
            anyhow::Ok(io::read_to_string(verdict).is_ok_and(|written| written == proof))
        };
        run().context("cannot run generated code")
    }

    fn command(&self, folder: &Path, input: &[u8]) -> Result<Command> {
        let input_path = folder.join("input");
        fs::write(&input_path, input)?;
        let (input, output) = (File::open(&input_path)?, File::create(folder.join("output"))?);
        fs::remove_file(input_path)?;
        let mut command = Command::new(&self.python);
        command.args(["-B", "-s", "-X", "utf8", "-c", DRIVER]).current_dir(folder);
        // The environment may hold secrets. A fixed hash seed gives sets the same order, and so answers the same score.
        command.env_clear().env("HOME", folder).env("TMPDIR", folder).env("PYTHONHASHSEED", "0");
        command.env("OPENBLAS_NUM_THREADS", "1");
        command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
        command.stdin(input).stdout(output.try_clone()?).stderr(output);
        let filter = self.filter.clone();
        // SAFETY: `enter` makes only system calls, and allocates nothing.
        unsafe { command.pre_exec(move || confinement::enter(filter.as_deref())) };
        Ok(command)
    }

    fn supervise(&self, mut command: Command, folder: &Path, monitor: &dyn Monitor) -> Result<()> {
        if self.confines_writes {
            confinement::confine_writes(folder)?;
        }
        let (mut group, began) = (Group(command.spawn()?), Instant::now());
        while group.0.try_wait()?.is_none() && began.elapsed() < WALL_TIME {
            monitor.check()?;
            thread::sleep(POLL);
        }
        Ok(())
    }
}

/// A child that leads its process group. The whole group ends when this is dropped.
struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        // SAFETY: `killpg` touches no memory. The id is not given out again while the group has a member.
        unsafe { libc::killpg(self.0.id() as libc::pid_t, libc::SIGKILL) };
        let _ = self.0.wait();
    }
}

/// Landlock binds a thread and its children for good, so it needs a thread to spare.
fn on_own_thread(work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// The interpreter itself: `python3` may be a script, which could not start it from inside the sandbox.
fn find_python() -> Result<PathBuf> {
    let asked =
        Command::new("python3").args(["-I", "-c", "import sys; print(sys.executable)"]).stdin(Stdio::null()).output();
    match asked {
        Ok(output) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).trim_end().into()),
        Ok(output) => {
            refuse!("--run-code needs python3, which fails: {}", String::from_utf8_lossy(&output.stderr).trim())
        }
        Err(error) => refuse!("--run-code needs python3 on the PATH: {error}"),
    }
}
