//! Checks that texts which share their passes, in scattered pages and slots, get the bits that each gets alone.

use anyhow::Result;
use rand::{SeedableRng, rngs::StdRng};

use super::bench::Observed;
use super::random;
use crate::backend::{Backend, BufferId, Capacity, Commit, Pass, Place, ProgramId, Rows, SequenceId};
use crate::tree::Tree;

pub const CAPACITY: Capacity = Capacity { slots: 3, pages: 5 };
/// Each text's place, its prompt's length and the size of its trees. The first tree of the first text crosses into its next
/// page, and the last text's prompt does.
const TEXTS: [(Place<'static>, usize, usize); 3] = [
    (Place { slot: 2, pages: &[3, 0] }, 60, 11),
    (Place { slot: 0, pages: &[2] }, 3, 1),
    (Place { slot: 1, pages: &[4, 1] }, 70, 5),
];

/// The programs of a causal mixer, which read and write the rows of one buffer.
#[derive(Clone, Copy)]
pub struct Mixer {
    pub sequence: SequenceId,
    pub stream: BufferId,
    pub width: usize,
    pub prefill: ProgramId,
    pub verify: ProgramId,
}

impl Mixer {
    pub fn observe_forest(self, backend: &mut dyn Backend, observed: &mut Observed) -> Result<()> {
        let together = self.answer(backend, &TEXTS)?;
        for (&(_, length, size), together) in TEXTS.iter().zip(together) {
            observed.expect_same_bits(&self.answer(backend, &[(Place::default(), length, size)])?[0], &together);
        }
        Ok(())
    }

    /// Reads the prompts in one pass, and takes two steps. Returns all outputs of each text.
    fn answer(self, backend: &mut dyn Backend, texts: &[(Place<'_>, usize, usize)]) -> Result<Vec<Vec<f32>>> {
        texts.iter().try_for_each(|(place, ..)| backend.reset(self.sequence, place.slot))?;
        let mut rngs = Vec::from_iter(texts.iter().map(|&(_, length, _)| StdRng::seed_from_u64(length as u64)));
        let trees = Vec::from_iter(texts.iter().zip(&mut rngs).map(|(&(.., size), rng)| Tree::random(size, 3, rng)));
        let paths = Vec::from_iter(trees.iter().map(|tree| tree.path(tree.size() - 1)));
        let mut outputs = vec![Vec::new(); texts.len()];
        let mut run = |backend: &mut dyn Backend, program, batch: &[Pass<'_>]| {
            let rows =
                batch.iter().zip(&mut rngs).map(|(pass, rng)| random::values(pass.row_count() * self.width, rng));
            let inputs = Vec::from_iter(rows.flatten());
            backend.write(self.stream, &inputs)?;
            backend.run_batch(program, batch)?;
            let mut results = backend.read(self.stream, inputs.len() / self.width)?.into_iter();
            outputs
                .iter_mut()
                .zip(batch)
                .for_each(|(own, pass)| own.extend(results.by_ref().take(pass.row_count() * self.width)));
            anyhow::Ok(())
        };
        let prompts = texts.iter().map(|&(place, length, _)| Pass {
            place,
            is_short_prompt: true,
            ..Pass::new(0, Rows::Consecutive(length))
        });
        run(backend, self.prefill, &Vec::from_iter(prompts))?;
        for step in 0..2 {
            let (mut batch, mut commits, mut log_offset) = (Vec::new(), Vec::new(), 0);
            for ((&(place, length, size), tree), path) in texts.iter().zip(&trees).zip(&paths) {
                let start = length + step * path.len();
                batch.push(Pass { place, log_offset, ..Pass::new(start, Rows::Nodes { tree, first: 0 }) });
                commits.push(Commit { place, start, log_offset, path });
                log_offset += size;
            }
            run(backend, self.verify, &batch)?;
            backend.commit_batch(self.sequence, &commits)?;
        }
        Ok(outputs)
    }
}
