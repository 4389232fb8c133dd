//! The sequences in which the models keep what they know of the texts, and their copies on the host.

use anyhow::Result;

use super::{Devices, Site};
use crate::backend::{Part, SequenceId};

#[derive(Clone, Copy)]
pub struct Holder {
    pub site: Site,
    pub sequence: SequenceId,
}

/// The holders of a target and its draft. A copy of a page or a slot has each holder's bytes in turn.
pub struct Holders(pub Vec<Holder>);

impl Holders {
    pub fn bytes(&self, devices: &mut Devices, part: Part) -> usize {
        self.0.iter().map(|holder| devices[holder.site].part_bytes(holder.sequence, part)).sum()
    }

    pub fn reset(&self, devices: &mut Devices, slot: usize) -> Result<()> {
        self.0.iter().try_for_each(|holder| devices[holder.site].reset(holder.sequence, slot))
    }

    /// Fills the start of each copy: with a slot's state, or with one page after another.
    pub fn save(&self, devices: &mut Devices, first: Part, mut rests: Vec<&mut [u8]>) -> Result<()> {
        self.0.iter().try_for_each(|&Holder { site, sequence }| {
            let length = devices[site].part_bytes(sequence, first);
            let own = rests.iter_mut().map(|rest| rest.split_off_mut(..length).expect("the sizes add up"));
            devices[site].save(sequence, first, &mut Vec::from_iter(own))
        })
    }

    pub fn restore(&self, devices: &mut Devices, first: Part, mut rests: Vec<&[u8]>) -> Result<()> {
        self.0.iter().try_for_each(|&Holder { site, sequence }| {
            let length = devices[site].part_bytes(sequence, first);
            let own = rests.iter_mut().map(|rest| rest.split_off(..length).expect("the sizes add up"));
            devices[site].restore(sequence, first, &Vec::from_iter(own))
        })
    }
}
