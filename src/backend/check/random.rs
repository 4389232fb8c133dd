//! Random weights and inputs.

use half::{bf16, f16};
use rand::Rng;

use super::Bench;
use crate::backend::{
    Buffer, BufferId, MAX_ROWS, Matrix, MatrixId, Norm, Op, Program, ProgramId, ProgramKind, VectorId,
};
use crate::format::{Tensor, TensorType};

/// Values with a mean of zero and a variance of one.
pub fn values(count: usize, rng: &mut impl Rng) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-1.732..1.732)).collect()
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
            TensorType::F16 => set_half(0, weight),
            TensorType::Q8_0 => set_half(0, weight / 74.0),
            TensorType::Q6_K => set_half(208, weight / 1370.0),
            TensorType::Q4_K | TensorType::Q5_K => {
                let middle = if kind == TensorType::Q4_K { 7.5 } else { 15.5 };
                set_half(0, weight.abs() / (35.0 * middle));
                set_half(2, weight.abs() / 35.0);
            }
        }
    }
    Tensor::from_bytes("random", kind, columns, bytes)
}

impl Bench {
    pub(super) fn matrix(&mut self, inputs: usize, parts: &[(TensorType, usize)], biased: bool) -> MatrixId {
        let outputs = parts.iter().map(|part| part.1).sum();
        let parts = parts.iter().map(|&(kind, rows)| tensor(kind, inputs, rows, &mut self.rng)).collect();
        let bias = biased.then(|| self.vector(outputs, 0.0, 0.3));
        self.blueprint.add_matrix(Matrix { parts, bias })
    }

    pub(super) fn vector(&mut self, length: usize, mean: f32, spread: f32) -> VectorId {
        self.blueprint
            .add_vector(values(length, &mut self.rng).into_iter().map(|value| mean + spread * value).collect())
    }

    pub(super) fn norm(&mut self, length: usize) -> Norm {
        Norm { weight: self.vector(length, 1.0, 0.2), epsilon: 1e-6 }
    }

    pub(super) fn buffer(&mut self, width: usize) -> BufferId {
        self.blueprint.add_buffer(Buffer { rows: MAX_ROWS, width })
    }

    pub(super) fn program(&mut self, kind: ProgramKind, rows: usize, ops: &[Op]) -> ProgramId {
        self.blueprint.add_program(Program { kind, rows, ops: ops.to_vec() })
    }
}
