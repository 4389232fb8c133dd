//! Opens the devices that the user named, or under `auto` all that there are.

use std::cmp::Reverse;
use std::rc::Rc;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};

use super::Entry;
use crate::backend::Device;
use crate::backend::cpu::CpuDevice;
use crate::backend::cuda::{Card, CudaDevice, cards};
use crate::engine::{DeviceName, Setup};
use crate::support::{Monitor, Refusal, refuse, system};

/// The GPUs, the roomiest first, and then the CPU.
pub fn open(names: &[DeviceName], setup: &Setup, threads: usize, monitor: &Arc<dyn Monitor>) -> Result<Vec<Entry>> {
    let cards = if names.contains(&DeviceName::Auto) {
        cards().inspect_err(|cause| monitor.notice(&format!("using the CPU: {cause:#}"))).unwrap_or_default()
    } else {
        named_cards(names)?
    };
    if setup.card.is_some() && cards.is_empty() {
        refuse!("--card needs a GPU to stand in for that card, and none is in use");
    }
    let open = |card: &Card| {
        let card = card.clone().standing_in_for(setup.card.as_deref())?;
        CudaDevice::open(&card, setup.kernels.as_deref(), setup.checks.clone(), Arc::clone(monitor))
    };
    // Each takes a good part of a second.
    let devices: Vec<Result<CudaDevice>> = thread::scope(|scope| {
        let threads =
            Vec::from_iter(cards.iter().map(|card| thread::Builder::new().spawn_scoped(scope, move || open(card))));
        threads
            .into_iter()
            .map(|thread| thread.context("cannot start a thread")?.join().expect("opening a card does not panic"))
            .collect()
    });

    let mut entries = Vec::new();
    for (card, device) in cards.iter().zip(devices) {
        let name = DeviceName::Cuda(card.ordinal);
        match device.and_then(|device| Ok(Entry::new(name, device.free_bytes()?, device))) {
            Ok(entry) => entries.push(entry),
            Err(cause) if names.contains(&name) || cause.is::<Refusal>() => return Err(cause),
            // As when another program has filled it.
            Err(cause) => monitor.notice(&format!("passing over {name}: {cause:#}")),
        }
    }
    entries.sort_by_key(|entry| Reverse(entry.room));

    let mut cpu = CpuDevice::new(threads, setup.checks.clone(), Arc::clone(monitor));
    // Beside a GPU, forced kernels are the GPU's.
    if let Some(name) = setup.kernels.as_deref().filter(|_| entries.is_empty()) {
        cpu = cpu.with_variant(name)?;
    }
    entries.push(Entry::new(DeviceName::Cpu, setup.host_memory.or_else(system::memory_bytes).unwrap_or(u64::MAX), cpu));
    Ok(entries)
}

impl Entry {
    fn new(name: DeviceName, room: u64, device: impl Device + 'static) -> Self {
        Self { name, description: device.describe(), device: Rc::new(device), room }
    }
}

/// Each once, however often it is named.
pub fn named_cards<'a>(names: impl IntoIterator<Item = &'a DeviceName>) -> Result<Vec<Card>> {
    let mut named: Vec<Card> = Vec::new();
    for &name in names {
        if let DeviceName::Cuda(ordinal) = name
            && named.iter().all(|card| card.ordinal != ordinal)
        {
            named.push(find_card(ordinal)?);
        }
    }
    Ok(named)
}

fn find_card(ordinal: usize) -> Result<Card> {
    let cards = match cards() {
        Ok(cards) => cards,
        Err(cause) => refuse!("cuda:{ordinal} cannot be used: {cause:#}. `draftree doctor` says what may mend that"),
    };
    let Some(card) = cards.iter().find(|card| card.ordinal == ordinal) else {
        let usable: Vec<String> = cards.iter().map(|card| format!("cuda:{} ({})", card.ordinal, card.name)).collect();
        refuse!("there is no usable cuda:{ordinal}; this machine has {}", usable.join(", "))
    };
    Ok(card.clone())
}
