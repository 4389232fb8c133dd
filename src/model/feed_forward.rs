//! The second half of a layer: one SwiGLU network, or a router and its experts.

use anyhow::Result;

use super::architecture::Architecture;
use super::source::Source;
use super::weights::{Linear, RmsNorm};
use crate::backend::{Blueprint, BufferId, Expert, ExpertLayer, ExpertStack, MAX_EXPERTS, MAX_USED_EXPERTS, Op};
use crate::format::{Tensor, TensorType};

pub struct FeedForward {
    pub norm: RmsNorm,
    pub network: Network,
}

pub enum Network {
    /// `input` is gate | up.
    Dense {
        input: Linear,
        output: Linear,
    },
    Experts(Box<ExpertLayer>),
}

impl FeedForward {
    pub fn read(source: &Source<'_>, layer: usize, width: usize) -> Result<Self> {
        let name = |stem: &str| format!("blk.{layer}.{stem}");
        let norm = if source.has(&name("post_attention_norm.weight")) { "post_attention_norm" } else { "ffn_norm" };
        let network = if Architecture::of_layers(source.file.architecture()).experts {
            Network::Experts(Box::new(read_experts(source, layer, width)?))
        } else {
            let inner = source.width("feed_forward_length", layer)?;
            Network::Dense {
                input: source.linear(width, &[(name("ffn_gate"), inner), (name("ffn_up"), inner)])?,
                output: source.linear(inner, &[(name("ffn_down"), width)])?,
            }
        };
        Ok(Self { norm: source.rms_norm(&name(norm), width)?, network })
    }

    pub fn experts(&self) -> Option<&ExpertLayer> {
        if let Network::Experts(experts) = &self.network { Some(experts) } else { None }
    }

    pub fn tensors(&self) -> Vec<&Tensor> {
        match &self.network {
            Network::Dense { input, output } => input.parts.iter().chain(&output.parts).collect(),
            Network::Experts(experts) => experts.tensors(),
        }
    }

    pub fn install(&self, blueprint: &mut Blueprint, stream: BufferId) -> Vec<Op> {
        let norm = self.norm.install(blueprint);
        let mut ops = match &self.network {
            Network::Dense { input, output } => vec![
                Op::Normalize { from: stream, norm },
                Op::Project { matrix: input.install(blueprint) },
                Op::SwiGlu,
                Op::Project { matrix: output.install(blueprint) },
            ],
            Network::Experts(experts) => {
                vec![Op::Experts { from: stream, norm, experts: blueprint.add_experts((**experts).clone()) }]
            }
        };
        ops.push(Op::Add { to: stream });
        ops
    }
}

fn read_experts(source: &Source<'_>, layer: usize, width: usize) -> Result<ExpertLayer> {
    let name = |stem: &str| format!("blk.{layer}.{stem}.weight");
    let matrix = |stem, columns, rows| source.matrix(&name(stem), columns, rows);
    let count = source.count("expert_count", None, 1..=MAX_EXPERTS)?;
    let used = source.count("expert_used_count", None, 1..=count.min(MAX_USED_EXPERTS))?;
    let inner = source.width(own_or_common(source, "expert_feed_forward_length")?, layer)?;
    let input = if source.has(&name("ffn_gate_up_exps")) {
        ExpertStack::Fused(matrix("ffn_gate_up_exps", width, count * 2 * inner)?)
    } else {
        let (gate, up) = (matrix("ffn_gate_exps", width, count * inner)?, matrix("ffn_up_exps", width, count * inner)?);
        ExpertStack::Split { gate, up }
    };
    let mut router = vec![matrix("ffn_gate_inp", width, count)?];
    let mut shared = None;
    // Qwen3.5 always has a shared expert, and weighs it by a gate. Granite may have one, and adds it as it is.
    let is_gated = Architecture::of_layers(source.file.architecture()).hybrid;
    if is_gated || source.has(&name("ffn_down_shexp")) {
        let inner = source.width(own_or_common(source, "expert_shared_feed_forward_length")?, layer)?;
        let (gate, up) = (matrix("ffn_gate_shexp", width, inner)?, matrix("ffn_up_shexp", width, inner)?);
        shared = Some(Expert { gate, up, down: matrix("ffn_down_shexp", inner, width)? });
        router.extend(is_gated.then(|| matrix("ffn_gate_inp_shexp", width, 1)).transpose()?);
    }
    let router = router.into_iter().map(unquantised).collect();
    Ok(ExpertLayer { router, used, input, down: matrix("ffn_down_exps", inner, count * width)?, shared })
}

/// The key that gives a width: its own, or else that of the dense block.
fn own_or_common<'k>(source: &Source<'_>, own: &'k str) -> Result<&'k str> {
    Ok(if source.get::<usize>(own)?.is_some_and(|width| width > 0) { own } else { "feed_forward_length" })
}

/// The CPU would round the input of a quantised router to 8 bits, and so choose other experts more often.
fn unquantised(tensor: Tensor) -> Tensor {
    if tensor.kind.block().0 == 1 {
        return tensor;
    }
    Tensor::from_bytes(&tensor.name, TensorType::F32, tensor.columns, TensorType::F32.encode(&tensor.to_f32()))
}
