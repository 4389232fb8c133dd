//! The first run's check of the kernels that a blueprint will use, and the record of its result.
//!
//! A kernel that hangs, or touches an illegal address, ends its process's use of the card for good. So where the program
//! can start itself again, the check has a process of its own.

use std::fmt;
use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::compiler::{Compiler, Key, Rejected};
use super::device::{CudaDevice, ROUNDING};
use super::driver::{cards, driver_path, is_out_of_memory};
use super::kernels::Needs;
use crate::backend::check::{Scope, Suite};
use crate::backend::cpu::CpuDevice;
use crate::backend::{Blueprint, Checks, Defect};
use crate::support::{Interrupted, Monitor};

/// Of a stored [`Record`]. One in another format counts as none.
const FORMAT: u32 = 1;
/// A broken kernel is wrong by far more than this, and a false alarm would cost a card its speed.
const LENIENCY: f64 = 4.0;
/// Room for a driver that has PTX to compile, on a busy machine.
const PATIENCE: Duration = Duration::from_secs(120);
/// For a check that was asked to stall.
const BRIEF_PATIENCE: Duration = Duration::from_millis(300);
const POLL: Duration = Duration::from_millis(5);

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    fault: Option<String>,
}

/// The check did not end in time. A busy machine can cause that, so it says nothing lasting about the kernels.
#[derive(Debug)]
struct Stalled(Duration);

impl fmt::Display for Stalled {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "it had not ended after {:?}, and the next start will try again", self.0)
    }
}

impl std::error::Error for Stalled {}

/// What to check, as it is handed to the other process.
#[derive(Serialize, Deserialize)]
struct Order {
    ordinal: usize,
    /// The card of the table that it stands in for.
    model: Option<String>,
    variant: String,
    defect: Option<Defect>,
    scope: Scope,
}

pub struct SelfTest<'a> {
    device: &'a CudaDevice,
    order: Order,
    compiler: &'a Compiler,
    sources: Vec<(String, String)>,
    key: Key,
}

impl<'a> SelfTest<'a> {
    pub fn new(device: &'a CudaDevice, blueprint: &Blueprint, needs: &Needs) -> Result<Self> {
        let (CudaDevice { card, variant, .. }, defect) = (device, device.defect());
        let (compiler, sources) = (device.find_compiler()?, needs.sources(device));
        let driver = driver_path().ok().map(|path| (path.metadata().map(|file| file.len()).ok(), path));
        let setting = format!(
            "{FORMAT} {} {} {:?} {} {} {driver:?} {} {variant:?} {defect:?}",
            env!("CARGO_PKG_VERSION"),
            card.name,
            card.capability,
            card.multiprocessors,
            card.driver_version,
            compiler.identity(),
        );
        let mut parts: Vec<&str> = sources.iter().map(|(_, text)| &text[..]).chain([&setting[..]]).collect();
        parts.sort_unstable();
        let key = Key::new("check", &parts);
        let (model, scope) = (card.model.map(|model| model.name.into()), Scope::of(blueprint));
        let order = Order { ordinal: card.ordinal, model, variant: variant.name.into(), defect, scope };
        Ok(Self { device, order, compiler, sources, key })
    }

    /// The file that holds the result, if there is one.
    pub fn record(&self) -> Option<PathBuf> {
        self.compiler.store.path(&self.key).filter(|path| path.exists())
    }

    /// What is wrong with the kernels, as recorded or as found now. A check that cannot be made is announced and passed.
    ///
    /// `command` starts a process that calls [`answer`] with one more argument. It may be empty.
    pub fn fault(&self, command: &[String]) -> Result<Option<String>> {
        let (store, monitor) = (&self.compiler.store, &self.device.monitor);
        let record = store.read(&self.key).ok().flatten().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        if let Some(Record { format: FORMAT, fault }) = record {
            return Ok(fault);
        }
        let found = match self.compiler.build_cached(&self.sources, self.device.target()?, &**monitor) {
            Err(error) if error.is::<Rejected>() => Ok(Some(headline(&error))),
            Err(error) => return Err(error),
            Ok(_) => match self.in_own_process(command) {
                Err(error) if error.is::<Stalled>() => return Ok(Some(error.to_string())),
                // A card in exclusive mode, or one that is nearly full, has no room for a second process.
                Err(_) => self.in_this_process(),
                found => found,
            },
        };
        monitor.check()?;
        let Ok(fault) = found.inspect_err(|cause| {
            monitor.notice(&format!("going on without a check of the kernels: {cause:#}"));
        }) else {
            return Ok(None);
        };
        // The portable kernels have no fallback, and their fault may be a passing one of the card, so it is not recorded.
        if fault.is_none() || !self.device.is_portable() {
            let record = serde_json::to_vec(&Record { format: FORMAT, fault: fault.clone() })?;
            if let Err(cause) = store.write(&self.key, &record) {
                monitor.notice(&format!("each start will check the kernels again: {cause:#}"));
            }
        }
        Ok(fault)
    }

