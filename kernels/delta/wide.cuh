// The delta rule for a wide pass. One kernel does all the work that needs no state, spread over the whole card, and another walks.
// Limited by latency and by L2.
#include "delta/node.cuh"
#include "delta/walk.cuh"

// What the log does not keep, by [row][head].
struct Prepared {
  uint4* halves;  // of a key head: the key in f16 for 16 lanes, and then the query
  float* key_dot_query;
  float4* values;
};
MIRRORED(Prepared);

// Where a node's convolution finds its inputs, oldest first. Each is in a row of the product, or in the log if an earlier pass had
// its node, or in the committed history.
struct Sources {
  const float* inputs[HISTORY + 1];
  float* log;
  u32 in_product;  // a bit for each input

  INLINE void find(const Pass* pass, DeltaLayer layer, const Product& product, int row) {
    const Member* member = pass->owner(row);
    layer.turn_to(member);
    int node = row - member->first_row + member->first_node, bits = 0;
#pragma unroll
    for (int place = HISTORY, ancestor = node; place >= 0; place--) {
      const float* kept = ancestor < 0 ? layer.history() + (HISTORY + ancestor) * layer.channels() : layer.input(ancestor);
      inputs[place] = ancestor < member->first_node ? kept : product.row_at(row + ancestor - node);
      bits |= (ancestor >= member->first_node) << place;
      ancestor = ancestor > 0 ? member->parent(ancestor) : ancestor - 1;
    }
    log = layer.input(node), in_product = bits;
  }

  // For two columns, with the bits that `Product` gives. The first two slices share a round trip to L2.
  INLINE void load(const Product& product, const int (&columns)[2], float4 (&sums)[HISTORY + 1][2]) const {
    constexpr int COUNT = 2 * (HISTORY + 1);
    auto slice_of = [&](int i, int slice) {
      bool is_there = slice == 0 || (in_product >> i / 2 & 1 && slice < product.slices);
      return is_there ? load4(inputs[i / 2] + columns[i % 2] + slice * product.slice_stride) : zero4();
    };
    float4 seconds[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i / 2][i % 2] = slice_of(i, 0), seconds[i] = slice_of(i, 1);
#pragma unroll
    for (int i = 0; i < COUNT && product.bias; i++)
      if (in_product >> i / 2 & 1) sums[i / 2][i % 2] = sums[i / 2][i % 2] + load4(product.bias + columns[i % 2]);
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i / 2][i % 2] = sums[i / 2][i % 2] + seconds[i];
#pragma unroll 1
    for (int slice = 2; slice < product.slices; slice++)
#pragma unroll
      for (int i = 0; i < COUNT; i++) sums[i / 2][i % 2] = sums[i / 2][i % 2] + slice_of(i, slice);
  }
};

// A block takes so many rows (y) of a *unit* (x): one key head's query and key, or else two value heads. Its warps take the rows in turn.
KERNEL(256, 2) delta_prepare(Frame pass, DeltaLayer layer, DeltaWeights weights, Product product, Prepared prepared, int block_rows) {
  __shared__ Taps taps[2];
  __shared__ Sources all_sources[MAX_ROWS];
  let_next_kernel_start();
  int key_head = blockIdx.x, first_value_head = 2 * (key_head - layer.key_heads);
  int first_row = blockIdx.y * block_rows, rows = min(pass->rows - first_row, block_rows);
  bool has_keys = first_value_head < 0;
  // The last of an odd number of value heads is done twice.
  auto value_head = [&](int side) { return has_keys ? 0 : min(first_value_head + side, layer.value_heads - 1); };
  auto first_column = [&](int side) { return has_keys ? column_of(layer, side, key_head) : column_of(layer, VALUE, value_head(side)); };
  prefetch_line(weights.decay_rate + value_head(0)), prefetch_line(weights.decay_bias + value_head(0));
  float4 own_taps = load4(weights.convolution + 4 * (first_column(threadIdx.x / HEAD) + threadIdx.x % HEAD));
  if ((int)threadIdx.x < rows) {
    Sources& own = all_sources[threadIdx.x];
    own.find(pass, layer, product, first_row + threadIdx.x);
#pragma unroll 1
    for (int i = 0; i < 8 * HISTORY && !(own.in_product >> i / 8 & 1); i++) prefetch_line(own.inputs[i / 8] + first_column(i / 4 % 2) + i % 4 * 32);
  }
  taps[threadIdx.x / HEAD].set(threadIdx.x % HEAD, own_taps);
  __syncthreads();
  pass.wait_for_inputs();

#pragma unroll 1
  for (int at = uniform_warp(); at < rows; at += 8) {
    int lane = opaque(threadIdx.x) % 32;
    const Sources& sources = all_sources[at];
    int row = first_row + at, columns[2] = {first_column(0) + 4 * lane, first_column(1) + 4 * lane}, gate_head = value_head(lane / 2 % 2);
    Gate gate(layer, product, row, gate_head, lane % 2);
    float4 inputs[HISTORY + 1][2], results[2];
    sources.load(product, columns, inputs);
    DeltaLayer own = layer;
    own.log = sources.log;
#pragma unroll
    for (int side = 0; side < 2; side++) {
      results[side] = taps[side].convolve(lane, inputs[HISTORY][side], [&](int tap) { return inputs[tap][side]; });
      store4(own.input(0) + columns[side], inputs[HISTORY][side]);
    }
    // There are no registers to keep these through the loads.
    lane = opaque(threadIdx.x) % 32, gate_head = value_head(lane / 2 % 2);
    if (has_keys) {
      float overlap = normalise(results[KEY], results[QUERY], weights.epsilon);
      int index = row * layer.key_heads + key_head;
      logged_key(own, 0, key_head).set(results[KEY]);
      uint2* halves = (uint2*)(prepared.halves + 32 * index) + lane;
      halves[0] = as_halves(results[KEY]), halves[32] = as_halves(results[QUERY]);
      if (lane == 0) prepared.key_dot_query[index] = overlap;
    } else {
#pragma unroll
      for (int side = 0; side < 2; side++) prepared.values[(row * layer.value_heads + value_head(side)) * 32 + lane] = results[side];
      float value = gate.value(layer, weights, product, row, gate_head, lane % 2);
      if (lane < 4) ((float*)(own.gates(0) + gate_head))[lane % 2] = value;
    }
  }
}

