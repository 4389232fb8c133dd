//! The structs that the host shares with kernels.
//!
//! Each has a twin of the same name in `kernels/`, followed by `MIRRORED(Name);`. That line is compiled as assertions of
//! the size and offsets found here, and `Pod` asserts that there is no hidden padding on this side.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};

use super::driver::Address;
use crate::backend::{MAX_EXPERTS, MAX_ROWS};

struct StructLayout {
    name: &'static str,
    bytes: usize,
    /// Names and offsets. A field named `padding` stands for what C++ adds by itself.
    fields: &'static [(&'static str, usize)],
}

macro_rules! mirrored {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $kind:ty),* $(,)? })*) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
            pub struct $name {
                $(pub $field: $kind,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    Self::zeroed()
                }
            }
        )*

        const LAYOUTS: &[StructLayout] = &[$(StructLayout {
            name: stringify!($name),
            bytes: size_of::<$name>(),
            fields: &[$((stringify!($field), offset_of!($name, $field))),*],
        }),*];
    };
}

mirrored! {
    Frame { pass: Address, stamp: Address }
    Pass { rows: u32, top: u32, owners: [u8; MAX_ROWS], sources: [u16; MAX_ROWS], noise: [u64; MAX_ROWS] }
    Member {
        start: u32, rows: u32, first_row: u32, first_node: u32, slot: u32, log_offset: u32, first_chunk: u32,
        rule: u32, top_k: u32, temperature: f32, top_p: f32, min_p: f32, step_count: u32, mask_stride: u32,
        pages_at: u32, depths_at: u32, parents_at: u32, mask_at: u32, steps_at: u32,
    }
    RowRange { first: u32, count: u32 }
    Operand { data: Address, squares: Address, chunks: u32, width: u32, epsilon: f32, padding: u32 }
    Product { data: Address, bias: Address, slice_stride: u64, slices: u32, pitch: u32 }
    Weights { records: Address, row_scales: Address, spans: Address, spans_per_block: u32, blocks: u32 }
    Pacing { next: Weights, prefetch_bytes: u32, waiting: u32, running: u32, padding: u32 }
    Span {
        offset: u64, kind: u32, strips: u32, record_bytes: u32, first_chunk: u32, chunks: u32, first_scale: u32,
        column: u32, columns: u32, slice: u32, slices: u32,
    }
    Strip { offset: u64, stride: u32, kind: u32, record_bytes: u32, first_scale: u32, column: u32, columns: u32 }
    Relay { sums: Address, flags: Address }
    Gated { hidden: Operand, relay: Relay, blocks: u32, peaks_at: u32 }
    Gemm {
        records: Address, row_scales: Address, strips: Address, codebooks: Address, relay: Relay,
        bands: u32, stages: u32, band_bytes: u32, codebook_bytes: u32,
    }
    Chunks { keys: Address, values: Address }
    DeltaLayer { state: Address, log: Address, slot_stride: u64, key_heads: u32, value_heads: u32, log_nodes: u32, log_pitch: u32 }
    DeltaWeights { convolution: Address, decay_rate: Address, decay_bias: Address, norm: Address, epsilon: f32, padding: u32 }
    Prepared { halves: Address, key_dot_query: Address, values: Address }
    Cache { data: Address, slot_stride: u64, kv_heads: u32, cells: u32 }
    HeadForm {
        query_norm: Address, key_norm: Address, frequencies: Address, query_epsilon: f32, key_epsilon: f32,
        magnitude: f32, pairs: u32, adjacent_pairs: u32, size: u32,
    }
    Partition { segments: u32, first: u32 }
    Reach { window: u32, causal: u32, partition: Partition }
    AttentionBlock { places: u32, query_bytes: u32, stages: u32, is_uneven: u32 }
    Partials { sums: Address, scores: Address, parts: Address, rows: u32, heads: u32 }
    Router {
        weights: Address, stream: Address, logits: Address, width: u32, experts: u32, outputs: u32, used: u32,
        has_shared: u32, epsilon: f32,
    }
    Routes {
        groups: Address, group_count: Address, experts: Address, weights: Address, inverse_norms: Address,
        is_needed: Address, rows: u32, group_rows: u32, most_groups: u32, padding: u32,
    }
    ExpertMatrix { records: u32, scales: u32, kind: u32, record_bytes: u32 }
    ExpertShape { first: ExpertMatrix, second: ExpertMatrix, matrices: u32, width: u32, strips: u32, parts: u32, tiles: u32 }
    Experts {
        slots: Address, shared: Address, slot_bytes: u64, codebooks: Address, of_routed: ExpertShape, of_shared: ExpertShape,
    }
    SlotTable { slots: [u16; MAX_EXPERTS], shared: u16 }
    ExpertRows {
        inputs: Address, norm: Address, outputs: Address, input_pitch: u32, output_pitch: u32, half: u32, padding: u32,
    }
    Vocabulary { stretches: Address, size: u32, stretch_length: u32 }
    Steering {
        tokens: Address, occurrences: Address, mask_starts: Address, masks: Address, originals: Address,
        first_row: u32, occurrence_count: u32, window: u32, presence: f32, frequency: f32, repeat: f32,
    }
}

/// One line of C++ that compiles only if the struct of this name is laid out as ours is.
pub fn layout_assertions(name: &str) -> String {
    let layout = LAYOUTS.iter().find(|layout| layout.name == name).expect("every mirrored struct is listed above");
    let fields = layout.fields.iter().filter(|(field, _)| *field != "padding");
    let offsets = fields.map(|(field, offset)| format!("OFFSET_OF({name}, {field}) == {offset}"));
    let facts = offsets.chain([format!("sizeof({name}) == {}", layout.bytes)]);
    facts.map(|fact| format!("static_assert({fact}, \"the host expects {fact}\");")).collect()
}
