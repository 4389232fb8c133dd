//! Brings the target's hidden states to the draft's device.

use anyhow::Result;

use crate::backend::{Blueprint, Buffer, BufferId, MAX_ROWS, Op, Pass, Program, ProgramId, ProgramKind, Rows};
use crate::model::{Devices, Site, Taps};

/// One stage's taps, and the program that picks the accepted rows of them, so that only those travel.
struct Export {
    taps: Taps,
    picked: BufferId,
    pick: ProgramId,
}

pub struct TapFeed {
    site: Site,
    /// All taps side by side, on the draft's site. It is the target's own buffer if that is there and whole.
    pub buffer: BufferId,
    exports: Vec<Export>,
    tap_width: usize,
    joined: Vec<f32>,
}

impl TapFeed {
    /// `rows` is the most rows that [`fetch_nodes`](Self::fetch_nodes) is asked for.
    pub fn install(taps: &[Taps], tap_width: usize, rows: usize, site: Site, blueprints: &mut [Blueprint]) -> Self {
        let mut exports = Vec::new();
        let buffer = match taps {
            [whole] if whole.site == site => whole.buffer,
            _ => {
                exports.extend(taps.iter().map(|taps| Export::install(taps, rows, &mut blueprints[taps.site.0])));
                let count: usize = taps.iter().map(|taps| taps.places.len()).sum();
                blueprints[site.0].add_buffer(Buffer { rows: MAX_ROWS, width: count * tap_width })
            }
        };
        Self { site, buffer, exports, tap_width, joined: Vec::new() }
    }

    /// Makes the first rows of the buffer those of the target's latest prompt chunk.
    pub fn fetch_chunk(&mut self, devices: &mut Devices, rows: usize) -> Result<()> {
        self.join(devices, rows, |export| export.taps.buffer)
    }

    /// Brings the taps of some nodes of the target's latest tree, and returns their rows in the buffer.
    pub fn fetch_nodes(&mut self, devices: &mut Devices, nodes: &[usize]) -> Result<Vec<usize>> {
        if self.exports.is_empty() {
            return Ok(nodes.to_vec());
        }
        let pass = Pass { sources: nodes, ..Pass::new(0, Rows::Consecutive(nodes.len())) };
        for export in &self.exports {
            devices[export.taps.site].run(export.pick, &pass)?;
        }
        self.join(devices, nodes.len(), |export| export.picked)?;
        Ok((0..nodes.len()).collect())
    }

    fn join(&mut self, devices: &mut Devices, rows: usize, buffer: fn(&Export) -> BufferId) -> Result<()> {
        if self.exports.is_empty() {
            return Ok(());
        }
        let count: usize = self.exports.iter().map(|export| export.taps.places.len()).sum();
        self.joined.resize(rows * count * self.tap_width, 0.0);
        for export in &self.exports {
            let values = devices[export.taps.site].read(buffer(export), rows)?;
            let slots = (0..rows).flat_map(|row| export.taps.places.iter().map(move |place| row * count + place));
            for (slot, tap) in slots.zip(values.chunks_exact(self.tap_width)) {
                self.joined[slot * self.tap_width..][..self.tap_width].copy_from_slice(tap);
            }
        }
        devices[self.site].write(self.buffer, &self.joined)
    }
}

impl Export {
    fn install(taps: &Taps, rows: usize, blueprint: &mut Blueprint) -> Self {
        let picked = blueprint.add_buffer(Buffer { rows, width: blueprint[taps.buffer].width });
        let ops = vec![Op::Gather { from: taps.buffer, to: picked }];
        let pick = blueprint.add_program(Program { kind: ProgramKind::Block, rows, ops });
        Self { taps: taps.clone(), picked, pick }
    }
}
