//! Which device holds what.

mod opening;

use std::num::NonZero;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;

use super::{DeviceName, Setup};
use crate::backend::{Device, Footprint};
use crate::model::Site;
use crate::support::setting::MAX_MEMORY;
use crate::support::{Monitor, system};

/// One entry of `--device`, or the draft's own device.
#[derive(Clone)]
pub struct Entry {
    pub name: DeviceName,
    pub description: String,
    pub device: Rc<dyn Device>,
    /// The bytes that all entries of this name may take together.
    room: u64,
}

pub struct Placement {
    /// One per [`Site`]. The target's come first. Under `--device auto` they are final only once there is a plan.
    pub entries: Vec<Entry>,
    pub target_sites: usize,
    pub draft_site: Site,
    pub threads: usize,
    /// The most nodes that `auto` takes, where streaming makes them more than is usual.
    pub wide_budget: Option<usize>,
    /// Each device that may be used, once. GPUs come first, the roomiest at the front.
    opened: Vec<Entry>,
    /// The device that the user named for a draft that needs one.
    draft_device: Option<DeviceName>,
    cap: u64,
}

/// What is wrong with a placement that does not fit.
pub struct Shortage {
    /// One site if it is over `--max-memory`, and otherwise all that share the device.
    pub sites: Vec<Site>,
    pub needed: Footprint,
    pub limit: u64,
    pub capped: bool,
}

impl Shortage {
    pub fn bytes(&self) -> u64 {
        self.needed.total() - self.limit
    }
}

impl Placement {
    /// Refuses a card that is not there, before anything is downloaded.
    pub fn check(setup: &Setup) -> Result<()> {
        opening::named_cards(setup.devices.iter().chain([&setup.draft_device])).map(drop)
    }

