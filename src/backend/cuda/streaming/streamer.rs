//! The uploads of streamed matrices. Their order is known, so a second stream runs ahead as far as the ring has room, and
//! goes on into the next pass while the draft runs.
//!
//! ```text
//! uploads   [ matrix 0 ][ matrix 1 ][ matrix 2 ][ matrix 3, once 0 has been multiplied ] …
//! pass                  ╰► 0, resident ╰► 1, resident …
//! ```

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use indicatif::HumanBytes;

use crate::backend::Checks;
use crate::backend::cuda::driver::{Address, Event, Gpu, Pinned};
use crate::backend::cuda::kernels::Kernels;
use crate::backend::cuda::launch::Launch;
use crate::backend::cuda::routine::Routine;
use crate::backend::cuda::translate::Placed;
use crate::backend::cuda::upload::{Batch, Feeder, batches};
use crate::support::Monitor;

/// Where a streamed matrix waits between passes.
enum Home {
    /// Its records, already repacked.
    Pinned(Pinned),
    /// The mapped file, from which each pass reads it and has the card repack it.
    File(Vec<Batch>),
}

struct Streamed {
    home: Home,
    address: Address,
    bytes: usize,
    lag: usize,
    arrived: Event,
    multiplied: Event,
}

pub struct Streamer {
    matrices: Vec<Streamed>,
    uploads: Rc<Gpu>,
    /// It is kept only if some matrix is not pinned.
    feeder: Option<Feeder>,
    /// These count turns across passes: the first since the order last broke, the next to multiply, and the next to upload.
    first: usize,
    used: usize,
    asked: usize,
    repeats: usize,
    monitor: Arc<dyn Monitor>,
}

impl Streamer {
    /// Repacks and pins as many of the streamed matrices as the host allows. Gives `None` if no matrix streams.
    pub fn load(
        placed: Placed<'_>,
        kernels: &Kernels,
        checks: &Checks,
        monitor: &Arc<dyn Monitor>,
    ) -> Result<Option<Self>> {
        let (ring, gpu) = (&placed.map.ring, &kernels.gpu);
        let sources =
            Vec::from_iter(ring.turns.iter().map(|turn| batches(placed, turn.matrix, placed.map.ring_landing)));
        let Some(largest) = sources.iter().flatten().map(Batch::bytes).max() else { return Ok(None) };
        // The ring's memory is still being cleared on the pass's stream.
        gpu.synchronize()?;
        let uploads = gpu.second_stream()?;
        let (mut feeder, mut matrices) = (Feeder::new(&uploads, largest, &**monitor), Vec::new());
        let (mut done, mut unpinned, mut obstacle) = (0, 0, None);
        for (turn, batches) in ring.turns.iter().zip(sources) {
            monitor.check()?;
            let (address, bytes) = (placed.map.matrices[turn.matrix.0].weights.records, turn.bytes.len());
            let home = match obstacle.take().map_or_else(|| checks.pin(bytes).and_then(|()| uploads.pin(bytes)), Err) {
                Ok(pinned) => {
                    batches.iter().try_for_each(|batch| batch.deliver(&mut feeder, kernels))?;
                    uploads.download_pinned(address, &pinned, 0..bytes)?;
                    Home::Pinned(pinned)
                }
                Err(error) => {
                    (obstacle, unpinned) = (Some(error), unpinned + bytes as u64);
                    Home::File(batches)
                }
            };
            let (arrived, multiplied) = (uploads.event()?, gpu.event()?);
            matrices.push(Streamed { home, address, bytes, lag: turn.lag, arrived, multiplied });
            done += bytes as u64;
            monitor.progress("pinning weights", done, ring.streamed_bytes() as u64);
        }
        uploads.synchronize()?;
        if let Some(error) = &obstacle {
            let bytes = HumanBytes(unpinned);
            monitor.notice(&format!(
                "{bytes} of weights will be read from the file in each pass, which is slower: {error:#}"
            ));
        }
        let (feeder, repeats, monitor) = (obstacle.map(|_| feeder), checks.upload_repeats, Arc::clone(monitor));
        Ok(Some(Self { matrices, uploads, feeder, first: 0, used: 0, asked: 0, repeats, monitor }))
    }

    /// Queues the matmuls of one turn, behind the upload of their matrix.
    fn multiply(&mut self, turn: usize, matmuls: &[Launch], kernels: &Kernels) -> Result<()> {
        // From the file a pass can take seconds, in which the host does not return.
        self.monitor.check()?;
        let gpu = &kernels.gpu;
        if turn != self.used % self.matrices.len() {
            // A pass was given up half way. Once all that it queued has ended, the whole ring is free.
            let ended = &self.matrices[turn].multiplied;
            gpu.record(ended)?;
            self.uploads.wait_for(ended)?;
            (self.first, self.used, self.asked) = (turn, turn, turn);
        }
        self.run_ahead(kernels)?;
        let Streamed { arrived, multiplied, .. } = &self.matrices[turn];
        gpu.wait_for(arrived)?;
        kernels.launch(matmuls)?;
        gpu.record(multiplied)?;
        self.used += 1;
        Ok(())
    }

    /// Queues each upload whose place in the ring is free once the matmuls queued so far have ended.
    fn run_ahead(&mut self, kernels: &Kernels) -> Result<()> {
        let Self { matrices, uploads, feeder, first, used, asked, repeats, .. } = self;
        loop {
            let Streamed { home, address, bytes, lag, arrived, .. } = &matrices[*asked % matrices.len()];
            if *asked >= *used + lag {
                return Ok(());
            }
            if *asked >= *first + lag {
                uploads.wait_for(&matrices[(*asked - lag) % matrices.len()].multiplied)?;
            }
            match home {
                Home::Pinned(pinned) => {
                    (0..=*repeats).try_for_each(|_| uploads.upload_pinned(*address, pinned, 0..*bytes))?
                }
                Home::File(batches) => {
                    let feeder = feeder.as_mut().expect("there is one for the matrices that are not pinned");
                    batches.iter().try_for_each(|batch| batch.deliver(feeder, kernels))?;
                }
            }
            uploads.record(arrived)?;
            *asked += 1;
        }
    }
}

impl Drop for Streamer {
    /// The next pass's uploads are on their way to memory that is about to be freed. After a device error none are.
    fn drop(&mut self) {
        let _ = self.uploads.synchronize();
    }
}

/// Launches among which some multiply streamed matrices. They are no graph, since they wait for the uploads' stream, and
/// the bus leaves the host far more time than launching them takes.
struct StreamedRoutine {
    launches: Vec<Launch>,
    streamer: Rc<RefCell<Streamer>>,
}

pub fn streamed(launches: Vec<Launch>, streamer: &Rc<RefCell<Streamer>>) -> Box<dyn Routine> {
    Box::new(StreamedRoutine { launches, streamer: Rc::clone(streamer) })
}

impl Routine for StreamedRoutine {
    fn start(&self, kernels: &Kernels) -> Result<()> {
        let mut streamer = self.streamer.borrow_mut();
        for piece in self.launches.chunk_by(|a, b| a.turn == b.turn) {
            match piece[0].turn {
                Some(turn) => streamer.multiply(turn, piece, kernels)?,
                None => kernels.launch(piece)?,
            }
        }
        streamer.run_ahead(kernels)
    }
}
