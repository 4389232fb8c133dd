//! Turns a program into kernel launches, for one bucket of row counts.

use super::arguments::{HeadForm, Launch, Operand, Partials, Product, Reach, Vocabulary, Weights};
use super::attention::{AttentionBlock, tree_segments};
use super::driver::Address;
use super::memory_map::{Hardware, MemoryMap, Scratch, Use};
use super::pass::choice_words;
use super::sources::{HeadLayout, ModuleKind};
use super::tiling::{CHUNK, operand_chunk_bytes};
use crate::backend::{
    Attention, Blueprint, BufferId, Convolution, DELTA_HEAD, DeltaNet, Keys, MAX_ROWS, MAX_TOP, MatrixId, Norm, Op,
    Pairing, Program, ProgramKind, SequenceId,
};

/// Columns that a block of 256 threads covers, at four a thread. Mirrors `SQUARED_COLUMNS` in `kernels/common/registers.cuh`.
const BLOCK_COLUMNS: usize = 1024;
/// Leaves room for the small kernels that run beside a matmul.
const RING_BYTES: usize = 176 << 10;
/// Mirrors `MAX_SLOTS` in `kernels/common/ring.cuh`.
const MAX_SLOTS: usize = 16;

/// A pass is launched as if it had this many rows; kernels read the true number from the card.
pub fn bucket(rows: usize) -> usize {
    rows.next_power_of_two().max(8)
}

pub fn buckets(program: &Program) -> impl Iterator<Item = usize> {
    (bucket(1).ilog2()..=bucket(program.rows).ilog2()).map(|power| 1 << power)
}

/// A blueprint and its place on a card.
#[derive(Clone, Copy)]
pub struct Placed<'a> {
    pub blueprint: &'a Blueprint,
    pub map: &'a MemoryMap,
    pub hardware: Hardware,
}

impl Placed<'_> {
    pub fn translate(self, program: &Program, bucket: usize, scratch: &mut Scratch) -> Vec<Launch> {
        let mut translator = Translator {
            placed: self,
            scratch,
            is_tree: program.kind == ProgramKind::Tree,
            bucket,
            rows: bucket.min(program.rows),
            operand: Operand::default(),
            product: Product::default(),
            product_width: 0,
            launches: Vec::new(),
        };
        let mut ops = &program.ops[..];
        while !ops.is_empty() {
            ops = translator.next(ops);
        }
        translator.launches
    }

    /// The launches that commit a path: one for each group of caches, then one for each group of states.
    pub fn commit(self, sequence: SequenceId) -> (Vec<Launch>, Vec<Launch>) {
        let caches = self.map.cache_groups.iter().filter(|group| group.sequence == sequence).map(|group| {
            let grid = [group.layers * group.first.kv_heads as usize, 1, 1];
            self.launch(ModuleKind::KvCache(group.head), "commit_cache", grid, 64).with(group.first)
        });
        let states = self.map.state_groups.iter().filter(|group| group.sequence == sequence);
        let states = states.map(|group| {
            let grid = [2, group.first.value_heads as usize, group.layers];
            self.launch(ModuleKind::DeltaNet, "delta_commit", grid, 256).with(group.first)
        });
        (caches.collect(), states.collect())
    }

    /// Every kernel of a pass takes a `Frame` first.
    fn launch(self, module: ModuleKind, kernel: &'static str, grid: [usize; 3], threads: usize) -> Launch {
        Launch::new(module, kernel, grid, threads).with([self.map.pass, 0])
    }

    fn norm(self, norm: Option<Norm>) -> (Address, f32) {
        norm.map_or((0, 0.0), |norm| (self.map.vectors[norm.weight.0], norm.epsilon))
    }
}

struct Translator<'a> {
    placed: Placed<'a>,
    scratch: &'a mut Scratch,
    is_tree: bool,
    bucket: usize,
    /// The most rows that a pass of this bucket can have.
    rows: usize,
    operand: Operand,
    product: Product,
    product_width: usize,
    launches: Vec<Launch>,
}

