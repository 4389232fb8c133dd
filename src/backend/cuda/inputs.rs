//! Sends the rows that a pass begins with. The card waits meanwhile, so an embedding travels quantised (`kernels/embed.cu`).

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;

use super::driver::{Address, Gpu, Staging};
use super::kernels::Kernels;
use super::launch::Launch;
use super::sources::ModuleKind;
use crate::backend::{Blueprint, Embedded};
use crate::format::TensorType::{self, Q2_K, Q3_K, Q4_0, Q4_K, Q5_K, Q6_K, Q8_0};
use crate::support::Monitor;

/// The types that quantisers give an embedding. The host decodes any other.
pub const EMBEDDING_TYPES: [TensorType; 7] = [Q2_K, Q3_K, Q4_0, Q4_K, Q5_K, Q6_K, Q8_0];
/// The writes that go through pinned memory. The driver sends smaller ones with its commands, which is quicker.
const STAGED_BYTES: Range<usize> = 64 << 10..2 << 20;

/// Decodes so many values of a type, and multiplies them by `scale`.
pub fn embed_launch([from, to]: [Address; 2], kind: TensorType, count: usize, scale: f32) -> Launch {
    let launch = Launch::new(ModuleKind::Embed, "embed", [count.div_ceil(256), 1, 1], 256);
    launch.with(from).with(kind as u32).int(count).with(scale).with(to)
}

pub struct InputSender {
    /// Pinned memory, if any is needed and could be had.
    staging: Option<Staging>,
    /// Scratch memory on the card that nothing uses between passes, and its bytes.
    landing: (Address, usize),
}

impl InputSender {
    pub fn new(blueprint: &Blueprint, landing: (Address, usize), gpu: &Rc<Gpu>, monitor: &dyn Monitor) -> Self {
        let is_large = blueprint.buffers.iter().any(|buffer| 4 * buffer.width * 16 > STAGED_BYTES.start);
        let staging = is_large.then(|| gpu.staging(STAGED_BYTES.end)).and_then(|staging| {
            let notice = |error: &_| format!("going on without pinned memory for rows, which is slower: {error:#}");
            staging.inspect_err(|error| monitor.notice(&notice(error))).ok()
        });
        Self { staging, landing }
    }

    pub fn send(&mut self, gpu: &Gpu, address: Address, bytes: &[u8]) -> Result<()> {
        let Some(staging) = self.staging.as_mut().filter(|_| STAGED_BYTES.contains(&bytes.len())) else {
            return gpu.upload(address, bytes);
        };
        staging.bytes_mut()?[..bytes.len()].copy_from_slice(bytes);
        gpu.upload_staged(address, staging, bytes.len())
    }

    pub fn embed(&mut self, kernels: &Kernels, mut address: Address, rows: Embedded<'_>) -> Result<()> {
        let (table, (landing, room)) = (rows.table, self.landing);
        let at_once = room.min(STAGED_BYTES.end - 1) / table.row_bytes();
        if at_once == 0 || !EMBEDDING_TYPES.contains(&table.kind) {
            return self.send(&kernels.gpu, address, bytemuck::cast_slice(&rows.decode()));
        }
        for tokens in rows.tokens.chunks(at_once) {
            self.send(&kernels.gpu, landing, &Embedded { tokens, ..rows }.bytes())?;
            let count = tokens.len() * table.columns;
            kernels.launch(&[embed_launch([landing, address], table.kind, count, rows.scale)])?;
            address += 4 * count as u64;
        }
        Ok(())
    }
}
