//! The places where a model keeps what it knows of the text, and their copies on the host.

use anyhow::Result;

use super::{Devices, Site};
use crate::backend::{BufferId, Part, SequenceId};

#[derive(Clone, Copy)]
pub enum Holder {
    Sequence(Site, SequenceId),
    /// The first row of a buffer, of so many values. It belongs to the state.
    Row(Site, BufferId, usize),
}

impl Holder {
    pub fn bytes(self, devices: &mut Devices, part: Part) -> usize {
        match (self, part) {
            (Self::Sequence(site, sequence), _) => devices[site].part_bytes(sequence, part),
            (Self::Row(_, _, width), Part::State) => width * size_of::<f32>(),
            (Self::Row(..), Part::Block(_)) => 0,
        }
    }

    /// Takes the state, or a run of blocks with one copy for each.
    pub fn save(self, devices: &mut Devices, first: Part, copies: &mut [&mut [u8]]) -> Result<()> {
        match (self, first) {
            (Self::Sequence(site, sequence), _) => devices[site].save(sequence, first, copies),
            (Self::Row(..), Part::Block(_)) => Ok(()),
            (Self::Row(site, buffer, _), Part::State) => {
                devices[site].read(buffer, 1).map(|row| copies[0].copy_from_slice(bytemuck::cast_slice(&row)))
            }
        }
    }

    pub fn restore(self, devices: &mut Devices, first: Part, copies: &[&[u8]]) -> Result<()> {
        match (self, first) {
            (Self::Sequence(site, sequence), _) => devices[site].restore(sequence, first, copies),
            (Self::Row(..), Part::Block(_)) => Ok(()),
            (Self::Row(site, buffer, _), Part::State) => devices[site]
                .write(buffer, &Vec::from_iter(copies[0].as_chunks().0.iter().copied().map(f32::from_ne_bytes))),
        }
    }
}
