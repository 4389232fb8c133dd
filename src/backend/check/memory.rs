//! Checks that a device's count of its memory is right for every type, and returns to zero.

use anyhow::Result;
use rand::{SeedableRng, rngs::StdRng};

use super::bench::Verdict;
use super::random;
use crate::backend::{Blueprint, Device, Matrix};
use crate::format::TensorType;

const COLUMNS: usize = 2048;
const ROWS: usize = 1024;
/// What repacking, a matrix's tables and the codebooks may add to the bytes in the file.
const MOST_GROWTH: f64 = 1.25;

pub fn check_memory(device: &dyn Device) -> Result<Verdict> {
    let mut rng = StdRng::seed_from_u64(0);
    let mut faults = Vec::new();
    for kind in TensorType::ALL {
        let mut blueprint = Blueprint::default();
        blueprint.add_matrix(Matrix { parts: vec![random::tensor(kind, COLUMNS, ROWS, &mut rng)], bias: None });
        let planned = device.footprint(&blueprint)?;
        let backend = device.load(blueprint)?;
        let meter = backend.meter().clone();
        let held = meter.held_bytes();
        drop(backend);

        // By the format's own table of blocks. A GPU narrows F32 to half its size.
        let (values, bytes) = kind.block();
        let share = planned.weights as f64 / (ROWS * COLUMNS / values * bytes) as f64;
        let least = if kind == TensorType::F32 { 0.5 } else { 0.9 };
        if held != planned.total() || meter.held_bytes() != 0 || !(least..MOST_GROWTH).contains(&share) {
            faults.push(format!(
                "{kind:?}: {} bytes planned, {held} held and {} left, with weights of {share:.2} times the file's",
                planned.total(),
                meter.held_bytes()
            ));
        }
    }
    let name = format!("memory of {} types is as planned, and returns to zero", TensorType::ALL.len());
    Ok(Verdict { name, error: 0.0, fault: (!faults.is_empty()).then(|| faults.join("; ")) })
}
