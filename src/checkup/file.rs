//! What can be seen to be wrong with a model without running it.

use super::Check;
use crate::format::Tensor;
use crate::model::{Layer, Mixer, Model};

/// No trained matrix has so many zero bytes in a row, but a download that skipped a piece has.
const HOLE_BYTES: usize = 1 << 20;

pub fn check(model: &Model) -> Check {
    let matrices: Vec<&Tensor> = model.layers.iter().flat_map(Layer::tensors).collect();
    // The rows at the end of a vocabulary are often padding, so there only a whole matrix of zeros counts.
    let ends = model.output.parts.iter().chain([&model.embedding]);
    let blank =
        matrices.iter().copied().chain(ends).find(|tensor| is_blank(tensor)).map(|tensor| (tensor, "all zeros"));
    let holed = || matrices.iter().find(|tensor| has_hole(tensor)).map(|&tensor| (tensor, "zeros for a MiB or more"));
    if let Some((tensor, fault)) = blank.or_else(holed) {
        let cause = "the file is damaged, as by a download that was cut or a bad disk; get it again";
        return Check::new("file", format!("the matrix {} is {fault}", tensor.name), Some(cause));
    }
    // Every published model of our architectures turns a quarter of each head if it is a hybrid, and else all of it.
    let is_hybrid = model.layers.iter().any(|layer| matches!(layer.mixer, Mixer::DeltaNet(_)));
    let (turned, head) = (model.rotation.dimensions(), model.rotation.head_size);
    let usual = if is_hybrid { head / 4 } else { head };
    if turned != usual {
        let finding =
            format!("RoPE turns {turned} of a head's {head} dimensions, where {} turns {usual}", model.architecture);
        let cause =
            "rope.dimension_count in the file is wrong, as some converters write it; get the file from another source";
        return Check::new("file", finding, Some(cause));
    }
    Check::new("file", "no matrix is blank, and RoPE turns the dimensions that it should".to_owned(), None)
}

/// The weights that a pass over one token multiplies by.
pub fn active_parameters(model: &Model) -> f64 {
    let tensors = model.layers.iter().flat_map(Layer::tensors).chain(&model.output.parts);
    let all: usize = tensors.map(|tensor| tensor.rows * tensor.columns).sum();
    all as f64 * model.pass_bytes() as f64 / model.weight_bytes() as f64
}

/// Zero bytes are not zero values in every type, and the reverse. A sound matrix is seen through in its first row.
fn is_blank(tensor: &Tensor) -> bool {
    let mut values = vec![0.0; tensor.columns];
    (0..tensor.rows).all(|row| {
        tensor.decode_row(row, &mut values);
        values.iter().all(|&value| value == 0.0)
    })
}

fn has_hole(tensor: &Tensor) -> bool {
    tensor.bytes().chunks_exact(HOLE_BYTES).any(|piece| piece.iter().all(|&byte| byte == 0))
}