// A block walks half of one value head's columns (x) along one route (y) of one member (z), and leaves the outputs
// for `gate_outputs`. Three fit a multiprocessor, so that one walks while another fetches.
KERNEL(HEAD_THREADS / 2, QUADPAIRS ? 2 : 3) delta_walk(Frame pass, DeltaLayer layer, Prepared prepared, float* outputs, int batch_visits) {
  struct Place : Inputs<HEAD / 2> {
    float4 delta[HEAD / 8], answer[HEAD / 8];
  };
  static_assert(sizeof(Place) == 1824, "src/backend/cuda/routes.rs counts on this");
  DYNAMIC_SHARED(room);
  Place* places = (Place*)room;
  let_next_kernel_start();
  auto member = [&] { return pass->member(opaque(blockIdx.z)); };
  if (member()->rows == 0) return;
  Batches batches;
  batches.read(member(), blockIdx.y, batch_visits);
  if (blockIdx.y > 0 && batches.heading == 0) return;
  layer.turn_to(member());
  int head = blockIdx.x / 2, first_column = blockIdx.x % 2 * (HEAD / 2), key_head = head % layer.key_heads;
  int first_node = member()->first_node, root_row = member()->first_row - first_node;
  Share state, spare = {};
  state.load(layer.state + (head * HEAD + first_column) * HEAD);

  for (bool first = true;; first = false) {
    int count = batches.count(), next = batches.next();
    if (threadIdx.x < count) places[threadIdx.x].visit.bits = batches.visit;
    __syncthreads();
    if (first) pass.wait_for_inputs();
    // A node of an earlier pass has only its δ. With a key of zeros and a beta of one, the walk arrives at that from the value.
    int lane = opaque(threadIdx.x) % 32, own_node = places[min(lane, count - 1)].visit.node();
    float2 gates = layer.gates(own_node)[head];
    float overlap = prepared.key_dot_query[max(root_row + own_node, 0) * layer.key_heads + key_head];
#pragma unroll 2
    for (int at = warp_index(); at < count; at += HEAD_THREADS / 64) {
      Place& place = places[at];
      int node = place.visit.node(), row = root_row + node;
      uint4* halves = (uint4*)(lane < 16 ? place.halves.key : place.halves.query) + lane % 16;
      if (node < first_node) *halves = make_uint4(0, 0, 0, 0);
      else copy_piece(halves, prepared.halves + (row * layer.key_heads + key_head) * 32 + lane);
      const float4* values = node < first_node ? (const float4*)layer.delta(node, head) : prepared.values + (row * layer.value_heads + head) * 32;
      if (lane < 16) copy_piece(place.value + lane, values + first_column / 4 + lane);
      if (place.visit.has(Visit::ADVANCE)) copy_piece(place.key.fours + lane, logged_key(layer, node, key_head).fours + lane);
    }
    if (threadIdx.x < count) places[lane].beta = own_node < first_node ? 1 : gates.x, places[lane].decay = gates.y, places[lane].key_dot_query = overlap;
    if (next) batches.read(member(), next, batch_visits);
    if constexpr (COPY_KIND != COPY_PLAIN) cp_async_wait_all();
    __syncthreads();
    walk<true>(places, count, state, spare, nullptr, [](Place& place, int column, float delta, float answer) {
      ((float*)place.delta)[column] = delta, ((float*)place.answer)[column] = answer;
    });
    __syncthreads();
#pragma unroll 1
    for (int at = opaque(threadIdx.x) / 16, four = opaque(threadIdx.x) % 16; at < count; at += HEAD_THREADS / 32) {
      const Place& place = places[at];
      if (!place.visit.has(Visit::OUTPUT)) continue;
      int node = place.visit.node(), column = first_column + 4 * four;
      store4(layer.delta(node, head) + column, place.delta[four]);
      store4(outputs + ((root_row + node) * layer.value_heads + head) * HEAD + column, place.output(place.delta[four], place.answer[four]));
    }
    if (!next) return;
    __syncthreads();
  }
}
