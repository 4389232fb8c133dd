//! The quick check: small cases of just the kernels that one blueprint uses.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::bench::Bench;
use super::{drafts, embeddings, experts, layers, projection, prompts, selection};
use crate::backend::{Blueprint, CacheType, Op};
use crate::format::{Tensor, TensorType};

/// All that decides which kernels a blueprint is given.
#[derive(Default, Serialize, Deserialize)]
pub struct Scope {
    /// Places in [`TensorType::ALL`].
    types: BTreeSet<usize>,
    interleaved_types: BTreeSet<usize>,
    expert_types: BTreeSet<usize>,
    /// The size of each kind of attention head, and the type of its cache.
    heads: BTreeSet<(usize, CacheType)>,
    int8: bool,
    delta_net: bool,
    selection: bool,
    rescoring_type: Option<usize>,
    draft_operations: bool,
}

impl Scope {
    pub fn of(blueprint: &Blueprint) -> Self {
        let has = |wanted: fn(&Op) -> bool| blueprint.programs.iter().flat_map(|program| &program.ops).any(wanted);
        let parts = blueprint.matrices.iter().flat_map(|matrix| &matrix.parts);
        let experts = blueprint.experts.iter().flat_map(|layer| layer.tensors().split_off(layer.router.len()));
        let place = |tensor: &Tensor| TensorType::ALL.iter().position(|&kind| kind == tensor.kind);
        let caches = blueprint.caches.iter();
        Self {
            types: parts.filter_map(place).collect(),
            interleaved_types: blueprint
                .interleaved()
                .into_iter()
                .filter_map(|id| place(&blueprint[id].parts[0]))
                .collect(),
            expert_types: experts.filter_map(place).collect(),
            heads: caches.map(|cache| (cache.head_size, blueprint[cache.sequence].kv_type)).collect(),
            int8: !blueprint.int8_matrices.is_empty(),
            delta_net: !blueprint.states.is_empty(),
            selection: has(|op| matches!(op, Op::Select)),
            rescoring_type: blueprint.programs.iter().flat_map(|program| &program.ops).find_map(|op| match *op {
                Op::Rescore { matrix } => place(&blueprint[matrix].parts[0]),
                _ => None,
            }),
            draft_operations: has(|op| matches!(op, Op::NormalizeInto { .. } | Op::Convolve(_))),
        }
    }

    /// A GPU's matmul is compiled for a blueprint's set of types, so these checks use all of that set and no other.
    pub(super) fn bench(&self) -> Bench {
        let [types, interleaved_types, expert_types] = [&self.types, &self.interleaved_types, &self.expert_types]
            .map(|places| Vec::from_iter(places.iter().filter_map(|&at| TensorType::ALL.get(at).copied())));
        let mut bench = Bench::new(types.iter().copied().min_by_key(|kind| kind.block().0));
        projection::add_quick_checks(&mut bench, &types, &interleaved_types);
        prompts::add_quick_checks(&mut bench, &types, interleaved_types.first().copied(), self.int8);
        embeddings::add_checks(&mut bench);
        experts::add_quick_checks(&mut bench, &expert_types);
        for &(size, kv_type) in &self.heads {
            layers::add_quick_attention(&mut bench, size, kv_type);
        }
        if self.delta_net {
            // A head's first result is as small as its one q·k. With a single key head, rounding can be most of that row.
            layers::delta_net(&mut bench, 4, 4, 70);
        }
        if self.selection {
            selection::add_quick_check(&mut bench);
        }
        if let Some(&kind) = self.rescoring_type.and_then(|at| TensorType::ALL.get(at)) {
            selection::add_rescoring(&mut bench, kind);
        }
        if self.draft_operations {
            drafts::add_checks(&mut bench);
        }
        bench
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::backend::Checks;
    use crate::backend::check::Suite;
    use crate::backend::cpu::{self, CpuDevice};
    use crate::support::Silent;

    /// No type makes the cases so delicate that sound kernels would fail them.
    #[test]
    fn a_model_of_any_one_type_is_checked_with_that_type_alone_and_passes() {
        let device = CpuDevice::new(1, Checks::POISONED, Arc::new(Silent));
        for (at, kind) in TensorType::ALL.into_iter().enumerate() {
            let (heads, delta_net) =
                ([(32 << (at % 4), [CacheType::Q8_0, CacheType::F16, CacheType::Q4_0][at % 3])].into(), at % 4 == 0);
            let scope = Scope {
                types: [at].into(),
                interleaved_types: (at % 3 > 0).then_some(at).into_iter().collect(),
                expert_types: [at].into(),
                heads,
                int8: at % 2 == 0,
                delta_net,
                selection: true,
                rescoring_type: (kind == TensorType::Q6_K).then_some(at),
                draft_operations: false,
            };
            let suite = Suite::quick(&scope, &CpuDevice::reference(Arc::new(Silent))).unwrap();
            assert_eq!(serde_json::json!(Scope::of(&suite.blueprint)), serde_json::json!(scope));
            for verdict in suite.run(&device, cpu::ROUNDING).unwrap() {
                assert_eq!(verdict.fault, None, "{kind:?}: {}", verdict.name);
            }
        }
    }
}
