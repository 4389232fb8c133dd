//! Qwen3.5's MTP head: the block after the target's last layer, in the target's file or in a side file.

use anyhow::Result;

use crate::backend::Pairing;
use crate::draft::output::Output;
use crate::format::{Gguf, Tensor, quoted};
use crate::model::{Layer, Linear, Mixer, Model, RmsNorm, Rotation, SelfAttention, Source};

const FUSE: &str = "nextn.eh_proj";

pub struct Head {
    /// The target's last layer.
    pub taps: [usize; 1],
    pub embedding_norm: RmsNorm,
    pub state_norm: RmsNorm,
    /// From `[embedding | state]` to the stream.
    pub fuse: Linear,
    pub rotation: Rotation,
    pub layer: Layer,
    /// These three are the target's, unless the head has its own. A side file's copies of the target's are left unread.
    pub own_norm: Option<RmsNorm>,
    pub output: Output,
    pub embedding: Tensor,
}

impl Head {
    /// The tensors decide, since fine-tunes often declare a block that they have dropped.
    pub fn is_in(file: &Gguf, target: &Model) -> bool {
        file.tensor(&format!("blk.{}.{FUSE}.weight", target.layers.len())).is_some()
    }

    pub fn read(source: &Source<'_>, target: &Model) -> Result<Self> {
        let (block, width, vocabulary) = (target.layers.len(), target.width, target.vocabulary());
        check_fit(source, target)?;
        let name = |stem: &str| format!("blk.{block}.{stem}");
        let own = |stem: &str| source.has(&name(&format!("{stem}.weight"))).then(|| name(stem));
        let rotation = Rotation::read(source, width, Pairing::Halves)?;
        let attention = SelfAttention::read(source, block, width, rotation.head_size)?;
        let embedding = own("nextn.embed_tokens").map(|stem| source.matrix(&(stem + ".weight"), width, vocabulary));
        let output = own("nextn.shared_head_head").map(|stem| source.linear(width, &[(stem, vocabulary)]));
        let head = Self {
            taps: [block - 1],
            embedding_norm: source.rms_norm(&name("nextn.enorm"), width)?,
            state_norm: source.rms_norm(&name("nextn.hnorm"), width)?,
            fuse: source.linear(2 * width, &[(name(FUSE), width)])?,
            rotation,
            layer: Layer::read(source, block, width, Mixer::Attention(attention))?,
            own_norm: own("nextn.shared_head_norm").map(|stem| source.rms_norm(&stem, width)).transpose()?,
            output: Output::read(source, output.transpose()?)?,
            embedding: embedding.transpose()?.unwrap_or_else(|| target.embedding.clone()),
        };
        source.finish(|tensor| !tensor.starts_with(&name("")))?;
        Ok(head)
    }

    pub fn describe(&self) -> String {
        format!("mtp, {}, width {}", Layer::describe(std::slice::from_ref(&self.layer)), self.embedding.columns)
    }
}

fn check_fit(source: &Source<'_>, target: &Model) -> Result<()> {
    let (architecture, width) = (source.file.architecture(), source.width("embedding_length", 0)?);
    let cause = if !matches!(architecture, "qwen35" | "qwen35moe") || target.architecture != architecture {
        let (head, target) = (quoted(architecture), &target.architecture);
        format!("MTP is supported only for qwen35 and qwen35moe, but this head is {head} and the target is {target}")
    } else if width != target.width {
        format!("this MTP head is for a target of width {width}, but the target's width is {}", target.width)
    } else if !Head::is_in(source.file, target) {
        format!("this MTP head is for another target: it has no tensor blk.{}.{FUSE}.weight", target.layers.len())
    } else {
        return Ok(());
    };
    Err(source.refusal(cause))
}
