//! Checks of the decoding of an embedding's rows.

use super::bench::{Bench, Observed};
use super::random;
use crate::backend::{Embedded, MAX_ROWS};
use crate::format::TensorType;

pub fn add_checks(bench: &mut Bench) {
    const WIDTH: usize = 512;
    let buffer = bench.buffer(WIDTH);
    let tables = TensorType::ALL.map(|kind| random::tensor(kind, WIDTH, 20, &mut bench.rng));
    // No error is allowed, as each value is decoded by itself.
    bench.add("embeddings of every type".into(), 0.0, move |backend| {
        let mut observed = Observed::default();
        for (table, rows) in tables.iter().zip([3, MAX_ROWS].into_iter().cycle()) {
            let tokens = &Vec::from_iter((0..rows as u32).map(|row| row * 7 % 23));
            backend.embed(buffer, Embedded { table, tokens, scale: 1.7 })?;
            observed.rows.push(backend.read(buffer, rows)?);
        }
        Ok(observed)
    });
}
