//! Rotary position embedding.

use anyhow::Result;

use crate::backend::cpu::context::Context;
use crate::backend::cpu::memory::{Account, Allocator, Array};
use crate::backend::{MAX_HEAD, Pairing, Rope, VectorId};

/// The sine and cosine of each pair for each row of a pass. Layers that turn alike share them.
pub struct Turns {
    rows: Array<[[f32; MAX_HEAD / 2]; 2]>,
    /// The frequencies and the magnitude that `rows` were made from.
    source: Option<(VectorId, f32)>,
}

impl Turns {
    pub fn new(rows: usize, allocator: &mut Allocator) -> Result<Self> {
        Ok(Self { rows: allocator.fresh(Account::Work, &[rows])?, source: None })
    }

    pub fn forget(&mut self) {
        self.source = None;
    }

    pub fn prepare(&mut self, context: Context<'_>, rope: &Rope) -> Result<()> {
        let Context { blueprint, pool, .. } = context;
        let frequencies = &blueprint[rope.frequencies];
        if self.source.is_some_and(|(known, magnitude)| blueprint[known] == *frequencies && magnitude == rope.magnitude)
        {
            return Ok(());
        }
        pool.run_chunks(&mut self.rows[..context.rows()], 1, |task, row| {
            let [sines, cosines] = &mut row[0];
            for ((sine, cosine), frequency) in sines.iter_mut().zip(cosines).zip(frequencies) {
                let turn = (context.position(task.index) as f32 * frequency).sin_cos();
                (*sine, *cosine) = (turn.0 * rope.magnitude, turn.1 * rope.magnitude);
            }
        })?;
        self.source = Some((rope.frequencies, rope.magnitude));
        Ok(())
    }

    #[inline(always)]
    pub fn apply(&self, row: usize, pairing: Pairing, pairs: usize, head: &mut [f32]) {
        let [sines, cosines] = &self.rows[row];
        let turns = sines.iter().zip(cosines);
        match pairing {
            Pairing::Adjacent => {
                for ([u, v], (sine, cosine)) in head[..2 * pairs].as_chunks_mut().0.iter_mut().zip(turns) {
                    (*u, *v) = (*u * cosine - *v * sine, *u * sine + *v * cosine);
                }
            }
            Pairing::Halves => {
                let (firsts, seconds) = head[..2 * pairs].split_at_mut(pairs);
                for ((u, v), (sine, cosine)) in firsts.iter_mut().zip(seconds).zip(turns) {
                    (*u, *v) = (*u * cosine - *v * sine, *u * sine + *v * cosine);
                }
            }
        }
    }
}
