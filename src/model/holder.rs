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

    pub fn save(self, devices: &mut Devices, part: Part, bytes: &mut [u8]) -> Result<()> {
        match self {
            Self::Sequence(site, sequence) => devices[site].save(sequence, part, bytes),
            Self::Row(..) if bytes.is_empty() => Ok(()),
            Self::Row(site, buffer, _) => {
                devices[site].read(buffer, 1).map(|row| bytes.copy_from_slice(bytemuck::cast_slice(&row)))
            }
        }
    }

    pub fn restore(self, devices: &mut Devices, part: Part, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Sequence(site, sequence) => devices[site].restore(sequence, part, bytes),
            Self::Row(..) if bytes.is_empty() => Ok(()),
            Self::Row(site, buffer, _) => devices[site]
                .write(buffer, &Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes))),
        }
    }
}
