//! Compiles every kernel for every architecture in the table, which needs no GPU.

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::compiler::{Compiler, TURING, Target, WORKER_STACK_BYTES};
use super::sources::{HeadLayout, ModuleKind, target};
use super::tiling::stored_type;
use super::translate::bucket;
use super::variant::{Mma, VARIANTS, Variant};
use crate::backend::{KvType, MAX_HEAD};
use crate::format::TensorType;
use crate::support::Monitor;

/// What compiling for one architecture gave.
pub struct Compilation {
    pub architecture: u32,
    pub variant: &'static str,
    pub modules: usize,
    /// The modules that spill registers, with the most bytes that one of their kernels spills.
    pub spills: Vec<(String, usize)>,
}

pub fn compile_everything(monitor: &dyn Monitor) -> Result<Vec<Compilation>> {
    // The portable kernels belong to no architecture, and are compiled for the oldest that every NVRTC knows.
    let architectures =
        |variant: &Variant| if variant.architectures.is_empty() { &[TURING][..] } else { variant.architectures };
    let pairs: Vec<_> = VARIANTS
        .iter()
        .flat_map(|variant| architectures(variant).iter().map(move |&number| (variant, number)))
        .collect();
    let compiler = Compiler::find(Target { arch: 70, specific: false, ptx: false }, None, monitor)?;
    let pool = rayon::ThreadPoolBuilder::new().stack_size(WORKER_STACK_BYTES).build()?;
    pool.install(|| {
        pairs.into_par_iter().map(|(variant, number)| compile_for(variant, number, &compiler, monitor)).collect()
    })
}

fn compile_for(
    variant: &'static Variant,
    architecture: u32,
    compiler: &Compiler,
    monitor: &dyn Monitor,
) -> Result<Compilation> {
    // Only the assembler knows of spills.
    let target = Target { ptx: false, ..target(variant, architecture) };
    let modules = every_module(variant);
    let compile = |module: &ModuleKind| {
        monitor.check()?;
        let (name, source) = module.source(variant);
        let compiled = compiler.compile(&name, &source, target).with_context(|| format!("{module:?} for {target}"))?;
        let spilled = spilled_bytes(&compiled.log).with_context(|| format!("no report of registers for {module:?}"))?;
        Ok((format!("{module:?}"), spilled))
    };
    let mut spills: Vec<(String, usize)> = modules.par_iter().map(compile).collect::<Result<_>>()?;
    spills.retain(|&(_, bytes)| bytes > 0);
    Ok(Compilation { architecture, variant: variant.name, modules: modules.len(), spills })
}

/// Types and heads are written once for all architectures, so every one of them is compiled only where registers are
/// scarcest: with the most rows, and with the widest heads.
fn every_module(variant: &Variant) -> Vec<ModuleKind> {
    let all_types = || TensorType::ALL.into_iter().filter(|&kind| stored_type(kind) == kind).collect();
    let row_counts = (bucket(1).ilog2()..=variant.slab_rows.ilog2()).rev().map(|power| 1 << power);
    let types = |rows| if rows >= variant.slab_rows.min(64) { all_types() } else { vec![TensorType::Q4_K] };
    let mut modules: Vec<_> = row_counts.map(|rows| ModuleKind::Matmul { rows, types: types(rows) }).collect();
    for (size, kv_type) in [(MAX_HEAD, KvType::F16), (MAX_HEAD, KvType::Q8_0), (128, KvType::F16), (64, KvType::Q8_0)] {
        let head = HeadLayout::new(size, kv_type);
        modules.extend([ModuleKind::Attention(head), ModuleKind::KvCache(head)]);
    }
    modules.extend([
        ModuleKind::DeltaNet,
        ModuleKind::DeltaTree,
        ModuleKind::Drafts,
        ModuleKind::Rows,
        ModuleKind::Select,
    ]);
    // Repacking differs only in how halves are packed, which the oldest and the newest cards cover.
    let every_repack = matches!(variant.mma, Mma::K4 | Mma::Warpgroup);
    modules.extend(
        TensorType::ALL.into_iter().filter(|&kind| every_repack || kind == TensorType::Q4_K).map(ModuleKind::Repack),
    );
    modules
}

/// Reads the assembler's report, which has "N bytes spill stores" for each kernel.
fn spilled_bytes(log: &str) -> Option<usize> {
    let counts = log.split(',').filter_map(|part| part.trim().strip_suffix(" bytes spill stores")?.parse().ok());
    counts.max()
}