    pub fn open(setup: &Setup, with_draft: bool, monitor: &Arc<dyn Monitor>) -> Result<Self> {
        let threads = setup.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get));
        let draft_device = Some(setup.draft_device).filter(|&name| with_draft && name != DeviceName::Auto);
        let names: Vec<DeviceName> = setup.devices.iter().copied().chain(draft_device).collect();
        let (opened, cap) = (opening::open(&names, setup, threads, monitor)?, setup.max_memory.unwrap_or(u64::MAX));
        let mut placement = Self {
            entries: Vec::new(),
            target_sites: 0,
            draft_site: Site(0),
            threads,
            wide_budget: None,
            opened,
            draft_device,
            cap,
        };
        placement.arrange(&placement.choices(setup)[0]);
        Ok(placement)
    }

    pub fn target_entries(&self) -> &[Entry] {
        &self.entries[..self.target_sites]
    }

    /// Whether every layer of the target is on a GPU.
    pub fn is_on_gpu(&self) -> bool {
        self.target_entries().iter().all(|entry| entry.name.is_gpu())
    }

    /// What each site runs on.
    pub fn hardware(&self) -> Vec<String> {
        let described = self.entries.iter().map(|entry| match entry.name {
            DeviceName::Cpu => format!("{}, {}", system::processor(), entry.description),
            _ => entry.description.clone(),
        });
        described.collect()
    }

    /// The lists of devices that the target may have, fastest first.
    pub fn choices(&self, setup: &Setup) -> Vec<Vec<DeviceName>> {
        if setup.devices != [DeviceName::Auto] {
            return vec![setup.devices.clone()];
        }
        let cards: Vec<&Entry> = self.opened.iter().filter(|entry| entry.name.is_gpu()).collect();
        // The last card also holds the output matrix and the draft. Cards of about one size keep their own order.
        let best = |count: usize| {
            let mut best = cards[..count].to_vec();
            best.sort_by_key(|card| (card.room >> 30, card.name));
            Vec::from_iter(best.iter().map(|card| card.name))
        };
        let cpu = || vec![DeviceName::Cpu];
        let mut choices: Vec<_> = cards.iter().map(|card| vec![card.name]).collect();
        // A --split beside `auto` has one number, and so asks for one device.
        if setup.split.is_empty() {
            choices.extend((2..=cards.len()).map(best));
            // The output matrix is read by the draft too, so a GPU saves more time by holding those than layers.
            choices.extend((1..=cards.len()).rev().map(|count| [cpu(), best(count)].concat()));
            choices.extend((1..=cards.len()).rev().map(|count| [best(count), cpu()].concat()));
        }
        choices.push(cpu());
        choices
    }

    /// Gives the target one of the [`choices`](Self::choices).
    pub fn arrange(&mut self, names: &[DeviceName]) {
        let shared = names.iter().rposition(|&name| self.draft_device.is_none_or(|wanted| wanted == name));
        let all = names.iter().copied().chain(self.draft_device.filter(|_| shared.is_none()));
        let entry = |name| self.opened.iter().find(|entry| entry.name == name).expect("it was opened").clone();
        (self.entries, self.wide_budget) = (all.map(entry).collect(), None);
        (self.target_sites, self.draft_site) = (names.len(), Site(shared.unwrap_or(names.len())));
    }

    /// Has every later arrangement use `device` under that name.
    pub fn replace(&mut self, name: DeviceName, device: &Rc<dyn Device>) {
        for entry in self.opened.iter_mut().filter(|entry| entry.name == name) {
            (entry.description, entry.device) = (device.describe(), Rc::clone(device));
        }
    }

    /// Lets go of the cards that were not chosen, and says which settings are left without effect.
    pub fn settle(&mut self, setup: &Setup, monitor: &dyn Monitor) {
        let names: Vec<DeviceName> = self.entries.iter().map(|entry| entry.name).collect();
        if setup.max_memory.is_some() && self.card_count() == 0 {
            monitor.notice(&format!("{MAX_MEMORY} has no effect: it limits GPUs, and none is in use"));
        }
        self.opened.retain(|entry| names.contains(&entry.name) || !entry.name.is_gpu());
    }

    /// The cards that could be opened.
    pub fn card_count(&self) -> usize {
        self.opened.iter().filter(|entry| entry.name.is_gpu()).count()
    }

    fn sharers(&self, name: DeviceName) -> Vec<Site> {
        (0..self.entries.len()).filter(|&site| self.entries[site].name == name).map(Site).collect()
    }

    fn cap(&self, name: DeviceName) -> u64 {
        if name.is_gpu() { self.cap } else { u64::MAX }
    }

    /// What a site may take if those that share its device take as much.
    pub fn fair_share(&self, site: Site) -> u64 {
        let Entry { name, room, .. } = self.entries[site.0];
        (room / self.sharers(name).len() as u64).min(self.cap(name))
    }

    /// What a site could take beyond its footprint, if those that share its device took as much.
    pub fn spare(&self, site: Site, footprints: &[Footprint]) -> u64 {
        let Entry { name, room, .. } = self.entries[site.0];
        let sharers = self.sharers(name);
        let left = room.saturating_sub(sharers.iter().map(|site| footprints[site.0].total()).sum());
        (left / sharers.len() as u64).min(self.cap(name).saturating_sub(footprints[site.0].total()))
    }

    /// The limits that these footprints, one per site, are over.
    pub fn shortages(&self, footprints: &[Footprint]) -> Vec<Shortage> {
        let shortage = |sites: Vec<Site>, limit, capped| {
            let needed: Footprint = sites.iter().map(|site| footprints[site.0]).sum();
            (needed.total() > limit).then_some(Shortage { sites, needed, limit, capped })
        };
        let sites = self.entries.iter().enumerate();
        let over_cap = sites.filter_map(|(site, entry)| shortage(vec![Site(site)], self.cap(entry.name), true));
        over_cap
            .chain(self.opened.iter().filter_map(|entry| shortage(self.sharers(entry.name), entry.room, false)))
            .collect()
    }
}
