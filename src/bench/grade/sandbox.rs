//! Runs generated Python in a temporary folder, within limits, and leaves no process behind.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use seccompiler::BpfProgram;

use super::confinement::{self, CPU_SECONDS, FILE_BYTES, MEMORY_BYTES};
use super::python::Python;
use super::{Tests, Verdict};
use crate::support::Monitor;

const DRIVER: &str = include_str!("driver.py");
const EXTRACT: &str = include_str!("extract.py");
/// For all files in the folder together.
const FOLDER_BYTES: u64 = 16 << 20;
/// Stops a program that sleeps. Work is limited by CPU time, so that a busy machine does not change a score.
const WALL_TIME: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(2);

pub struct Sandbox {
    python: Python,
    /// Each protection, or why this system lacks it.
    filter: Result<BpfProgram>,
    confines_files: Result<()>,
    /// The packages that answers asked for in vain. Each gets one notice.
    missing: Mutex<HashSet<String>>,
}

impl Sandbox {
    /// Finds Python and the protections that the system has, checks that it works under them, and says which they are.
    pub fn open(monitor: &dyn Monitor) -> Result<Self> {
        let python = Python::find()?;
        let confines_files = on_own_thread(|| confinement::confine_files(&std::env::temp_dir(), &[]));
        let filter = confinement::system_call_filter()
            .and_then(|filter| on_own_thread(|| Ok(seccompiler::apply_filter(&filter)?)).map(|()| filter));
        let sandbox = Self { python, filter, confines_files, missing: Mutex::default() };
        let self_test =
            Tests { stub: "import math, typing".into(), entry_point: "None".into(), test: "check = print".into() };
        if let Some(cause) = sandbox.failure(&self_test, "", monitor)? {
            bail!("{} does not work within the sandbox's limits: {cause}", sandbox.python.executable.display());
        }
        monitor.notice(&sandbox.describe());
        Ok(sandbox)
    }

    fn describe(&self) -> String {
        let calls = match &self.filter {
            Ok(_) => "no network, new processes or signals (seccomp)".to_owned(),
            Err(cause) => format!("the network is NOT blocked, as seccomp cannot be used: {cause}"),
        };
        let access = match &self.confines_files {
            Ok(()) => {
                "no writing outside that folder, and no reading outside it and Python's own (Landlock)".to_owned()
            }
            Err(cause) => format!("your files are NOT protected: {cause}"),
        };
        let (wall, [memory, output, files]) =
            (WALL_TIME.as_secs(), [MEMORY_BYTES, FILE_BYTES, FOLDER_BYTES].map(|bytes| bytes >> 20));
        format!(
            "generated code runs in a temporary folder, with {CPU_SECONDS} s of CPU time, {wall} s in all, \
             {memory} MiB of memory, {output} MiB of output and {files} MiB of files; {calls}; {access}"
        )
    }

    pub(super) fn grade(&self, tests: &Tests, answer: &str, monitor: &dyn Monitor) -> Result<Verdict> {
        let Some(cause) = self.failure(tests, answer, monitor)? else { return Ok(Verdict::right("the tests passed")) };
        let verdict = Verdict::wrong(&cause);
        let package = verdict.reason.strip_prefix("ModuleNotFoundError: No module named '");
        if let Some(package) = package.and_then(|rest| rest.split('\'').next())
            && self.missing.lock().unwrap_or_else(PoisonError::into_inner).insert(package.to_owned())
        {
            monitor.notice(&format!(
                "an answer imports {package:?}, which {} lacks, and so counts as wrong; if that is a real package, \
                 install it and run `draftree grade`",
                self.python.executable.display()
            ));
        }
        Ok(verdict)
    }

    /// Why the tests did not run to their end. An exit code cannot tell, since the program may call `exit(0)` early.
    fn failure(&self, tests: &Tests, answer: &str, monitor: &dyn Monitor) -> Result<Option<String>> {
        let run = || {
            let folder = tempfile::TempDir::with_prefix("draftree-code-")?;
            let (folder, proof) = (folder.path(), format!("{:x}", rand::random::<u128>()));
            let command = self.command(folder, &serde_json::to_vec(&(&proof, tests, answer))?)?;
            let verdict = File::options().read(true).append(true).create(true).open(folder.join("verdict"))?;
            let output = File::open(folder.join("output"))?;
            let ending = on_own_thread(|| self.supervise(command, folder, monitor))?;
            if is_full(folder) {
                return Ok(Some("it wrote too many files".to_owned()));
            }
            let [written, printed] = [verdict, output].map(|file| io::read_to_string(file).unwrap_or_default());
            anyhow::Ok(match printed.lines().last() {
                _ if written == proof => None,
                _ if !written.is_empty() => Some(written),
                Some(last_line) => Some(format!("{ending}, after it printed: {last_line}")),
                None => Some(ending),
            })
        };
        run().context("cannot run generated code")
    }

    fn command(&self, folder: &Path, input: &[u8]) -> Result<Command> {
        let input_path = folder.join("input");
        fs::write(&input_path, input)?;
        fs::write(folder.join("extract.py"), EXTRACT)?;
        let (input, output) = (File::open(&input_path)?, File::create(folder.join("output"))?);
        fs::remove_file(input_path)?;
        let mut command = Command::new(&self.python.executable);
        command.args(["-B", "-s", "-X", "utf8", "-c", DRIVER]).current_dir(folder);
        // The environment may hold secrets. A fixed hash seed gives sets the same order, and so answers the same score.
        command.env_clear().env("HOME", folder).env("TMPDIR", folder).env("PYTHONHASHSEED", "0");
        command.env("OPENBLAS_NUM_THREADS", "1");
        command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
        command.stdin(input).stdout(output.try_clone()?).stderr(output);
        let filter = self.filter.as_ref().ok().cloned();
        // SAFETY: `enter` makes only system calls, and allocates nothing.
        unsafe { command.pre_exec(move || confinement::enter(filter.as_deref())) };
        Ok(command)
    }

    /// Returns how the program ended.
    fn supervise(&self, mut command: Command, folder: &Path, monitor: &dyn Monitor) -> Result<String> {
        if self.confines_files.is_ok() {
            confinement::confine_files(folder, &self.python.readable)?;
        }
        let (mut group, began) = (Group(command.spawn()?), Instant::now());
        while began.elapsed() < WALL_TIME && !is_full(folder) {
            if let Some(status) = group.0.try_wait()? {
                return Ok(match status.signal() {
                    Some(libc::SIGKILL | libc::SIGXCPU) => format!("it was stopped after {CPU_SECONDS} s of CPU time"),
                    _ => format!("it ended before the tests did ({status})"),
                });
            }
            monitor.check()?;
            thread::sleep(POLL);
        }
        Ok(format!("it was stopped after {} s", WALL_TIME.as_secs()))
    }
}

/// No resource limit covers a folder, so its size is watched. A part that cannot be read counts as too large.
fn is_full(folder: &Path) -> bool {
    fn size(path: &Path) -> io::Result<u64> {
        const LEAST: u64 = 4096;
        let facts = path.symlink_metadata()?;
        let own = facts.len().max(512 * facts.blocks()).max(LEAST);
        let mut inside = facts.is_dir().then(|| fs::read_dir(path)).transpose()?.into_iter().flatten();
        inside.try_fold(own, |sum, entry| match size(&entry?.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(sum),
            size => Ok(sum + size?),
        })
    }
    !size(folder).is_ok_and(|bytes| bytes <= FOLDER_BYTES)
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

/// Landlock and seccomp bind a thread and its children for good, so they need a thread to spare.
fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
