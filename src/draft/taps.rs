//! Brings the target's hidden states to the draft's device.

use anyhow::Result;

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
    /// The target's buffers, in the order of their columns.
    parts: Vec<Taps>,
}

impl TapFeed {
    /// `rows` is the most rows that [`fetch_nodes`](Self::fetch_nodes) is asked for.
    pub fn install(parts: &[Taps], tap_width: usize, rows: usize, site: Site, blueprints: &mut [Blueprint]) -> Self {
        let prefill_rows = blueprints[parts[0].site.0][parts[0].buffer].rows;
        let mut ordered = parts.to_vec();
        ordered.sort_by_key(|taps| taps.places.start);
        if let [whole] = parts
            && whole.site == site
        {
            return Self { site, buffer: whole.buffer, imports: Vec::new(), joins: None, parts: ordered };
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
        Self { site, buffer, imports, joins, parts: ordered }
    }

    /// Copies the taps of the first rows of the target's latest pass to the host, which is far cheaper than a draft's pass.
    /// The result has each row whole, in turn.
    pub fn download(&self, devices: &mut Devices, rows: usize) -> Result<Vec<f32>> {
        let parts = self.parts.iter().map(|taps| devices[taps.site].read(taps.buffer, rows));
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        if parts.len() == 1 {
            return Ok(parts.remove(0));
        }
        let pieces = (0..rows)
            .flat_map(|row| parts.iter().map(move |part| &part[row * part.len() / rows..][..part.len() / rows]));
        Ok(Vec::from_iter(pieces).concat())
    }

    /// Makes such rows the first of the buffer.
    pub fn upload(&self, devices: &mut Devices, rows: &[f32]) -> Result<()> {
        devices[self.site].write(self.buffer, rows)
    }

    /// Makes the first rows of the buffer those of the target's latest pass over prompts.
    pub fn fetch_chunks(&self, devices: &mut Devices, rows: usize) -> Result<()> {
        for Import { taps, landing, .. } in &self.imports {
            devices.carry((taps.site, taps.buffer), (self.site, *landing), rows)?;
        }
        if let Some(joins) = &self.joins {
            devices[self.site].run(joins.chunk, &Pass::new(0, Rows::Consecutive(rows)))?;
        }
        Ok(())
    }

    /// Brings the taps of some rows of the target's latest forest, and returns their rows in the buffer.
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