impl Translator<'_> {
    /// Translates the first operation, and any that fuse with it. Returns the rest.
    fn next<'o>(&mut self, ops: &'o [Op]) -> &'o [Op] {
        let rest = &ops[1..];
        match ops[0] {
            Op::Store { to } | Op::Add { to } => return self.update_rows(to, ops),
            Op::Load { from } | Op::Normalize { from, .. } | Op::Copy { from, .. } | Op::Gather { from, .. } => {
                return self.update_rows(from, ops);
            }
            Op::Project { matrix } => {
                let next =
                    rest.iter().find_map(|op| if let Op::Project { matrix } = op { Some(*matrix) } else { None });
                self.project(matrix, next);
            }
            Op::SwiGlu => {
                let operand = self.new_operand(self.product_width / 2, None);
                let launch = self.per_chunk(ModuleKind::Rows, "swiglu", operand.width as usize);
                self.launches.push(launch.with(self.product).with(operand));
            }
            Op::Attend(attention) => self.attend(attention),
            Op::StoreKv(keys) => self.store_heads(keys, None, 0),
            Op::DeltaNet(delta_net) => self.delta_net(delta_net),
            Op::NormalizeInto { from, norm, to, column } => self.normalize_into(from, norm, to, column),
            Op::Convolve(convolution) => self.convolve(convolution),
            Op::Select => self.select(),
        }
        rest
    }

    /// A launch with a warp for each chunk of each row.
    fn per_chunk(&self, module: ModuleKind, kernel: &'static str, width: usize) -> Launch {
        self.placed.launch(module, kernel, [width.div_ceil(BLOCK_COLUMNS), self.rows, 1], 256)
    }

    fn new_operand(&mut self, width: usize, norm: Option<Norm>) -> Operand {
        let (chunks, slab_rows) = (width.div_ceil(CHUNK), self.placed.hardware.variant.slab_rows);
        self.operand = Operand {
            data: self
                .scratch
                .take(Use::Operand, self.rows.div_ceil(slab_rows) * chunks * operand_chunk_bytes(slab_rows)),
            squares: norm.map_or(0, |_| self.scratch.take(Use::Squares, 4 * MAX_ROWS * width.div_ceil(BLOCK_COLUMNS))),
            chunks: chunks as u32,
            width: width as u32,
            epsilon: self.placed.norm(norm).1,
            padding: 0,
        };
        self.operand
    }

    /// One launch does as many of these as come in this order, on one buffer: take in the product; copy; make the operand.
    fn update_rows<'o>(&mut self, buffer: BufferId, mut ops: &'o [Op]) -> &'o [Op] {
        let Placed { blueprint, map, .. } = self.placed;
        let width = blueprint[buffer].width;
        let (mut keep, mut product) = (true, Product::default());
        if let [first @ (Op::Store { .. } | Op::Add { .. }), rest @ ..] = ops {
            (keep, product, ops) = (matches!(first, Op::Add { .. }), self.product, rest);
        }
        // After a gather, the rows in hand are those of the buffer gathered into.
        let (mut in_hand, mut copy, mut gather) = (buffer, (0, 0), false);
        match *ops {
            [Op::Copy { from, to, column }, ref rest @ ..] if from == buffer => {
                (copy, ops) = ((map.buffers[to.0] + 4 * column as u64, blueprint[to].width), rest);
            }
            [Op::Gather { from, to }, ref rest @ ..] if from == buffer && product.slices == 0 => {
                (in_hand, copy, gather, ops) = (to, (map.buffers[to.0], width), true, rest);
            }
            _ => {}
        }
        let (mut weight, mut operand) = (0, Operand::default());
        match *ops {
            [Op::Load { from }, ref rest @ ..] if from == in_hand => {
                (operand, ops) = (self.new_operand(width, None), rest)
            }
            [Op::Normalize { from, norm }, ref rest @ ..] if from == in_hand => {
                (weight, operand, ops) = (map.vectors[norm.weight.0], self.new_operand(width, Some(norm)), rest);
            }
            _ => {}
        }
        let launch = self.per_chunk(ModuleKind::Rows, "update_rows", width).with(map.buffers[buffer.0]).int(width);
        self.launches
            .push(launch.int(keep).int(gather).with(product).with(copy.0).int(copy.1).with(weight).with(operand));
        ops
    }

    fn project(&mut self, matrix: MatrixId, next: Option<MatrixId>) {
        let Placed { blueprint, map, hardware } = self.placed;
        let (placed, variant) = (&map.matrices[matrix.0], hardware.variant);
        self.product_width = blueprint[matrix].outputs();
        let pitch = self.product_width.next_multiple_of(32);
        self.product = Product {
            data: self.scratch.take(Use::Product, 4 * placed.tiling.slices * self.rows * pitch),
            bias: blueprint[matrix].bias.map_or(0, |bias| map.vectors[bias.0]),
            slice_stride: (self.rows * pitch) as u64,
            slices: placed.tiling.slices as u32,
            pitch: pitch as u32,
        };
        let rows = self.bucket.min(variant.slab_rows);
        let slot_bytes = (operand_chunk_bytes(rows) + placed.tiling.chunk_bytes()).next_multiple_of(128);
        let ring_bytes = if self.bucket > 64 { variant.ring_bytes() } else { variant.ring_bytes().min(RING_BYTES) };
        let slots = ((ring_bytes - placed.tiling.codebook_bytes) / slot_bytes)
            .min(placed.tiling.longest_share())
            .clamp(2, MAX_SLOTS);
        let next_weights = next.map_or(Weights::default(), |next| map.matrices[next.0].weights);
        // On an H100, twice as much is slower, and so is none.
        let prefetch_bytes = hardware.l2_bytes / 6 / hardware.multiprocessors / 128 * 128;

        // Blocks that start early would otherwise pair up on the multiprocessors that are free first.
        let fills_card = 2 * placed.tiling.shares.len() > hardware.multiprocessors;
        let least_shared = if variant.early_launch && fills_card { variant.shared_bytes / 2 } else { 0 };

        let module = ModuleKind::Matmul { rows, types: map.stored_types.clone() };
        let launch =
            self.placed.launch(module, "matmul", [placed.tiling.shares.len(), 1, 1], variant.matmul_threads(rows));
        let launch = launch
            .shared((slots * slot_bytes + placed.tiling.codebook_bytes).max(least_shared))
            .with(placed.weights)
            .with(self.operand)
            .with(self.product);
        let parts: Vec<_> = placed.tiling.runs.iter().map(|run| format!("{} {:?}", run.rows, run.kind)).collect();
        let shape = format!("{} → {}", blueprint[matrix].inputs(), parts.join(" + "));
        let launch = launch.described(shape, placed.tiling.record_bytes * self.bucket.div_ceil(rows));
        self.launches
            .push(launch.int(slots).int(slot_bytes).with(next_weights).int(prefetch_bytes).with(map.codebooks));
    }

    fn head_layout(&self, keys: Keys) -> HeadLayout {
        let cache = self.placed.blueprint[keys.cache];
        HeadLayout::new(cache.head_size, self.placed.blueprint[cache.sequence].kv_type)
    }

    fn store_heads(&mut self, keys: Keys, attention: Option<Attention>, queries: Address) {
        let Placed { blueprint, map, .. } = self.placed;
        let cache = blueprint[keys.cache];
        let (heads, gated) = attention.map_or((0, false), |attention| (attention.heads, attention.gated));
        let (query_norm, query_epsilon) = self.placed.norm(attention.and_then(|attention| attention.query_norm));
        let (key_norm, key_epsilon) = self.placed.norm(keys.norm);
        let form = HeadForm {
            query_norm,
            key_norm,
            frequencies: map.vectors[keys.rope.frequencies.0],
            query_epsilon,
            key_epsilon,
            magnitude: keys.rope.magnitude,
            pairs: blueprint[keys.rope.frequencies].len() as u32,
            adjacent_pairs: (keys.rope.pairing == Pairing::Adjacent).into(),
            size: cache.head_size as u32,
        };
        let grid = [(heads + 2 * cache.kv_heads).div_ceil(8), self.rows, 1];
        let launch = self.placed.launch(ModuleKind::KvCache(self.head_layout(keys)), "store_heads", grid, 256);
        let launch = launch.with(self.product).with(form).int(heads).int(cache.head_size << u8::from(gated));
        self.launches.push(launch.with(queries).with(map.caches[keys.cache.0]));
    }

    fn attend(&mut self, attention: Attention) {
        let Placed { blueprint, map, hardware } = self.placed;
        let (cache, head, heads) = (blueprint[attention.keys.cache], self.head_layout(attention.keys), attention.heads);
        let queries = self.scratch.take(Use::Queries, 2 * self.rows * heads * head.width);
        self.store_heads(attention.keys, Some(attention), queries);

        let head_blocks = cache.kv_heads * (heads / cache.kv_heads).div_ceil(8);
        let nodes = if self.is_tree { blueprint[cache.sequence].tree_nodes } else { 0 };
        let block = AttentionBlock::new(hardware.variant, head, self.bucket, nodes);
        let parts = (hardware.multiprocessors / (head_blocks * self.bucket.div_ceil(block.rows))).clamp(1, 32);
        let (segments, used_as) = if self.is_tree {
            (tree_segments(blueprint[cache.sequence].slots()), Use::Segments)
        } else {
            (parts, Use::Mixed)
        };
        let results = segments * self.rows * heads;
        let sums = self.scratch.take(used_as, 4 * results * (head.width + 2));
        let scores = sums + (4 * results * head.width) as u64;
        let partials = Partials { sums, scores, rows: self.rows as u32, heads: heads as u32 };
        let window = attention.window.unwrap_or(usize::MAX).min(1 << 30) as u32;
        let reach = Reach { window, causal: attention.causal.into(), parts: parts as u32 };

        let grid = [self.rows.div_ceil(block.rows), head_blocks, segments];
        let launch = self.placed.launch(ModuleKind::Attention(head), "attend", grid, 16 * block.rows);
        let launch = launch.shared(block.shared_bytes).with(queries).with(map.caches[attention.keys.cache.0]);
        self.launches.push(launch.with(reach).with(partials).int(block.room));

        let operand = self.new_operand(heads * cache.head_size, None);
        let launch = self.per_chunk(ModuleKind::Attention(head), "merge_segments", operand.width as usize);
        let launch = launch.with(reach).with(partials).int(cache.head_size);
        self.launches.push(launch.with(self.product).int(attention.gated).with(operand));
    }

    fn delta_net(&mut self, delta_net: DeltaNet) {
        let Placed { blueprint, map, .. } = self.placed;
        let (shape, mut layer) = (blueprint[delta_net.state], map.states[delta_net.state.0]);
        if !self.is_tree {
            layer.log = self.scratch.take(Use::Log, 4 * self.rows * layer.log_pitch as usize);
        }
        let gate_blocks = (self.rows.min(32) * shape.value_heads).div_ceil(512);
        let grid = [shape.channels() / DELTA_HEAD + gate_blocks, self.rows.div_ceil(32), 1];
        let mut launch =
            self.placed.launch(ModuleKind::DeltaNet, "delta_prepare", grid, 512).with(layer).with(self.product);
        for vector in [delta_net.convolution, delta_net.decay_rate, delta_net.decay_bias] {
            launch = launch.with(map.vectors[vector.0]);
        }
        let (weight, epsilon) = self.placed.norm(Some(delta_net.norm));
        self.launches.push(launch.with(epsilon));

        let width = shape.value_heads * DELTA_HEAD;
        let outputs = self.scratch.take(Use::Mixed, 4 * self.rows * width);
        let launch = self.placed.launch(ModuleKind::DeltaNet, "delta_walk", [2, shape.value_heads, 1], 256);
        let launch = launch.described(String::new(), 4 * width * DELTA_HEAD);
        self.launches.push(launch.with(layer).with(outputs).int(!self.is_tree));

        let operand = self.new_operand(width, None);
        let launch = self.per_chunk(ModuleKind::DeltaNet, "delta_gate", width).with(outputs).with(self.product);
        self.launches.push(launch.int(shape.channels()).with(weight).with(epsilon).with(operand));
    }

    fn normalize_into(&mut self, from: BufferId, norm: Norm, to: BufferId, column: usize) {
        let (Placed { blueprint, map, .. }, (weight, epsilon)) = (self.placed, self.placed.norm(Some(norm)));
        let launch = self.placed.launch(ModuleKind::Drafts, "normalize_into", [1, self.rows, 1], 256);
        let launch = launch.with(map.buffers[from.0]).int(blueprint[from].width).with(weight).with(epsilon);
        self.launches.push(launch.with(map.buffers[to.0] + 4 * column as u64).int(blueprint[to].width));
    }

    fn convolve(&mut self, Convolution { from, to, add, base, dynamic, column, group }: Convolution) {
        let Placed { blueprint, map, .. } = self.placed;
        let width = blueprint[from].width;
        let launch = self.per_chunk(ModuleKind::Drafts, "convolve_rows", width).with(map.buffers[from.0]).int(width);
        let launch = launch.with(map.vectors[base.0]).int(blueprint[base].len() / width);
        let launch = launch.with(map.buffers[dynamic.0] + 4 * column as u64).int(blueprint[dynamic].width);
        self.launches.push(launch.int(group).with(map.buffers[to.0]).int(add));
    }

    fn select(&mut self) {
        // Mirrors `THREADS` and `Stretch` in `kernels/select.cu`.
        const STRETCHES: usize = 1024;
        const STRETCH_BYTES: usize = 32;
        let stretch_length = self.product_width.div_ceil(STRETCHES).next_multiple_of(256);
        let vocabulary = Vocabulary {
            stretches: self.scratch.take(Use::Stretches, self.rows * STRETCHES * STRETCH_BYTES),
            size: self.product_width as u32,
            stretch_length: stretch_length as u32,
        };
        let choices = self.scratch.take(Use::Choices, 4 * self.rows * choice_words(MAX_TOP));
        let grid = [self.product_width.div_ceil(8 * stretch_length), self.rows, 1];
        let survey = self.placed.launch(ModuleKind::Select, "survey", grid, 256);
        let choose = self.placed.launch(ModuleKind::Select, "choose", [self.rows, 1, 1], STRETCHES);
        self.launches.push(survey.with(self.product).with(vocabulary));
        self.launches.push(choose.with(self.product).with(vocabulary).with(choices));
    }
}
