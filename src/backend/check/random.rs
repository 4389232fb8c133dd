//! Random weights and inputs.

use half::{bf16, f16};
use rand::Rng;

use crate::format::{Tensor, TensorType};

/// Values with a mean of zero and a variance of one.
pub fn values(count: usize, rng: &mut impl Rng) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-1.732..1.732)).collect()
}

/// Where a block keeps its scale, the size of a typical weight under a scale of one, and the minimum that centres it.
fn scale_fields(kind: TensorType) -> (usize, f32, Option<f32>) {
    use TensorType::*;
    match kind {
        F32 | F16 | BF16 | MXFP4 | IQ1_M => (0, 1.0, None),
        Q4_0 | Q5_0 | IQ1_S => (0, 7.0, None),
        Q8_0 | IQ4_NL => (0, 74.0, None),
        IQ2_XXS | IQ2_XS | IQ2_S => (0, 50.0, None),
        IQ3_XXS | IQ3_S => (0, 200.0, None),
        IQ4_XS => (0, 1370.0, None),
        Q3_K => (108, 43.0, None),
        Q6_K => (208, 1370.0, None),
        Q4_1 => (0, 7.5, Some(-1.0)),
        Q5_1 => (0, 15.5, Some(-1.0)),
        Q2_K => (80, 13.0, Some(1.0 / 8.7)),
        Q4_K => (0, 262.0, Some(1.0 / 35.0)),
        Q5_K => (0, 542.0, Some(1.0 / 35.0)),
    }
}

/// A tensor that roughly keeps the size of its input. Quantised blocks are random bytes under a sensible scale.
pub fn tensor(kind: TensorType, columns: usize, rows: usize, rng: &mut impl Rng) -> Tensor {
    let mut bytes = vec![0; rows * kind.bytes(columns)];
    rng.fill(&mut bytes[..]);
    let size = 1.732 / (columns as f32).sqrt();
    for block in bytes.chunks_exact_mut(kind.block().1) {
        let weight = size * rng.random_range(-1.0..1.0);
        let mut set_half =
            |at: usize, value: f32| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
        match kind {
            TensorType::F32 => block.copy_from_slice(&weight.to_le_bytes()),
            TensorType::BF16 => block.copy_from_slice(&bf16::from_f32(weight).to_le_bytes()),
            TensorType::MXFP4 => block[0] = (126.0 + weight.abs().max(1e-6).log2()) as u8,
            TensorType::IQ1_M => {
                let bits = f16::from_f32(weight / 7.0).to_bits();
                (0..4).for_each(|at| block[49 + 2 * at] = block[49 + 2 * at] & 15 | ((bits >> (4 * at)) as u8) << 4);
            }
            _ => match scale_fields(kind) {
                (at, typical, None) => set_half(at, weight / typical),
                (at, typical, Some(minimum)) => {
                    set_half(at, weight / typical);
                    set_half(at + 2, weight * minimum);
                }
            },
        }
    }
    Tensor::from_bytes("random", kind, columns, bytes)
}
