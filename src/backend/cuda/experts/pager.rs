//! The expert cache at work. After each router the host reads which experts are needed, and asks for those that are
//! missing on a second stream. The hits and the shared expert run meanwhile.
//!
//! ```text
//! pass      … router ─► hits ─────────► misses ─► next layer …
//! uploads            └► misses ───────┘└► the whole next layer, in a long prompt
//! ```

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;

use super::layout::ExpertLayout;
use super::loading::Delivery;
use super::slots::{Key, Slots};
use crate::backend::cuda::arguments::SlotTable;
use crate::backend::cuda::driver::{Address, Event, Gpu, Pinned, Staging};
use crate::backend::cuda::kernels::Kernels;
use crate::backend::cuda::launch::{ExpertStage, Launch};
use crate::backend::cuda::routine::Routine;
use crate::backend::cuda::translate::Placed;
use crate::backend::cuda::upload::Feeder;
use crate::backend::{ExpertLayer, ExpertTraffic, MAX_EXPERTS};
use crate::support::Monitor;

const ABSENT: u16 = u16::MAX;
const NO_EXPERTS: SlotTable = SlotTable { slots: [ABSENT; MAX_EXPERTS], shared: ABSENT };
/// With so many terms for each expert, a pass of a prompt would sweep the cache; and with so many, it needs nearly all.
const SWEEPING_TERMS: usize = 8;
const STREAMING_TERMS: usize = 32;

struct Layer {
    weights: ExpertLayer,
    layout: ExpertLayout,
    /// Without it, the experts come from the file.
    pinned: Option<Pinned>,
}

pub struct Pager {
    layers: Vec<Layer>,
    slots: Slots,
    first_slot: Address,
    slot_bytes: usize,
    landing: Address,
    uploads: Rc<Gpu>,
    /// Only if some layer is not pinned.
    feeder: Option<Feeder>,
    arrived: Event,
    multiplied: Event,
    /// Whether uploads have been asked for that the pass has not waited for.
    is_ahead: bool,
    needed: Option<Staging>,
    /// The rows of the current pass if it is over a prompt, and otherwise zero.
    pub prompt_rows: usize,
    /// Of the passes that are not.
    pub traffic: ExpertTraffic,
}

impl Pager {
    /// `None` if all experts are resident.
    pub fn new(placed: Placed<'_>, pinned: Vec<Pinned>, gpu: &Rc<Gpu>, monitor: &dyn Monitor) -> Result<Option<Self>> {
        let experts = &placed.map.experts;
        let Some((count, landing)) = experts.cache else { return Ok(None) };
        let (uploads, unpinned) = (gpu.second_stream()?, &experts.layers[pinned.len()..]);
        let largest = unpinned.iter().map(|layer| layer.routed.source_bytes).max();
        let mut pinned = pinned.into_iter();
        let layers = placed.blueprint.experts.iter().zip(&experts.layers);
        let layers =
            layers.map(|(weights, own)| Layer { weights: weights.clone(), layout: own.routed, pinned: pinned.next() });
        let notice = |error: &_| format!("going on without pinned memory for the routes, which is slower: {error:#}");
        Ok(Some(Self {
            layers: layers.collect(),
            slots: Slots::new(count),
            first_slot: experts.layers[0].slots,
            slot_bytes: experts.layers[0].slot_bytes,
            landing,
            feeder: largest.map(|bytes| Feeder::new(&uploads, bytes, monitor)),
            arrived: uploads.event()?,
            multiplied: gpu.event()?,
            uploads,
            is_ahead: false,
            needed: gpu.staging(MAX_EXPERTS).inspect_err(|error| monitor.notice(&notice(error))).ok(),
            prompt_rows: 0,
            traffic: ExpertTraffic::default(),
        }))
    }

    /// Runs a layer's matmuls, in several waves if it needs more experts than there are slots.
    fn run(&mut self, stage: ExpertStage, matmuls: &[Launch], next: Option<usize>, kernels: &Kernels) -> Result<()> {
        let (layer, gpu) = (stage.layer, &kernels.gpu);
        // This waits for all earlier work, so no slot is still being read.
        let needed = self.read_needed(stage.is_needed, gpu)?;
        let weights = &self.layers[layer].weights;
        let terms_each = self.prompt_rows * weights.used / weights.count();
        let (passing, mut hits, mut misses) =
            (terms_each >= SWEEPING_TERMS, SlotTable { shared: 0, ..NO_EXPERTS }, Vec::new());
        self.slots.next_turn();
        for &expert in &needed {
            match self.slots.find((layer, expert), passing) {
                Some(slot) => hits.slots[expert] = slot as u16,
                None => misses.push(expert),
            }
        }
        if self.prompt_rows == 0 {
            self.traffic.hits += (needed.len() - misses.len()) as u64;
            self.traffic.misses += misses.len() as u64;
            self.traffic.uploaded_bytes += (misses.len() * self.layers[layer].layout.bytes) as u64;
        }
        if std::mem::take(&mut self.is_ahead) {
            gpu.wait_for(&self.arrived)?;
        }
        let mut wave = self.ask_for(layer, &mut misses, passing, kernels)?;
        multiply(matmuls, hits, kernels)?;
        loop {
            if let Some(table) = wave {
                gpu.wait_for(&self.arrived)?;
                multiply(matmuls, table, kernels)?;
            }
            if misses.is_empty() {
                break;
            }
            gpu.record(&self.multiplied)?;
            self.uploads.wait_for(&self.multiplied)?;
            self.slots.next_turn();
            wave = self.ask_for(layer, &mut misses, passing, kernels)?;
        }
        if let Some(next) = next.filter(|_| terms_each >= STREAMING_TERMS) {
            let all = 0..self.layers[next].weights.count();
            let mut lacking = all.filter(|&expert| self.slots.find((next, expert), true).is_none()).collect();
            self.is_ahead = self.ask_for(next, &mut lacking, true, kernels)?.is_some();
        }
        Ok(())
    }