    fn in_this_process(&self) -> Result<Option<String>> {
        let Checks { defect, allocation, .. } = self.device.checks.clone();
        let device = self.device.with_checks(Checks { defect, allocation, ..Checks::POISONED });
        carry_out(&self.order.scope, || Ok(device), &self.device.monitor)
    }

    fn in_own_process(&self, command: &[String]) -> Result<Option<String>> {
        ensure!(self.compiler.store.is_all_saved(), "it would have to compile the kernels again");
        let [program, arguments @ ..] = command else { bail!("there is no program to start") };
        let mut command = Command::new(program);
        command.args(arguments).arg(serde_json::to_string(&self.order)?);
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let patience = if self.order.defect == Some(Defect::Stall) { BRIEF_PATIENCE } else { PATIENCE };
        let began = Instant::now();
        // Its answer is one short line, so it never waits for us to read.
        while child.try_wait()?.is_none() {
            if self.device.monitor.interrupted() || began.elapsed() > patience {
                child.kill().and_then(|()| child.wait())?;
                self.device.monitor.check()?;
                bail!(Stalled(patience));
            }
            thread::sleep(POLL);
        }
        if let Some(signal @ (libc::SIGSEGV | libc::SIGBUS | libc::SIGILL | libc::SIGABRT)) = child.wait()?.signal() {
            return Ok(Some(format!("its process died of signal {signal}")));
        }
        let mut answer = String::new();
        child.stdout.take().context("there is no answer")?.read_to_string(&mut answer)?;
        Ok(serde_json::from_str(&answer)?)
    }
}

/// The other process's side: checks what `order` says, and returns the line to print.
pub fn answer(order: &str, monitor: &Arc<dyn Monitor>) -> Result<String> {
    let Order { ordinal, model, variant, defect, scope } = serde_json::from_str(order)?;
    if defect == Some(Defect::Stall) {
        thread::sleep(PATIENCE);
    }
    let open = || {
        let card = cards()?.into_iter().find(|card| card.ordinal == ordinal).context("the card is gone")?;
        let card = card.standing_in_for(model.as_deref())?;
        CudaDevice::open(&card, Some(&variant), Checks { defect, ..Checks::POISONED }, monitor.clone())
    };
    Ok(serde_json::to_string(&carry_out(&scope, open, monitor)?)?)
}

/// An error means that the check could not be made, and says nothing about the kernels.
fn carry_out(
    scope: &Scope,
    open: impl FnOnce() -> Result<CudaDevice> + Send,
    monitor: &Arc<dyn Monitor>,
) -> Result<Option<String>> {
    // The reference's results are worked out while the card is being opened.
    let (suite, device) = thread::scope(|threads| {
        let device = thread::Builder::new()
            .spawn_scoped(threads, open)
            .map_err(|error| anyhow::anyhow!("cannot start a thread: {error}"))?;
        let suite = Suite::quick(scope, &CpuDevice::reference(monitor.clone()));
        anyhow::Ok((suite?, device.join().expect("opening a card does not panic")?))
    })?;
    match suite.run(&device, LENIENCY * ROUNDING) {
        Ok(verdicts) => Ok(verdicts.into_iter().find_map(|it| Some(format!("{}: {}", it.name, it.fault?)))),
        Err(error) if is_out_of_memory(&error) || error.is::<Interrupted>() => Err(error),
        Err(error) => Ok(Some(headline(&error))),
    }
}

/// The start of an error that may hold a compiler's whole log, on one line.
fn headline(error: &anyhow::Error) -> String {
    format!("{error:#}").lines().take(2).collect::<Vec<_>>().join(": ").chars().take(300).collect()
}
