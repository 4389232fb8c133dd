//! Takes experts from the file through the card, which repacks them: into their slots, or on into pinned memory.

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use indicatif::HumanBytes;

use super::layout::{ExpertLayout, PlacedLayer};
use crate::backend::cuda::driver::{Address, Gpu, Pinned};
use crate::backend::cuda::kernels::Kernels;
use crate::backend::cuda::launch::Launch;
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::cuda::tiling::STRIP_ROWS;
use crate::backend::cuda::translate::Placed;
use crate::backend::cuda::upload::{BATCH_BYTES, Feeder, read_tensors};
use crate::backend::{Checks, Expert, ExpertLayer, Op};
use crate::support::Monitor;

/// Experts of one layout on their way to slots that lie `stride` bytes apart.
pub struct Delivery<'a> {
    pub experts: &'a [Expert],
    pub layout: &'a ExpertLayout,
    pub landing: Address,
    pub to: Address,
    pub stride: usize,
}

impl Delivery<'_> {
    pub fn make(&self, feeder: &mut Feeder, kernels: &Kernels) -> Result<()> {
        let Self { experts, layout, landing, to, stride } = *self;
        feeder.send(landing, experts.len() * layout.source_bytes, |bytes| {
            let places = experts.iter().zip(bytes.chunks_mut(layout.source_bytes)).flat_map(|(expert, bytes)| {
                let (rest, down) = bytes.split_at_mut(layout.matrices[2].source);
                let (gate, up) = rest.split_at_mut(layout.matrices[1].source);
                expert.tensors().into_iter().zip([gate, up, down])
            });
            read_tensors(places.collect())
        })?;
        let launches = repacks(layout, experts.len(), landing, to, stride);
        launches.iter().try_for_each(|launch| kernels.launch_on(&feeder.gpu, [launch]))
    }
}

pub fn repacks(layout: &ExpertLayout, count: usize, landing: Address, to: Address, stride: usize) -> [Launch; 3] {
    layout.matrices.map(|matrix| {
        let strips = matrix.rows.div_ceil(STRIP_ROWS);
        let launch = Launch::new(ModuleKind::Repack(matrix.kind), "repack", [strips, count, 1], 256);
        let launch = launch.with(landing + matrix.source as u64).with(to + matrix.records as u64);
        let launch = launch.with(to + matrix.scales as u64).int(matrix.rows).int(matrix.columns);
        launch.with(0_u32).int(strips).with(1_u32).int(layout.source_bytes).int(stride).int(false)
    })
}

fn batch_experts(layer: &PlacedLayer) -> usize {
    (BATCH_BYTES / layer.routed.source_bytes).clamp(1, layer.count)
}

/// The room on the card that loading needs for a batch.
pub fn landing_bytes(layer: &PlacedLayer) -> usize {
    let shared = layer.shared.map_or(0, |(layout, _)| layout.source_bytes);
    shared.max(batch_experts(layer) * layer.routed.source_bytes)
}

/// Returns, for as many of the first layers as could be pinned, their repacked experts. None are without a cache.
pub fn load(
    placed: Placed<'_>,
    landing: Address,
    kernels: &Kernels,
    checks: &Checks,
    monitor: &dyn Monitor,
) -> Result<Vec<Pinned>> {
    let (experts, gpu) = (&placed.map.experts, &kernels.gpu);
    let Some(largest) = experts.layers.iter().map(landing_bytes).max() else { return Ok(Vec::new()) };
    upload_routers(placed, gpu)?;
    let (mut feeder, mut pinned, mut obstacle) = (Feeder::new(gpu, largest, monitor), Vec::new(), None);
    let total: usize = experts.layers.iter().map(|layer| layer.count * layer.routed.bytes).sum();
    let (mut done, mut unpinned) = (0, 0);
    for (layer, own) in placed.blueprint.experts.iter().zip(&experts.layers) {
        if let Some((expert, (layout, to))) = layer.shared.clone().zip(own.shared) {
            Delivery { experts: &[expert], layout: &layout, landing, to, stride: 0 }.make(&mut feeder, kernels)?;
        }
        let (bytes, mut deliver) = (own.count * own.routed.bytes, |range: Range<usize>, to| {
            monitor.check()?;
            let (experts, layout) = (&routed(layer, range), &own.routed);
            Delivery { experts, layout, landing, to, stride: layout.bytes }.make(&mut feeder, kernels)
        });
        let batches = |size: usize| (0..own.count).step_by(size).map(move |first| first..own.count.min(first + size));
        if let Some((slots, _)) = experts.cache {
            match obstacle.take().map_or_else(|| checks.pin(bytes).and_then(|()| gpu.pin(bytes)), Err) {
                // The cache is still empty, so its slots serve to repack in.
                Ok(memory) => {
                    for range in batches(batch_experts(own).min(slots)) {
                        deliver(range.clone(), own.slots)?;
                        gpu.download_pinned(
                            own.slots,
                            &memory,
                            range.start * own.routed.bytes..range.end * own.routed.bytes,
                        )?;
                    }
                    pinned.push(memory);
                }
                Err(error) => (obstacle, unpinned) = (Some(error), unpinned + bytes as u64),
            }
        } else {
            batches(batch_experts(own))
                .try_for_each(|range| deliver(range.clone(), own.slots + (range.start * own.slot_bytes) as u64))?;
        }
        done += bytes;
        monitor.progress("loading experts", done as u64, total as u64);
    }
    if let Some(error) = obstacle {
        monitor.notice(&format!(
            "{} of experts will be read from the file when needed, which is slower: {error:#}",
            HumanBytes(unpinned)
        ));
    }
    gpu.synchronize().map(|()| pinned)
}

fn routed(layer: &ExpertLayer, range: Range<usize>) -> Vec<Expert> {
    range.map(|index| layer.routed(index)).collect()
}

/// Each router's weights take in those of the norm before it.
fn upload_routers(Placed { blueprint, map, .. }: Placed<'_>, gpu: &Rc<Gpu>) -> Result<()> {
    let mut norms = vec![None; blueprint.experts.len()];
    for op in blueprint.programs.iter().flat_map(|program| &program.ops) {
        if let Op::Experts { norm, experts, .. } = *op {
            norms[experts.0] = Some(&blueprint[norm.weight]);
        }
    }
    for ((layer, own), norm) in blueprint.experts.iter().zip(&map.experts.layers).zip(norms) {
        let weights = layer.router.iter().flat_map(|tensor| tensor.to_f32());
        let weights =
            Vec::from_iter(weights.zip(norm.into_iter().flatten().cycle()).map(|(weight, norm)| weight * norm));
        gpu.upload(own.router, bytemuck::cast_slice(&weights))?;
    }
    Ok(())
}
