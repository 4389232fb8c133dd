//! Compiles every kernel for every architecture in the table, which needs no GPU.

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::compiler::{Compiler, TURING, Target, WORKER_STACK_BYTES};
use super::experts::{PROMPT_GROUP_ROWS, STEP_GROUP_ROWS};
use super::extent::STEP_BUCKETS;
use super::head_layout::HeadLayout;
use super::sources::ModuleKind;
use super::tiling::every_stored_type;
use super::variant::{GEMM_ROWS, Mma, VARIANTS, Variant};
use crate::backend::{CacheType, MAX_HEAD};
use crate::format::TensorType;
use crate::support::Monitor;

/// What compiling for one architecture gave.
pub struct Compilation {
    pub architecture: u32,
    pub variant: &'static str,
    pub modules: usize,
    /// A line for each module that spills registers, or that has an instruction which the card lacks.
    pub faults: Vec<String>,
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
    let target = variant.cubin_for(architecture);
    let modules =
        Vec::from_iter(every_module(variant).into_iter().map(|module| checked_form(module, variant, architecture)));
    let compile = |module: &ModuleKind| {
        monitor.check()?;
        let (name, source) = module.source(variant);
        let compiled = compiler.compile(&name, &source, target).with_context(|| format!("{module:?} for {target}"))?;
        // A rehearsal needs the same modules. If they cannot be kept, it compiles them again.
        let _ = compiler.store.write(&compiler.key(&source, target), &compiled.image);
        let spilled = spilled_bytes(&compiled.log).with_context(|| format!("no report of registers for {module:?}"))?;
        let spills = (spilled > 0).then(|| format!("{module:?} spills {spilled} bytes"));
        let calls = calls_driver(&compiled.image).then(|| format!("{module:?} calls the driver for an instruction"));
        Ok([spills, calls])
    };
    let faults: Vec<_> = modules.par_iter().map(compile).collect::<Result<_>>()?;
    let faults = faults.into_iter().flatten().flatten().collect();
    Ok(Compilation { architecture, variant: variant.name, modules: modules.len(), faults })
}

/// The module that checks compile in place of this one, with a list of types that does not depend on any model.
///
/// Types change a matmul's registers, but neither its static shared memory nor its threads, and compiling all of them takes
/// longest by far. So that is done only where registers are scarcest, and only for a variant's first architecture.
pub fn checked_form(mut module: ModuleKind, variant: &Variant, architecture: u32) -> ModuleKind {
    let is_first = variant.architectures.first().is_none_or(|&first| first == architecture);
    let (is_scarce, types) = match &mut module {
        ModuleKind::Matmul { rows, types, .. } => (*rows == variant.slab_rows || *rows == 64, types),
        ModuleKind::Gemm { rows, types } => (*rows == GEMM_ROWS, types),
        ModuleKind::Int8 { types } => (true, types),
        ModuleKind::Experts { types, .. } => (false, types),
        _ => return module,
    };
    *types = if is_scarce && is_first { every_stored_type() } else { vec![TensorType::Q4_K, TensorType::Q6_K] };
    module
}

/// The matmuls have no types yet. Heads are written once for all architectures, so every type of cache is compiled only with
/// the widest.
fn every_module(variant: &Variant) -> Vec<ModuleKind> {
    let row_counts = STEP_BUCKETS.into_iter().rev().filter(|&rows| rows <= variant.slab_rows);
    let matmuls = row_counts
        .flat_map(|rows| [(rows, false), (rows, true)])
        .filter(|&(rows, is_gated)| !is_gated || variant.fuses_swiglu(rows));
    let mut modules =
        Vec::from_iter(matmuls.map(|(rows, is_gated)| ModuleKind::Matmul { rows, types: Vec::new(), is_gated }));
    let widest = [CacheType::F16, CacheType::Q8_0, CacheType::Q8_0_Q4_0].map(|kv_type| (MAX_HEAD, kv_type));
    for (size, kv_type) in widest.into_iter().chain([(128, CacheType::F16), (128, CacheType::Q4_0)]) {
        let head = HeadLayout::new(size, kv_type);
        modules.extend([ModuleKind::Attention(head), ModuleKind::KvCache(head)]);
    }
    modules.extend(variant.gemm_tiles().iter().map(|&rows| ModuleKind::Gemm { rows, types: Vec::new() }));
    if variant.has_gemm() {
        modules.extend([ModuleKind::Int8 { types: Vec::new() }, ModuleKind::Int8Gemm]);
    }
    modules.extend([STEP_GROUP_ROWS, PROMPT_GROUP_ROWS].map(|rows| ModuleKind::Experts { rows, types: Vec::new() }));
    modules.extend([ModuleKind::DeltaChunks, ModuleKind::Embed, ModuleKind::PromptRows, ModuleKind::Router]);
    modules.extend([ModuleKind::DeltaTree, ModuleKind::Drafts, ModuleKind::Rows, ModuleKind::Select]);
    modules.extend([TensorType::Q6_K, TensorType::F16].map(ModuleKind::Rescore));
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

/// The assembler turns some instructions that a card lacks into calls, for which the driver reserves much memory.
fn calls_driver(cubin: &[u8]) -> bool {
    const PREFIX: &[u8] = b"__cuda_syscall";
    cubin.windows(PREFIX.len()).any(|window| window == PREFIX)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::support::{Silent, dirs};

    #[test]
    fn an_rtx_50_calls_the_driver_only_for_a_copy_to_a_cluster() {
        if dirs::env_path("DRAFTREE_NVRTC").is_none() {
            return writeln!(std::io::stderr(), "SKIPPED the RTX 50's copies: DRAFTREE_NVRTC is not set").unwrap();
        }
        let variant = Variant::for_architecture(120);
        let target = variant.cubin_for(120);
        let compiler = Compiler::find(target, None, &Silent).unwrap();
        let (name, source) =
            ModuleKind::Matmul { rows: 8, types: vec![TensorType::Q8_0], is_gated: false }.source(variant);
        let calls = |source: &str| calls_driver(&compiler.compile(&name, source, target).unwrap().image);
        assert!(!calls(&source));
        assert!(calls(&source.replace("\"shared::cta\"", "\"shared::cluster\"")));
    }
}
