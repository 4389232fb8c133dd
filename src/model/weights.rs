//! Matrices and norms as a file gives them.

use crate::backend::{Blueprint, Matrix, MatrixId, Norm};
use crate::format::Tensor;

/// Tensors that take the same input, stacked.
#[derive(Clone)]
pub struct Linear {
    pub parts: Vec<Tensor>,
    pub bias: Option<Vec<f32>>,
}

impl Linear {
    pub fn install(&self, blueprint: &mut Blueprint) -> MatrixId {
        let bias = self.bias.clone().map(|bias| blueprint.add_vector(bias));
        blueprint.add_matrix(Matrix { parts: self.parts.clone(), bias })
    }

    pub fn last_rows(&self, count: usize) -> Self {
        let mut skip = self.parts.iter().map(|part| part.rows).sum::<usize>() - count;
        let bias = self.bias.as_ref().map(|bias| bias[skip..].to_vec());
        let mut parts = Vec::new();
        for part in &self.parts {
            parts.extend((skip < part.rows).then(|| part.slice_rows(skip..part.rows)));
            skip = skip.saturating_sub(part.rows);
        }
        Self { parts, bias }
    }

    pub fn bytes(&self) -> usize {
        self.parts.iter().map(Tensor::byte_count).sum()
    }
}

/// The weights of an RMS norm.
pub struct RmsNorm {
    pub weight: Vec<f32>,
    pub epsilon: f32,
}

impl RmsNorm {
    pub fn install(&self, blueprint: &mut Blueprint) -> Norm {
        Norm { weight: blueprint.add_vector(self.weight.clone()), epsilon: self.epsilon }
    }
}
