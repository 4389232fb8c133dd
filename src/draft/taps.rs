//! Brings the target's hidden states to the draft's device.

use anyhow::Result;

use super::Room;
use crate::backend::{Blueprint, Buffer, BufferId, Op, Pass, Program, ProgramId, ProgramKind, Rows};
use crate::model::{Devices, Site, Taps};

/// Taps on another site.
struct Import {
    taps: Taps,
    /// Picks the accepted rows of them, so that only those travel.
    pick: ProgramId,
    picked: BufferId,
    /// Where they arrive.
    landing: BufferId,
}

/// The programs that put several parts side by side.
struct Joins {
    chunk: ProgramId,
    nodes: ProgramId,
}

pub struct TapFeed {
    site: Site,
    /// All taps side by side, on the draft's site. It is the target's own buffer if that is there and whole.
    pub buffer: BufferId,
    imports: Vec<Import>,
    joins: Option<Joins>,
    /// The target's buffers, in the order of their columns, and whole rows of them that the draft has yet to see.
    parts: Vec<Taps>,
    aside: Vec<f32>,
}

impl TapFeed {
    /// `rows` is the most rows that [`fetch_nodes`](Self::fetch_nodes) is asked for.
    pub fn install(parts: &[Taps], tap_width: usize, rows: usize, room: Room, blueprints: &mut [Blueprint]) -> Self {
        let Room { site, prefill_rows, .. } = room;
        let mut ordered = parts.to_vec();
        ordered.sort_by_key(|taps| taps.places.start);
        if let [whole] = parts
            && whole.site == site
        {
            return Self {
                site,
                buffer: whole.buffer,
                imports: Vec::new(),
                joins: None,
                parts: ordered,
                aside: Vec::new(),
            };
        }
        let count: usize = parts.iter().map(|taps| taps.places.len()).sum();
        let buffer = blueprints[site.0].add_buffer(Buffer { rows: prefill_rows, width: count * tap_width });
        let (mut imports, mut chunk, mut nodes) = (Vec::new(), Vec::new(), Vec::new());
        for taps in parts {
            let (holder, width) = (&mut blueprints[taps.site.0], taps.places.len() * tap_width);
            let picked = holder.add_buffer(Buffer { rows, width });
            let gather = Op::Gather { from: taps.buffer, to: picked };
            let join = |from| Op::Copy { from, to: buffer, column: taps.places.start * tap_width };
            if taps.site == site {
                chunk.push(join(taps.buffer));
                nodes.extend([gather, join(picked)]);
                continue;
            }
            let pick = holder.add_program(Program { kind: ProgramKind::Block, rows, ops: vec![gather] });
            let mut landing = buffer;
            if parts.len() > 1 {
                landing = blueprints[site.0].add_buffer(Buffer { rows: prefill_rows, width });
                chunk.push(join(landing));
                nodes.push(join(landing));
            }
            imports.push(Import { taps: taps.clone(), pick, picked, landing });
        }
        let mut program = |kind, rows, ops| blueprints[site.0].add_program(Program { kind, rows, ops });
        let joins = (parts.len() > 1).then(|| Joins {
            chunk: program(ProgramKind::Prefill, prefill_rows, chunk),
            nodes: program(ProgramKind::Block, rows, nodes),
        });
        Self { site, buffer, imports, joins, parts: ordered, aside: Vec::new() }
    }

    /// Forgets the rows that were set aside.
    pub fn reset(&mut self) {
        self.aside.clear();
    }

    /// Keeps the taps of a path of the target's latest tree on the host. That is far cheaper than a draft's pass.
    pub fn set_aside(&mut self, devices: &mut Devices, path: &[usize]) -> Result<()> {
        let rows = path[path.len() - 1] + 1;
        let parts: Vec<Vec<f32>> =
            self.parts.iter().map(|taps| devices[taps.site].read(taps.buffer, rows)).collect::<Result<_>>()?;
        for &node in path {
            parts.iter().for_each(|part| self.aside.extend(&part[node * part.len() / rows..][..part.len() / rows]));
        }
        Ok(())
    }

    /// Makes the first rows of the buffer those that were set aside, or else those of the target's latest prompt chunk.
    pub fn fetch_chunk(&mut self, devices: &mut Devices, rows: usize) -> Result<()> {
        if !self.aside.is_empty() {
            devices[self.site].write(self.buffer, &self.aside)?;
            self.aside.clear();
            return Ok(());
        }
        for Import { taps, landing, .. } in &self.imports {
            devices.carry((taps.site, taps.buffer), (self.site, *landing), rows)?;
        }
        if let Some(joins) = &self.joins {
            devices[self.site].run(joins.chunk, &Pass::new(0, Rows::Consecutive(rows)))?;
        }
        Ok(())
    }

    /// Brings the taps of some nodes of the target's latest tree, and returns their rows in the buffer.
    pub fn fetch_nodes(&self, devices: &mut Devices, nodes: &[usize]) -> Result<Vec<usize>> {
        if self.imports.is_empty() && self.joins.is_none() {
            return Ok(nodes.to_vec());
        }
        let pass = Pass { sources: nodes, ..Pass::new(0, Rows::Consecutive(nodes.len())) };
        for Import { taps, pick, picked, landing } in &self.imports {
            devices[taps.site].run(*pick, &pass)?;
            devices.carry((taps.site, *picked), (self.site, *landing), nodes.len())?;
        }
        if let Some(joins) = &self.joins {
            devices[self.site].run(joins.nodes, &pass)?;
        }
        Ok((0..nodes.len()).collect())
    }
}
