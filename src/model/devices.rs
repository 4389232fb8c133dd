//! The loaded back ends of one engine.

use std::ops::{Index, IndexMut};

use anyhow::Result;

use crate::backend::Backend;

/// One entry of the list of devices. A device that is named twice is two sites, with a blueprint each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site(pub usize);

/// One back end per site.
pub struct Devices(pub Vec<Box<dyn Backend>>);

impl Devices {
    pub fn synchronize(&mut self) -> Result<()> {
        self.0.iter_mut().try_for_each(|backend| backend.synchronize())
    }
}

impl Index<Site> for Devices {
    type Output = dyn Backend;

    fn index(&self, site: Site) -> &Self::Output {
        &*self.0[site.0]
    }
}

impl IndexMut<Site> for Devices {
    fn index_mut(&mut self, site: Site) -> &mut Self::Output {
        &mut *self.0[site.0]
    }
}
