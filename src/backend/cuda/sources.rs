//! The kernels' source text, and the modules that are compiled from it.

use std::collections::HashSet;
use std::fmt::Write;

use super::arguments::layout_assertions;
use super::attention::AttentionShape;
use super::head_layout::HeadLayout;
use super::inputs::EMBEDDING_TYPES;
use super::tiling::fits_int8;
use super::variant::{GEMM_ROWS, Mma, Variant};
use crate::format::TensorType;

macro_rules! files {
    ($($path:literal),* $(,)?) => {
        [$(($path, include_str!(concat!("../../../kernels/", $path)))),*]
    };
}

const FILES: &[(&str, &str)] = &files![
    "attention.cu",
    "delta_chunks.cu",
    "delta_tree.cu",
    "drafts.cu",
    "embed.cu",
    "experts.cu",
    "gemm.cu",
    "int8.cu",
    "kv_cache.cu",
    "matmul.cu",
    "prompt_rows.cu",
    "repack.cu",
    "rescore.cu",
    "router.cu",
    "rows.cu",
    "select.cu",
    "attention/fetch.cuh",
    "attention/producer.cuh",
    "attention/shared.cuh",
    "attention/softmax.cuh",
    "attention/tail.cuh",
    "attention/tiles.cuh",
    "common/base.cuh",
    "common/choices.cuh",
    "common/delta.cuh",
    "common/gumbel.cuh",
    "common/kv_cache.cuh",
    "common/mma.cuh",
    "common/panel.cuh",
    "common/pass.cuh",
    "common/ptx.cuh",
    "common/registers.cuh",
    "common/relay.cuh",
    "common/ring.cuh",
    "common/rotation.cuh",
    "common/routing.cuh",
    "common/strip.cuh",
    "common/swiglu.cuh",
    "delta/batch.cuh",
    "delta/node.cuh",
    "delta/share.cuh",
    "delta/walk.cuh",
    "delta/wide.cuh",
    "gemm/epilogue.cuh",
    "gemm/schedule.cuh",
    "gemm/warpgroups.cuh",
    "gemm/warps.cuh",
    "int8/few.cuh",
    "int8/rounding.cuh",
    "int8/slab.cuh",
    "int8/turns.cuh",
    "int8/warpgroups.cuh",
    "int8/warps.cuh",
    "matmul/expand.cuh",
    "matmul/gated.cuh",
    "matmul/producer.cuh",
    "matmul/span.cuh",
    "matmul/store.cuh",
    "matmul/stream.cuh",
    "matmul/sums.cuh",
    "weights/k.cuh",
    "weights/lattice.cuh",
    "weights/record.cuh",
    "weights/short.cuh",
];

/// One source file with one set of constants. Only those that a blueprint uses are compiled.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ModuleKind {
    Attention(HeadLayout),
    DeltaChunks,
    DeltaTree,
    Drafts,
    Embed,
    Experts { rows: usize, types: Vec<TensorType> },
    Gemm { rows: usize, types: Vec<TensorType> },
    Int8 { types: Vec<TensorType> },
    Int8Gemm,
    KvCache(HeadLayout),
    Matmul { rows: usize, types: Vec<TensorType>, is_gated: bool },
    PromptRows,
    Repack(TensorType),
    Rescore(TensorType),
    Router,
    Rows,
    Select,
}

