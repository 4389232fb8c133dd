//! The rows of an embedding that some tokens stand for.

use rayon::prelude::*;

use super::MAX_ROWS;
use crate::format::Tensor;

#[derive(Clone, Copy)]
pub struct Embedded<'a> {
    pub table: &'a Tensor,
    pub tokens: &'a [u32],
    /// What each value is multiplied by.
    pub scale: f32,
}

impl Embedded<'_> {
    /// A draft may lack the padding rows at the end of its target's vocabulary. Any row will do for those.
    fn row_of(self, token: u32) -> usize {
        (token as usize).min(self.table.rows - 1)
    }

    /// The rows as the file has them, without the scale.
    pub fn bytes(self) -> Vec<u8> {
        Vec::from_iter(self.tokens.iter().map(|&token| self.table.row(self.row_of(token)))).concat()
    }

    pub fn decode(self) -> Vec<f32> {
        let mut values = vec![0.0; self.tokens.len() * self.table.columns];
        let decode = |(&token, row): (&u32, &mut [f32])| {
            self.table.decode_row(self.row_of(token), row);
            row.iter_mut().for_each(|value| *value *= self.scale);
        };
        // Only a GPU's pass is this long, and the card waits meanwhile.
        if self.tokens.len() > MAX_ROWS {
            self.tokens.par_iter().zip(values.par_chunks_exact_mut(self.table.columns)).for_each(decode);
        } else {
            self.tokens.iter().zip(values.chunks_exact_mut(self.table.columns)).for_each(decode);
        }
        values
    }
}
