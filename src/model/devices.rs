//! The loaded back ends of one engine, and the links between them.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use anyhow::Result;

use crate::backend::cuda::Link;
use crate::backend::{Backend, BufferId, ExpertTraffic};

/// One entry of the list of devices. A device that is named twice is two sites, with a blueprint each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site(pub usize);

/// Rows will travel from one site to another, up to so many bytes at a time.
#[derive(Clone, Copy)]
pub struct Route {
    pub ends: [Site; 2],
    pub bytes: usize,
}

pub struct Devices {
    links: BTreeMap<[Site; 2], Link>,
    /// One per site.
    backends: Vec<Box<dyn Backend>>,
}

impl Devices {
    pub fn new(backends: Vec<Box<dyn Backend>>, routes: &[Route]) -> Self {
        let mut largest = BTreeMap::new();
        for &Route { ends, bytes } in routes {
            largest.entry(ends).and_modify(|most| *most = bytes.max(*most)).or_insert(bytes);
        }
        let link = |[from, to]: [Site; 2], bytes| Link::open(&*backends[from.0], &*backends[to.0], bytes);
        Self { links: largest.into_iter().map(|(ends, bytes)| (ends, link(ends, bytes))).collect(), backends }
    }

    /// Overwrites the first rows of a buffer with those of one at the other end of a route.
    pub fn carry(&mut self, from: (Site, BufferId), to: (Site, BufferId), rows: usize) -> Result<()> {
        let link = self.links.get_mut(&[from.0, to.0]).expect("every route is declared");
        let [sender, receiver] = self.backends.get_disjoint_mut([from.0.0, to.0.0])?;
        link.carry((&mut **sender, from.1), (&mut **receiver, to.1), rows)
    }

    /// The ends of each route, and the way that its rows take.
    pub fn links(&self) -> impl Iterator<Item = ([Site; 2], &'static str)> {
        self.links.iter().map(|(&ends, link)| (ends, link.describe()))
    }

    pub fn synchronize(&mut self) -> Result<()> {
        self.backends.iter_mut().try_for_each(|backend| backend.synchronize())
    }

    /// The devices' own time for the commits that have ended since the last call. It never waits.
    pub fn commit_time(&mut self) -> Duration {
        self.backends.iter_mut().map(|backend| backend.commit_time()).max().unwrap_or_default()
    }

    /// What the expert caches have done since the last call. `None` if there are none.
    pub fn take_expert_traffic(&mut self) -> Option<ExpertTraffic> {
        self.backends.iter_mut().filter_map(|backend| backend.take_expert_traffic()).reduce(ExpertTraffic::plus)
    }

    /// The most bytes that each site has held.
    pub fn peak_bytes(&self) -> Vec<u64> {
        self.backends.iter().map(|backend| backend.peak_bytes()).collect()
    }
}

impl Index<Site> for Devices {
    type Output = dyn Backend;

    fn index(&self, site: Site) -> &Self::Output {
        &*self.backends[site.0]
    }
}

impl IndexMut<Site> for Devices {
    fn index_mut(&mut self, site: Site) -> &mut Self::Output {
        &mut *self.backends[site.0]
    }
}
