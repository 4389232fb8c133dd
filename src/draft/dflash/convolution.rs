//! DFlash2's convolutions over the rows of a block, which wrap each attention and each feed-forward block.

use anyhow::Result;

use crate::backend::{Blueprint, Buffer, BufferId, Convolution, Op};
use crate::model::{Linear, Source};

const MAX_TAPS: usize = 16;

/// The convolution before one sublayer, and the one after it.
pub struct Wrapper {
    /// By side, tap and column.
    base: Vec<f32>,
    /// From the normed stream to what is added to the base, by side, tap and group of columns.
    dynamic: Linear,
    group: usize,
}

/// What all wrappers work in.
#[derive(Clone, Copy)]
pub struct Buffers {
    input: BufferId,
    output: BufferId,
    dynamic: BufferId,
}

impl Wrapper {
    /// Two for each layer, in the order in which they run.
    pub fn read_all(source: &Source<'_>, layers: usize, width: usize) -> Result<Vec<Self>> {
        let taps = source.count("conv_kernel_size", Some(2), 1..=MAX_TAPS)?;
        let group = source.whole_units("conv_group_size", source.count("conv_group_size", Some(16), 1..=width)?)?;
        if !width.is_multiple_of(2 * group) {
            let cause = format!("conv_group_size is {group}, but a width of {width} is no even number of such groups");
            return Err(source.refusal(cause));
        }
        let read = |stem: String| {
            let joint = if source.has(&format!("{stem}.base")) { '.' } else { '_' };
            let base = source.matrix(&format!("{stem}{joint}base"), width, 2 * taps)?.to_f32();
            let dynamic = source.linear(width, &[(format!("{stem}{joint}proj"), 2 * taps * width / group)])?;
            Ok(Self { base, dynamic, group })
        };
        (0..layers).flat_map(|layer| ["attn", "ffn"].map(|kind| format!("blk.{layer}.{kind}_conv"))).map(read).collect()
    }

    pub fn add_buffers(&self, stream: BufferId, blueprint: &mut Blueprint) -> Buffers {
        let Buffer { rows, width } = blueprint[stream];
        let [input, output, dynamic] =
            [width, width, self.base.len() / self.group].map(|width| blueprint.add_buffer(Buffer { rows, width }));
        Buffers { input, output, dynamic }
    }

    /// Rewrites a sublayer, whose first operation norms the stream and whose last adds to it.
    pub fn wrap(&self, sublayer: &[Op], buffers: Buffers, blueprint: &mut Blueprint) -> Vec<Op> {
        let [Op::Normalize { from: stream, norm }, ref inner @ .., Op::Add { .. }] = *sublayer else {
            unreachable!("not a sublayer: {sublayer:?}")
        };
        let (Buffers { input, output, dynamic }, group) = (buffers, self.group);
        let (first, second) = self.base.split_at(self.base.len() / 2);
        let mut convolve = |base: &[f32], column, to, add| {
            let base = blueprint.add_vector(base.to_vec());
            Op::Convolve(Convolution { from: input, to, add, base, dynamic, column, group })
        };
        let (before, after) = (convolve(first, 0, output, false), convolve(second, first.len() / group, stream, true));
        let enter = [
            Op::NormalizeInto { from: stream, norm, to: input, column: 0 },
            Op::Load { from: input },
            Op::Project { matrix: self.dynamic.install(blueprint) },
            Op::Store { to: dynamic },
            before,
            Op::Load { from: output },
        ];
        [&enter, inner, &[Op::Store { to: input }, after]].concat()
    }
}
