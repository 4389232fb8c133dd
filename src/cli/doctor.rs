//! `draftree doctor`: what this machine offers, and whether every kernel gives the reference's results on it.

use std::io::{self, Write};
use std::num::NonZero;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::Terminal;
use super::terminal::printable;
use crate::backend::check::Suite;
use crate::backend::cpu::CpuDevice;
use crate::backend::cuda::{self, Card, CudaDevice};
use crate::backend::{Checks, Device};
use crate::support::{Interrupted, Monitor, dirs, refuse};

/// Bounds on the relative error of one matmul: about three times what rounding operands to 8 bits, or both operands and
/// weights to f16, gives on average.
const CPU_ROUNDING: f64 = 1.5e-2;
const GPU_ROUNDING: f64 = 1.5e-3;

#[derive(clap::Args)]
pub struct Arguments {
    /// List every check with its error
    #[arg(short, long)]
    verbose: bool,
    /// Check only the set of kernels with this name
    #[arg(long, hide = true)]
    kernels: Option<String>,
    /// Compile every CUDA kernel for every architecture, which needs no GPU
    #[arg(long, hide = true, conflicts_with = "kernels")]
    compile_only: bool,
}

pub fn run(arguments: &Arguments, terminal: &Arc<Terminal>) -> Result<()> {
    if arguments.compile_only {
        return compile_only(terminal);
    }
    let monitor: Arc<dyn Monitor> = terminal.clone();
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
    line("draftree", &format!("{} on {}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH))?;
    line("cache", &dirs::cache().map_or_else(|error| error.to_string(), |path| path.display().to_string()))?;
    let suite = Suite::new(&CpuDevice::reference(monitor.clone()))?;
    let mut doctor = Doctor { arguments, suite, monitor, checked: 0, faults: 0 };

    line("cpu", &format!("{threads} threads"))?;
    for variant in CpuDevice::variants().into_iter().filter(|variant| arguments.wants(variant)) {
        let device = CpuDevice::new(threads, Checks::POISONED, doctor.monitor.clone()).with_variant(variant)?;
        doctor.check(variant, &device, CPU_ROUNDING)?;
    }
    match cuda::cards() {
        Ok(cards) => cards.iter().try_for_each(|card| doctor.examine(card))?,
        Err(reason) => line("gpu", &format!("none, so models run on the CPU: {reason:#}"))?,
    }
    match (doctor.faults, &arguments.kernels) {
        (0, Some(name)) if doctor.checked == 0 => refuse!("no device here can run the kernels {name:?}"),
        (0, _) => Ok(()),
        (faults, _) => bail!("{faults} of the checks above failed"),
    }
}

impl Arguments {
    fn wants(&self, variant: &str) -> bool {
        self.kernels.as_deref().is_none_or(|wanted| wanted == variant)
    }
}

struct Doctor<'a> {
    arguments: &'a Arguments,
    suite: Suite,
    monitor: Arc<dyn Monitor>,
    checked: usize,
    faults: usize,
}

impl Doctor<'_> {
    fn examine(&mut self, card: &Card) -> Result<()> {
        let ((major, minor), driver) = (card.capability, card.driver_version);
        let memory = card.memory_bytes as f64 / f64::from(1 << 30);
        line(
            &format!("cuda:{}", card.ordinal),
            &format!("{}, compute capability {major}.{minor}, {memory:.1} GiB", card.name),
        )?;
        line("  driver", &format!("supports CUDA {}.{}", driver / 1000, driver % 1000 / 10))?;
        let monitor = self.monitor.clone();
        let open = |variant| CudaDevice::open(card, variant, Checks::POISONED, monitor.clone());
        match open(None).and_then(|device| device.compiler()) {
            Ok(((major, minor), path)) => line("  compiler", &format!("NVRTC {major}.{minor}, {}", path.display()))?,
            Err(error) => return self.fault("compiler", error),
        }
        for variant in card.variants().into_iter().filter(|variant| self.arguments.wants(variant)) {
            self.check(variant, &open(Some(variant))?, GPU_ROUNDING)?;
        }
        Ok(())
    }

    fn check(&mut self, variant: &str, device: &dyn Device, rounding: f64) -> Result<()> {
        self.checked += 1;
        let verdicts = match self.suite.run(device, rounding) {
            Ok(verdicts) => verdicts,
            Err(error) => return self.fault(variant, error),
        };
        let failed = verdicts.iter().filter(|verdict| verdict.fault.is_some()).count();
        self.faults += failed;
        line(
            &format!("  {variant}"),
            &format!("{} of {} kernel checks pass", verdicts.len() - failed, verdicts.len()),
        )?;
        for verdict in verdicts {
            match verdict.fault {
                Some(fault) => line("    FAILED", &format!("{}: {fault}", verdict.name))?,
                None if self.arguments.verbose => {
                    line("    ok", &format!("{}: error {:.1e}", verdict.name, verdict.error))?
                }
                None => {}
            }
        }
        Ok(())
    }

    fn fault(&mut self, subject: &str, error: anyhow::Error) -> Result<()> {
        if error.is::<Interrupted>() {
            return Err(error);
        }
        self.faults += 1;
        line(&format!("  {subject}"), &format!("FAILED: {error:#}"))
    }
}

fn compile_only(terminal: &Terminal) -> Result<()> {
    for compilation in cuda::compile_everything(terminal) {
        let done = compilation?;
        line(
            &format!("sm_{}", done.architecture),
            &format!("{} modules of the {} kernels", done.modules, done.variant),
        )?;
        for (module, bytes) in done.spills {
            line("  spills", &format!("{bytes} bytes in {module}"))?;
        }
    }
    Ok(())
}

fn line(subject: &str, text: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{subject:<13} {}", printable(text))?)
}
