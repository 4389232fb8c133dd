//! The form of buffers and registers.

use anyhow::Result;

use super::memory::{Account, Allocator, Array};

/// Rows of f32. A register takes a new width each time that it is written.
pub struct Table {
    values: Array<f32>,
    pub width: usize,
}

impl Table {
    pub fn new(rows: usize, width: usize, allocator: &mut Allocator) -> Result<Self> {
        Ok(Self { values: allocator.fresh(Account::Work, &[rows, width])?, width })
    }

    /// The rows that there is room for.
    pub fn capacity(&self) -> usize {
        self.values.len() / self.width.max(1)
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }

    pub fn rows(&self, count: usize) -> &[f32] {
        &self.values[..count * self.width]
    }

    pub fn rows_mut(&mut self, count: usize) -> &mut [f32] {
        &mut self.values[..count * self.width]
    }

    /// Gives up the contents, for `count` rows of another width.
    pub fn reshape(&mut self, count: usize, width: usize) -> &mut [f32] {
        self.width = width;
        self.rows_mut(count)
    }
}