impl ModuleKind {
    /// A name for messages, and the whole text to compile.
    pub fn source(&self, variant: &Variant) -> (String, String) {
        let head = |&HeadLayout { width, kv_type }: &HeadLayout| {
            vec![
                format!("WIDTH {width}"),
                format!("KEY_BITS {}", kv_type.keys.bits()),
                format!("VALUE_BITS {}", kv_type.values.bits()),
                format!("IS_ROTATED {}", kv_type.is_rotated()),
            ]
        };
        let matmul = |rows: usize, types: &[TensorType]| {
            let case =
                |&kind: &TensorType| format!("X({}, {kind:?}, {:?})", kind as u32, kind.codebook()).replace("..", ", ");
            let cases: Vec<_> = types.iter().map(case).collect();
            vec![format!("ROWS {rows}"), format!("EACH_TYPE(X) {}", cases.join(" "))]
        };
        let gemm = |rows, types: &[TensorType], is_int8| {
            [matmul(rows, types), vec![format!("INT8 {}", u8::from(is_int8))]].concat()
        };
        let (file, mut constants) = match self {
            Self::Attention(layout) => {
                let AttentionShape { tile, consumer_warps, .. } = AttentionShape::new(variant, *layout);
                let shape = vec![format!("TILE {tile}"), format!("QUERY_WARPS {consumer_warps}")];
                ("attention.cu", [head(layout), shape].concat())
            }
            Self::DeltaChunks => ("delta_chunks.cu", vec![format!("STAGES {}", variant.scan_stages())]),
            Self::DeltaTree => ("delta_tree.cu", vec![]),
            Self::Drafts => ("drafts.cu", vec![]),
            Self::Embed => {
                let cases = EMBEDDING_TYPES.map(|kind| format!("X({}, {kind:?})", kind as u32));
                ("embed.cu", vec![format!("EACH_TYPE(X) {}", cases.join(" "))])
            }
            Self::Experts { rows, types } => (
                "experts.cu",
                [matmul(*rows, types), vec![format!("EXPERT_BLOCKS {}", variant.expert_blocks(*rows))]].concat(),
            ),
            Self::Router => ("router.cu", vec![]),
            Self::KvCache(layout) => ("kv_cache.cu", head(layout)),
            Self::Gemm { rows, types } => ("gemm.cu", gemm(*rows, types, false)),
            Self::Int8 { types } => {
                let narrow = Vec::from_iter(types.iter().copied().filter(|&kind| fits_int8(kind)));
                ("int8.cu", gemm(GEMM_ROWS, &narrow, true))
            }
            Self::Int8Gemm => ("gemm.cu", gemm(GEMM_ROWS, &[], true)),
            Self::Matmul { rows, types, is_gated } => {
                ("matmul.cu", [matmul(*rows, types), vec![format!("IS_GATED {}", u8::from(*is_gated))]].concat())
            }
            Self::PromptRows => ("prompt_rows.cu", vec![]),
            Self::Repack(kind) => ("repack.cu", vec![format!("TYPE {kind:?}")]),
            Self::Rescore(kind) => ("rescore.cu", vec![format!("TYPE {kind:?}")]),
            Self::Rows => ("rows.cu", vec![]),
            Self::Select => ("select.cu", vec![]),
        };
        // The experts' warps have work of their own, so they cannot multiply as a warpgroup.
        let mma = if matches!(self, Self::Experts { .. }) { variant.mma.min(Mma::K16) } else { variant.mma };
        constants.extend([
            format!("MMA_KIND {}", mma as u32),
            format!("COPY_KIND {}", variant.copying as u32),
            format!("EARLY_LAUNCH {}", u8::from(variant.early_launch)),
            format!("HALF_SUMS {}", u8::from(variant.half_sums)),
            format!("SLAB_ROWS {}", variant.slab_rows),
        ]);
        let mut text: String = constants.iter().flat_map(|constant| ["#define ", constant, "\n"]).collect();
        append(file, &mut HashSet::new(), &mut text);
        (file.to_owned(), text)
    }
}

/// Appends a file with its includes written out, each once, so that the text alone keys the kernel cache.
fn append(path: &'static str, included: &mut HashSet<&'static str>, text: &mut String) {
    if !included.insert(path) {
        return;
    }
    let (_, content) = FILES.iter().find(|(known, _)| *known == path).expect("every include is listed in FILES");
    let _ = writeln!(text, "#line 1 \"{path}\"");
    for (index, line) in content.lines().enumerate() {
        if let Some(quoted) = line.strip_prefix("#include ") {
            append(quoted.trim_matches('"'), included, text);
            let _ = writeln!(text, "#line {} \"{path}\"", index + 2);
        } else if let Some(name) = line.strip_prefix("MIRRORED(") {
            let _ = writeln!(text, "{}", layout_assertions(name.trim_end_matches(");")));
        } else {
            text.extend([line, "\n"]);
        }
    }
}
