//! Where a pass's time goes, measured in place: each kernel notes the moment at which its inputs were ready, and is
//! charged the time until the next one's. So the lines add up to the pass, gaps included.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::mem::offset_of;
use std::rc::Rc;
use std::time::Instant;

use anyhow::Result;

use super::arguments::Frame;
use super::driver::{Gpu, Memory};
use super::extent::Extent;
use super::launch::Launch;
use crate::backend::{ProgramId, ProgramKind};

/// One program in one bucket.
struct Timeline {
    kind: ProgramKind,
    stamps: Memory,
    /// For each launch: what it does, the bytes of weights or state that it reads, and its nanoseconds so far.
    launches: Vec<(String, usize, u64)>,
    passes: u64,
}

pub struct Profile {
    gpu: Rc<Gpu>,
    /// Bytes per nanosecond.
    bandwidth: f64,
    timelines: BTreeMap<(usize, Extent), Timeline>,
}

impl Profile {
    pub fn new(gpu: &Rc<Gpu>) -> Result<Self> {
        Ok(Self { gpu: Rc::clone(gpu), bandwidth: copy_bandwidth(gpu)?, timelines: BTreeMap::new() })
    }

    /// Has each launch note its moment, and adds one that notes the end.
    pub fn watch(
        &mut self,
        program: ProgramId,
        kind: ProgramKind,
        extent: Extent,
        launches: &mut Vec<Launch>,
    ) -> Result<()> {
        let entries = launches.iter().map(|launch| (launch.label(), launch.read_bytes, 0)).collect();
        launches.push(Launch::end_of_pass(0));
        let stamps = self.gpu.allocate(8 * launches.len())?;
        // Blocks write their stamps with an atomic minimum, so each stamp starts at the largest value.
        self.gpu.fill(stamps.address, 8 * launches.len(), 0xff)?;
        for (launch, stamp) in launches.iter_mut().zip((stamps.address..).step_by(8)) {
            launch.arguments[offset_of!(Frame, stamp)..size_of::<Frame>()].copy_from_slice(&stamp.to_le_bytes());
        }
        self.timelines.insert((program.0, extent), Timeline { kind, stamps, launches: entries, passes: 0 });
        Ok(())
    }

    /// Waits for the pass that was just launched, and adds its times.
    pub fn record(&mut self, program: ProgramId, extent: Extent) -> Result<()> {
        let Some(timeline) = self.timelines.get_mut(&(program.0, extent)) else { return Ok(()) };
        let mut stamps = vec![0u64; timeline.launches.len() + 1];
        self.gpu.download(timeline.stamps.address, bytemuck::cast_slice_mut(&mut stamps))?;
        self.gpu.fill(timeline.stamps.address, 8 * stamps.len(), 0xff)?;
        // A kernel whose first block had no work leaves no stamp, and its time goes to the one before.
        (1..stamps.len()).rev().for_each(|at| stamps[at - 1] = stamps[at - 1].min(stamps[at]));
        for ((.., nanoseconds), pair) in timeline.launches.iter_mut().zip(stamps.windows(2)) {
            *nanoseconds += pair[1].saturating_sub(pair[0]);
        }
        timeline.passes += 1;
        Ok(())
    }

    pub fn report(&self) -> String {
        let mut text = format!("kernel times; a copy on this card moves {:.0} GB/s", self.bandwidth);
        for (&(program, Extent { bucket, uses_gemm, .. }), timeline) in
            self.timelines.iter().filter(|(_, timeline)| timeline.passes > 0)
        {
            // Launches of one operation and shape share a line: their count, bytes and nanoseconds in one pass.
            let mut lines: BTreeMap<&str, [f64; 3]> = BTreeMap::new();
            for (label, bytes, nanoseconds) in &timeline.launches {
                let line = lines.entry(label).or_default();
                *line =
                    [line[0] + 1.0, line[1] + *bytes as f64, line[2] + *nanoseconds as f64 / timeline.passes as f64];
            }
            let (total, Timeline { kind, passes, .. }) =
                (lines.values().map(|line| line[2]).sum::<f64>() / 1e6, timeline);
            let rows = if uses_gemm { "rows of a long prompt" } else { "rows" };
            let _ = write!(
                text,
                "\n\nprogram {program} ({kind:?}), up to {bucket} {rows}: {total:.3} ms, mean of {passes}"
            );
            let _ = write!(text, "\n{:>6} {:>9} {:>9} {:>10}  operation", "count", "µs each", "ms in all", "bandwidth");
            for (label, [count, bytes, nanoseconds]) in lines {
                let share = if bytes > 0.0 {
                    format!("{:.0}%", 100.0 * bytes / nanoseconds / self.bandwidth)
                } else {
                    String::new()
                };
                let _ = write!(
                    text,
                    "\n{count:>6} {:>9.1} {:>9.3} {share:>10}  {label}",
                    nanoseconds / count / 1e3,
                    nanoseconds / 1e6
                );
            }
        }
        text
    }
}

/// The bytes read and written in a nanosecond by the best of a few large copies.
fn copy_bandwidth(gpu: &Rc<Gpu>) -> Result<f64> {
    const BYTES: usize = 512 << 20;
    const COPIES: usize = 8;
    let (from, to) = (gpu.allocate(BYTES)?, gpu.allocate(BYTES)?);
    gpu.fill(from.address, BYTES, 0x5a)?;
    let mut best: f64 = 0.0;
    for _ in 0..3 {
        gpu.synchronize()?;
        let started = Instant::now();
        (0..COPIES).try_for_each(|_| gpu.copy(to.address, from.address, BYTES))?;
        gpu.synchronize()?;
        best = best.max((2 * BYTES * COPIES) as f64 / started.elapsed().as_nanos() as f64);
    }
    Ok(best)
}
