// The grouped matmuls of a layer of experts: first gate | up, and then SwiGLU and down. The host defines ROWS, the terms
// in a group; EXPERT_BLOCKS, the blocks that share a multiprocessor; and EACH_TYPE as for matmul.cu, whose records and
// sums these are. Limited by latency in a step, and by expanding the weights in a prompt.
//
// A block takes one *tile* of one group's expert at a time. Its warps are some strips × some *parts*, and a part sums
// every so-many-th chunk. The parts follow from the matrix alone and are added in order, so a term's bits depend neither
// on the other rows nor on where its expert's bytes are.
#include "common/routing.cuh"
#include "matmul/expand.cuh"

constexpr int ABSENT = 0xffff;
// Only the groups of a step are small enough for their parts to meet in shared memory.
constexpr bool HAS_PARTS = ROWS == 8;

// Within an expert's bytes: records [strip][chunk], and the rows' scales.
struct ExpertMatrix {
  u32 records, scales;
  int kind, record_bytes;
};
MIRRORED(ExpertMatrix);

// Gate and up, or down alone. Each has `tiles` tiles.
struct ExpertShape {
  ExpertMatrix first, second;
  int matrices, width, strips, parts, tiles;
};
MIRRORED(ExpertShape);

struct Experts {
  const u8 *slots, *shared;  // `shared` may be null
  u64 slot_bytes;
  const u32* codebooks;
  ExpertShape of_routed, of_shared;
};
MIRRORED(Experts);

// The slot of each expert. This launch passes over those that are ABSENT.
struct SlotTable {
  u16 slots[MAX_EXPERTS], shared;
};
MIRRORED(SlotTable);

// Inputs are the stream times the norm's weights, or else [term][gate | up], where up starts `half` columns on.
struct ExpertRows {
  const float *inputs, *norm;
  float* outputs;
  int input_pitch, output_pitch, half;
};
MIRRORED(ExpertRows);

// By the warps that share a chunk: brings it into shared memory as an operand, for every `step`-th term from `first` on.
template <bool IS_DOWN>
INLINE void stage_chunk(u8* to, const ExpertRows& io, const Routes& routes, int own_term, int first, int step, int count, int column, int width) {
  constexpr int BATCH = HAS_PARTS ? 2 : 4;
  bool is_inside = column < width;
  float4 norm = !IS_DOWN && is_inside ? load4(io.norm + column) : zero4();
#pragma unroll 1
  for (; first < count; first += BATCH * step) {
    float4 values[BATCH] = {}, ups[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      Term term = Term::unpacked(__shfl_sync(ALL_LANES, own_term, min(first + i * step, count - 1)));
      const float* at = io.inputs + (u64)(IS_DOWN ? routes.index(term) : term.row) * io.input_pitch + column;
      if (is_inside) values[i] = load4(at);
      if (is_inside && IS_DOWN) ups[i] = load4(at + io.half);
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (first + i * step < count) Operand{to}.store(first + i * step, 0, IS_DOWN ? silu4(values[i]) * ups[i] : values[i] * norm);
  }
}

template <class Type>
INLINE void multiply_chunk(Sums& sums, int kind, const u8* record, const u32* codebook, const u8* operand) {
  Matrices matrices = matrices_at(operand + EXPONENT_BYTES);
#if HALF_SUMS
  ChunkSums<GROUPS> own = {};
#else
  Sums& own = sums;
#endif
  expand_as<Type>(kind, record, codebook, [&](int quarter, const Quarter& weights) { multiply(own, weights, advanced(matrices, quarter * 512)); });
#if HALF_SUMS
  fold(sums, 0, own, operand + opaque(threadIdx.x) % 4 * 2);
#endif
}

// The sums of the later parts are added to those of the first.
INLINE void join_parts(Sums& sums, float4* room, int part, int parts) {
  float4* own = room + warp_index() * 64 + lane_index();
  __syncthreads();
#pragma unroll
  for (int m = 0; m < 2; m++) own[32 * m] = make_float4(sums[m][0][0], sums[m][0][1], sums[m][0][2], sums[m][0][3]);
  __syncthreads();
#pragma unroll 1
  for (int later = 1; later < parts && part == 0; later++)
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i / 4][0][i % 4] += one_of(own[64 * later + i / 4 * 32], i % 4);
}