    fn read_needed(&mut self, address: Address, gpu: &Gpu) -> Result<Vec<usize>> {
        let mut flags = [0; MAX_EXPERTS];
        if let Some(staging) = &mut self.needed {
            gpu.download_staged(address, staging, MAX_EXPERTS)?;
            flags.copy_from_slice(staging.bytes_mut()?);
        } else {
            gpu.download(address, &mut flags)?;
        }
        Ok((0..MAX_EXPERTS).filter(|&expert| flags[expert] != 0).collect())
    }

    /// Starts the uploads of as many of the experts as can get a slot, and takes those off the list.
    fn ask_for(
        &mut self,
        layer: usize,
        experts: &mut Vec<usize>,
        passing: bool,
        kernels: &Kernels,
    ) -> Result<Option<SlotTable>> {
        let mut table = None;
        while let Some((expert, slot)) =
            experts.last().and_then(|&expert| Some((expert, self.slots.take((layer, expert), passing)?)))
        {
            self.upload((layer, expert), slot, kernels).inspect_err(|_| self.slots.forget((layer, expert)))?;
            table.get_or_insert(NO_EXPERTS).slots[expert] = slot as u16;
            experts.pop();
        }
        table.map(|table| self.uploads.record(&self.arrived).map(|()| table)).transpose()
    }

    fn upload(&mut self, (layer, expert): Key, slot: usize, kernels: &Kernels) -> Result<()> {
        let (Layer { weights, layout, pinned }, to) =
            (&self.layers[layer], self.first_slot + (slot * self.slot_bytes) as u64);
        if let Some(pinned) = pinned {
            return self.uploads.upload_pinned(to, pinned, expert * layout.bytes..(expert + 1) * layout.bytes);
        }
        let feeder = self.feeder.as_mut().expect("there is one for the layers that are not pinned");
        Delivery { experts: &[weights.routed(expert)], layout, landing: self.landing, to, stride: 0 }
            .make(feeder, kernels)
    }
}

impl Drop for Pager {
    /// Uploads may still be on their way to memory that is about to be freed. After a device error none are.
    fn drop(&mut self) {
        let _ = self.uploads.synchronize();
    }
}

/// The table is each launch's last argument.
fn multiply(matmuls: &[Launch], table: SlotTable, kernels: &Kernels) -> Result<()> {
    let mut launches = matmuls.to_vec();
    for Launch { arguments, .. } in &mut launches {
        arguments.splice(arguments.len() - size_of::<SlotTable>().., bytemuck::bytes_of(&table).iter().copied());
    }
    kernels.launch(&launches)
}

enum Piece {
    Plain(Box<dyn Routine>),
    Experts(ExpertStage, Vec<Launch>),
}

struct Paged {
    pieces: Vec<Piece>,
    pager: Rc<RefCell<Pager>>,
}

/// Cuts a pass at its layers of experts. `prepare` makes a routine of the launches between two of them.
pub fn paged(
    launches: &[Launch],
    pager: &Rc<RefCell<Pager>>,
    mut prepare: impl FnMut(Vec<Launch>) -> Box<dyn Routine>,
) -> Box<dyn Routine> {
    let pieces = launches.chunk_by(|a, b| a.experts == b.experts).map(|alike| match alike[0].experts {
        Some(stage) => Piece::Experts(stage, alike.to_vec()),
        None => Piece::Plain(prepare(alike.to_vec())),
    });
    Box::new(Paged { pieces: pieces.collect(), pager: Rc::clone(pager) })
}

impl Routine for Paged {
    fn start(&self, kernels: &Kernels) -> Result<()> {
        self.pieces.iter().enumerate().try_for_each(|(index, piece)| match piece {
            Piece::Plain(routine) => routine.start(kernels),
            Piece::Experts(stage, matmuls) => {
                let layer_of =
                    |piece: &Piece| if let Piece::Experts(stage, _) = piece { Some(stage.layer) } else { None };
                self.pager.borrow_mut().run(
                    *stage,
                    matmuls,
                    self.pieces[index + 1..].iter().find_map(layer_of),
                    kernels,
                )
            }
        })
    }
}
