//! `draftree doctor`: what this machine offers, and whether every kernel gives the reference's results on it.

mod model;

use std::io::{self, Write};
use std::num::NonZero;
use std::sync::Arc;

use anyhow::{Result, bail};
use indicatif::HumanBytes;

use super::Terminal;
use super::flags::ModelFlags;
use super::terminal::printable;
use crate::backend::check::{Suite, check_memory};
use crate::backend::cpu::{self, CpuDevice};
use crate::backend::cuda::{self, Card, CudaDevice};
use crate::backend::{Checks, Device};
use crate::decode::Budget;
use crate::engine::Setup;
use crate::support::{Interrupted, Monitor, dirs, disk, refuse, system};

/// Those that change what is found. None holds a secret.
const VARIABLES: [&str; 5] =
    ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_HOME", "DRAFTREE_NVRTC", "LD_LIBRARY_PATH"];

#[derive(clap::Args)]
#[command(args_override_self = true, mut_args(beside_model))]
pub struct Arguments {
    /// List every check with its error
    #[arg(short, long, conflicts_with = "model")]
    verbose: bool,
    #[command(flatten)]
    models: Box<ModelFlags>,
    /// Draft nodes per step in the timing: auto, or 0 (plain decoding) to 255
    #[arg(long, value_name = "N", default_value = "auto", help_heading = "Models")]
    budget: Budget,
    #[command(flatten)]
    form: model::Form,
    /// Compile every CUDA kernel for every architecture, which needs no GPU
    #[arg(long, hide = true, conflicts_with_all = ["kernels", "model"])]
    compile_only: bool,
    /// Carry out a first run's check of its kernels
    #[arg(long, value_name = "ORDER", hide = true, exclusive = true)]
    trial: Option<String>,
}

/// Without `--model` it is the machine that is checked, and then no other flag of a model has a meaning.
fn beside_model(flag: clap::Arg) -> clap::Arg {
    match flag.get_id().as_str() {
        "model" => flag.default_value("").hide_default_value(true).help("Check and time this model and its draft"),
        "verbose" | "kernels" | "card" | "compile_only" | "trial" => flag,
        _ => flag.requires("model"),
    }
}

pub fn run(arguments: &Arguments, terminal: &Arc<Terminal>) -> Result<()> {
    if arguments.compile_only {
        return compile_only(terminal);
    }
    let monitor: Arc<dyn Monitor> = terminal.clone();
    if let Some(order) = &arguments.trial {
        return Ok(writeln!(io::stdout(), "{}", cuda::answer_self_test(order, &monitor)?)?);
    }
    let setup = arguments.models.setup(arguments.budget, false);
    if !setup.model.is_empty() {
        return model::run(&setup, arguments.models.ctx, &arguments.form, terminal);
    }
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
    describe_system()?;
    let mut doctor = Doctor { arguments, setup, suite: None, monitor, checked: 0, faults: 0 };

    let memory = system::memory_bytes().map_or("unknown".to_owned(), |bytes| HumanBytes(bytes).to_string());
    line("cpu", &format!("{threads} threads, {}, {memory} of memory and swap", system::processor()))?;
    for variant in doctor.wanted(CpuDevice::variants()) {
        let device = CpuDevice::new(threads, Checks::POISONED, doctor.monitor.clone()).with_variant(variant)?;
        doctor.check(variant, &device, cpu::ROUNDING)?;
    }
    if let Ok(path) = cuda::driver_path() {
        line("libcuda", &path.display().to_string())?;
    }
    match cuda::cards() {
        Ok(cards) => cards.iter().try_for_each(|card| doctor.examine(card, &cards))?,
        Err(reason) => {
            line("gpu", &format!("none, so models run on the CPU: {reason:#}"))?;
            cuda::remedy(&reason).map_or(Ok(()), |remedy| line("  to mend", &remedy))?;
        }
    }
    match (doctor.faults, &doctor.setup.kernels) {
        (0, Some(name)) if doctor.checked == 0 => refuse!("no device here can run the kernels {name:?}"),
        (0, _) => Ok(()),
        (faults, _) => bail!("{faults} of the checks above failed"),
    }
}