template <bool IS_DOWN>
INLINE void multiply_tile(u8* memory, const u8* expert, const ExpertShape& shape, int tile, int own_term, int count,
                          const ExpertRows& io, const Routes& routes, const u32* codebooks) {
  bool is_second = tile >= shape.tiles;
  ExpertMatrix matrix = is_second ? shape.second : shape.first;
  int warp = uniform_warp(), lane = lane_index(), parts = HAS_PARTS ? shape.parts : 1, part = warp % parts;
  int tile_strips = CONSUMER_WARPS / parts, strip = (tile - is_second * shape.tiles) * tile_strips + warp / parts;
  int chunks = (shape.width + CHUNK - 1) / CHUNK, own_chunks = strip < shape.strips ? chunks : 0;
  const u8* records = expert + matrix.records + strip * chunks * matrix.record_bytes;
  auto ask_for = [&](int chunk) {
#pragma unroll 1
    for (int at = lane * 128; at < matrix.record_bytes && chunk < own_chunks; at += 32 * 128) prefetch_line(records + chunk * matrix.record_bytes + at);
  };
  ask_for(part), ask_for(part + parts);
  float4 scales = own_chunks ? load4((const float*)(expert + matrix.scales) + strip * STRIP_ROWS + lane / 4 * 4) : zero4();
  Term term = Term::unpacked(own_term);
  float own_factor = lane >= count ? 0 : IS_DOWN ? routes.weights[routes.index(term)] : routes.inverse_norms[term.row];
  u8* operand = memory + part * OPERAND_BYTES;
  u32* codebook = (u32*)(memory + (HAS_PARTS ? CONSUMER_WARPS : 1) * OPERAND_BYTES);
  load_codebook(codebook, codebooks, matrix.kind);

  Sums sums = {};
  u32 exponents = 0;
#pragma unroll 1
  for (int chunk = part; chunk - part < chunks; chunk += parts) {
    __syncthreads();
    if (chunk < chunks) stage_chunk<IS_DOWN>(operand, io, routes, own_term, warp / parts, tile_strips, count, chunk * CHUNK + 4 * lane, shape.width);
    __syncthreads();
    if (chunk >= own_chunks) continue;
    ask_for(chunk + 2 * parts);
    if constexpr (!HALF_SUMS) {
      u32 next = ((const u32*)operand)[lane] & live_exponents(count);
      rescale(sums, exponents, next);
      exponents = next;
    }
    const u8* record = records + chunk * matrix.record_bytes;
#if QUADPAIRS
    multiply_chunk<AnyType>(sums, matrix.kind, record, codebook, operand);
#else
    switch (matrix.kind) {
#define MULTIPLY(code, Type, first, end) case code: multiply_chunk<Type>(sums, code, record, codebook, operand); break;
      EACH_TYPE(MULTIPLY)
      default: __builtin_unreachable();
    }
#endif
  }
  if constexpr (!HALF_SUMS) rescale(sums, exponents, 0);
  reorder(sums);
  if constexpr (HAS_PARTS) join_parts(sums, (float4*)memory, part, parts);

  if (part > 0 || own_chunks == 0) return;
  float* corner = io.outputs + is_second * io.half + strip * STRIP_ROWS + lane / 4 * 4;
#pragma unroll
  for (int i = 0; i < 2 * GROUPS; i++) {
    int n = i / 2, row = 8 * n + lane % 4 * 2 + i % 2, index = __shfl_sync(ALL_LANES, routes.index(term), row);
    float4 four = make_float4(sums[0][n][i % 2], sums[0][n][i % 2 + 2], sums[1][n][i % 2], sums[1][n][i % 2 + 2]) * scales;
    four = four * __shfl_sync(ALL_LANES, own_factor, row);
    if (row < count) store4(corner + (u64)index * io.output_pitch, four);
  }
}

// The groups of one expert are neighbours, and so run at the same time and read its weights from memory once.
template <bool IS_DOWN>
INLINE void multiply_groups(Frame pass, const Experts& experts, const Routes& routes, const ExpertRows& io, const SlotTable& table) {
  DYNAMIC_SHARED(memory);
  let_next_kernel_start();
  int shared_groups = experts.shared ? (pass->rows + ROWS - 1) / ROWS : 0;
  int shared_items = shared_groups * experts.of_shared.tiles * experts.of_shared.matrices;
  pass.wait_for_inputs();
#pragma unroll 1
  for (int item = blockIdx.x;; item += gridDim.x) {
    bool is_shared = item < shared_items;
    ExpertShape shape = is_shared ? experts.of_shared : experts.of_routed;
    int tiles = shape.tiles * shape.matrices, own_item = is_shared ? item : item - shared_items;
    int index = own_item / tiles + (is_shared ? 0 : shared_groups);
    // These loads go out together, before it is known whether there is such a group.
    const int* group = routes.group(min(index, routes.most_groups - 1));
    int groups = *routes.group_count, expert = group[0], count = group[1], own_term = group[GROUP_HEADING + lane_index() % ROWS];
    if (index >= groups) return;
    int slot = is_shared ? table.shared : table.slots[expert];
    if (slot == ABSENT) continue;
    const u8* bytes = is_shared ? experts.shared : experts.slots + slot * experts.slot_bytes;
    multiply_tile<IS_DOWN>(memory, bytes, shape, own_item % tiles, own_term, count, io, routes, experts.codebooks);
  }
}

KERNEL(CONSUMER_THREADS, EXPERT_BLOCKS) experts_in(Frame pass, Experts experts, Routes routes, ExpertRows io, SlotTable table) {
  multiply_groups<false>(pass, experts, routes, io, table);
}

KERNEL(CONSUMER_THREADS, EXPERT_BLOCKS) experts_out(Frame pass, Experts experts, Routes routes, ExpertRows io, SlotTable table) {
  multiply_groups<true>(pass, experts, routes, io, table);
}
