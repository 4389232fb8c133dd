//! What a check is made of, and the blueprint that all checks share.

use anyhow::Result;
use rand::{SeedableRng, rngs::StdRng};

use super::random;
use crate::backend::{
    Backend, Blueprint, Buffer, BufferId, MAX_ROWS, Matrix, MatrixId, Norm, Op, Program, ProgramId, ProgramKind,
    VectorId,
};
use crate::format::TensorType;

pub struct Verdict {
    pub name: String,
    /// The largest ‖row − reference‖ / ‖reference‖.
    pub error: f64,
    /// What is wrong, if anything is.
    pub fault: Option<String>,
}

/// What a back end gave for one check.
#[derive(Default)]
pub struct Observed {
    /// Compared with the reference's one by one, by relative error.
    pub rows: Vec<Vec<f32>>,
    /// Must equal the reference's.
    pub tokens: Vec<u32>,
    /// Rows whose bits changed with the other rows of their pass.
    pub inexact_rows: usize,
}

impl Observed {
    pub fn expect_same_bits(&mut self, first: &[f32], second: &[f32]) {
        self.inexact_rows +=
            usize::from(bytemuck::cast_slice::<_, u32>(first) != bytemuck::cast_slice::<_, u32>(second));
    }
}

pub type Experiment = Box<dyn Fn(&mut dyn Backend) -> Result<Observed>>;

pub struct Check {
    pub name: String,
    /// The error allowed, in units of one matmul's rounding.
    pub slack: f64,
    pub experiment: Experiment,
}

/// The blueprint under construction, and the checks that use it.
pub struct Bench {
    pub blueprint: Blueprint,
    pub checks: Vec<Check>,
    pub rng: StdRng,
    /// If set, the type of every matrix that is not itself under test.
    pub filler: Option<TensorType>,
}

impl Bench {
    pub fn new(filler: Option<TensorType>) -> Self {
        Self { blueprint: Blueprint::default(), checks: Vec::new(), rng: StdRng::seed_from_u64(2026), filler }
    }

    /// The type for such a matrix, which a check would like to be `wanted`.
    pub fn filler(&self, wanted: TensorType) -> TensorType {
        self.filler.unwrap_or(wanted)
    }

    /// The least width from `wanted` on that such a matrix can take as its input.
    pub fn width(&self, wanted: usize) -> usize {
        wanted.next_multiple_of(self.filler.map_or(1, |kind| kind.block().0))
    }

    pub fn add(
        &mut self,
        name: String,
        slack: f64,
        experiment: impl Fn(&mut dyn Backend) -> Result<Observed> + 'static,
    ) {
        self.checks.push(Check { name, slack, experiment: Box::new(experiment) });
    }

    pub fn matrix(&mut self, inputs: usize, parts: &[(TensorType, usize)], biased: bool) -> MatrixId {
        let outputs = parts.iter().map(|part| part.1).sum();
        let parts = parts.iter().map(|&(kind, rows)| random::tensor(kind, inputs, rows, &mut self.rng)).collect();
        let bias = biased.then(|| self.vector(outputs, 0.0, 0.3));
        self.blueprint.add_matrix(Matrix { parts, bias })
    }

    pub fn vector(&mut self, length: usize, mean: f32, spread: f32) -> VectorId {
        self.blueprint
            .add_vector(random::values(length, &mut self.rng).into_iter().map(|value| mean + spread * value).collect())
    }

    pub fn norm(&mut self, length: usize) -> Norm {
        Norm { weight: self.vector(length, 1.0, 0.2), epsilon: 1e-6 }
    }

    pub fn buffer(&mut self, width: usize) -> BufferId {
        self.blueprint.add_buffer(Buffer { rows: MAX_ROWS, width })
    }

    pub fn program(&mut self, kind: ProgramKind, rows: usize, ops: &[Op]) -> ProgramId {
        self.blueprint.add_program(Program { kind, rows, ops: ops.to_vec() })
    }
}