fn describe_system() -> Result<()> {
    line("draftree", &format!("{} on {}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH))?;
    let traits = [
        system::release("PRETTY_NAME"),
        system::kernel().map(|release| format!("Linux {release}")),
        system::is_wsl().then(|| "under WSL2".to_owned()),
        system::is_container().then(|| "in a container".to_owned()),
    ];
    line("system", &traits.into_iter().flatten().collect::<Vec<_>>().join(", "))?;
    for (name, value) in VARIABLES.iter().filter_map(|name| Some((name, std::env::var_os(name)?))) {
        line("environment", &format!("{name}={}", value.display()))?;
    }
    let writable = dirs::cache().and_then(|cache| {
        line("cache", &cache.display().to_string())?;
        Ok(disk::create_parent(&cache.join("file")).and_then(tempfile::tempfile_in)?)
    });
    writable.map(drop).or_else(|cause| {
        line("  to mend", &format!("nothing can be cached ({cause}): `export DRAFTREE_CACHE=FOLDER`, one that you own"))
    })
}

struct Doctor<'a> {
    arguments: &'a Arguments,
    /// The hidden flags in it name the only set of kernels to check, and a card to stand in for.
    setup: Setup,
    /// The reference takes seconds, so it waits until there is something to compare.
    suite: Option<Suite>,
    monitor: Arc<dyn Monitor>,
    checked: usize,
    faults: usize,
}

impl Doctor<'_> {
    fn wanted(&self, mut variants: Vec<&'static str>) -> Vec<&'static str> {
        variants.retain(|&variant| self.setup.kernels.as_deref().is_none_or(|wanted| wanted == variant));
        variants
    }

    fn examine(&mut self, card: &Card, cards: &[Card]) -> Result<()> {
        let card = &card.clone().standing_in_for(self.setup.card.as_deref())?;
        let ((major, minor), driver) = (card.capability, card.driver_version);
        let memory = card.memory_bytes as f64 / f64::from(1 << 30);
        line(
            &format!("cuda:{}", card.ordinal),
            &format!("{}, compute capability {major}.{minor}, {memory:.1} GiB", card.name),
        )?;
        line("  driver", &format!("supports CUDA {}.{}", driver / 1000, driver % 1000 / 10))?;
        for peer in cards.iter().filter(|peer| peer.ordinal != card.ordinal) {
            let offer = if card.can_reach(peer).unwrap_or(false) { "peer copies" } else { "no peer copies" };
            line(&format!("  to cuda:{}", peer.ordinal), &format!("the driver offers {offer}"))?;
        }
        let monitor = self.monitor.clone();
        let open = |variant| CudaDevice::open(card, variant, Checks::POISONED, monitor.clone());
        let (room, device) = match open(None).and_then(|device| Ok((device.free_bytes()?, device))) {
            Ok(opened) => opened,
            Err(error) => {
                self.fault("memory", error)?;
                return line("  to mend", "`nvidia-smi` lists the programs that hold the card; end one of them");
            }
        };
        line("  memory", &format!("room for {} of models", HumanBytes(room)))?;
        match device.compiler() {
            Ok(((major, minor), path)) => line("  compiler", &format!("NVRTC {major}.{minor}, {}", path.display()))?,
            Err(error) => return self.fault("compiler", error),
        }
        for variant in self.wanted(card.variants()) {
            match open(Some(variant)) {
                Ok(device) => self.check(variant, &device, cuda::ROUNDING)?,
                Err(error) => self.fault(variant, error)?,
            }
        }
        Ok(())
    }

    fn check(&mut self, variant: &str, device: &dyn Device, rounding: f64) -> Result<()> {
        self.checked += 1;
        let suite = match &mut self.suite {
            Some(suite) => suite,
            none => none.insert(Suite::new(&CpuDevice::reference(self.monitor.clone()))?),
        };
        let kernels = suite.run(device, rounding);
        let verdicts: Vec<_> =
            match kernels.and_then(|kernels| Ok(kernels.into_iter().chain([check_memory(device)?]).collect())) {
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
    let compilations = cuda::compile_everything(terminal)?;
    for done in &compilations {
        line(
            &format!("sm_{}", done.architecture),
            &format!("{} modules of the {} kernels", done.modules, done.variant),
        )?;
        done.faults.iter().try_for_each(|fault| line("  FAILED", fault))?;
    }
    match compilations.iter().map(|done| done.faults.len()).sum() {
        0_usize => Ok(()),
        faults => bail!("{faults} of the modules above failed"),
    }
}

fn line(subject: &str, text: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{subject:<13} {}", printable(text))?)
}
