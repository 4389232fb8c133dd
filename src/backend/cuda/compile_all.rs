//! Compiles every kernel for every architecture in the table, which needs no GPU.

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::compiler::Compiler;
use super::sources::{HeadLayout, ModuleKind, target};
use super::tiling::stored_type;
use super::translate::bucket;
use super::variant::{VARIANTS, Variant};
use crate::backend::KvType;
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

pub fn compile_everything(monitor: &dyn Monitor) -> impl Iterator<Item = Result<Compilation>> {
    let pairs = VARIANTS.iter().flat_map(|variant| variant.architectures.iter().map(move |&number| (variant, number)));
    pairs.map(move |(variant, architecture)| compile_for(variant, architecture, monitor))
}

fn compile_for(variant: &'static Variant, architecture: u32, monitor: &dyn Monitor) -> Result<Compilation> {
    let target = target(variant, architecture);
    let compiler = Compiler::find(target, None, monitor)?;
    let modules = every_module(variant);
    let compile = |module: &ModuleKind| {
        monitor.check()?;
        let (name, source) = module.source(variant);
        let compiled = compiler.compile(&name, &source, target).with_context(|| format!("{module:?} for {target}"))?;
        Ok((format!("{module:?}"), spilled_bytes(&compiled.log)))
    };
    // NVRTC recurses deeply.
    let pool = rayon::ThreadPoolBuilder::new().stack_size(32 << 20).build()?;
    let mut spills: Vec<(String, usize)> = pool.install(|| modules.par_iter().map(compile).collect::<Result<_>>())?;
    spills.retain(|&(_, bytes)| bytes > 0);
    Ok(Compilation { architecture, variant: variant.name, modules: modules.len(), spills })
}

fn every_module(variant: &Variant) -> Vec<ModuleKind> {
    let types: Vec<_> = TensorType::ALL.into_iter().filter(|&kind| stored_type(kind) == kind).collect();
    let row_counts = (bucket(1).ilog2()..=variant.slab_rows.ilog2()).map(|power| 1 << power);
    let mut modules = vec![ModuleKind::DeltaNet, ModuleKind::Drafts, ModuleKind::Rows, ModuleKind::Select];
    modules.extend(row_counts.map(|rows| ModuleKind::Matmul { rows, types: types.clone() }));
    modules.extend(TensorType::ALL.map(ModuleKind::Repack));
    for head in
        [64, 128, 256].into_iter().flat_map(|size| [KvType::F16, KvType::Q8_0].map(|kind| HeadLayout::new(size, kind)))
    {
        modules.extend([ModuleKind::Attention(head), ModuleKind::KvCache(head)]);
    }
    modules
}

/// Reads the assembler's report, which has "N bytes spill stores" for each kernel.
fn spilled_bytes(log: &str) -> usize {
    let counts = log.split(',').filter_map(|part| part.trim().strip_suffix(" bytes spill stores")?.parse().ok());
    counts.max().unwrap_or(0)
}
