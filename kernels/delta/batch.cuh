// For a narrow pass, a batch of a route's visits in shared memory, and the work on it that all its nodes can do at once.
#include "delta/node.cuh"
#include "delta/walk.cuh"

constexpr int HEAD_WARPS = 8;

// All of one head. Vectors have a float4 for each lane.
struct Batch {
  struct Place : Inputs<HEAD> {
    // The convolution's inputs. Once it has used them, the walk leaves its answer under QUERY, and δ under VALUE.
    float4 inputs[3][32];
    float4 gate[32];
  };

  Taps taps[3];
  float4 history[HISTORY][3][32];
  float4 norm[32];
  Place places[1];  // as many as the host has made room for

  INLINE const float4* inputs_at(int place) const { return place < HISTORY ? history[place][0] : places[place - HISTORY].inputs[0]; }
};
static_assert(sizeof(Batch::Place) == 3616 && sizeof(Batch) == 11264 + 3616, "src/backend/cuda/routes.rs counts on these");

// One block's view of a layer.
struct Head {
  const DeltaLayer& layer;
  const DeltaWeights& weights;
  const Product& product;
  Batch& batch;
  int index, key_index, first_node, first_row;

  // A node of an earlier pass has no row, and any will do for it.
  INLINE int row_of(int node) const { return max(node + first_row - first_node, 0); }

  // Of the value heads that share a key head, the first logs it.
  INLINE bool logs_key() const { return index == key_index; }
  INLINE int column_of(int part) const { return ::column_of(layer, part, part < VALUE ? key_index : index); }

  // A thread's part of what is the same for every batch, on its way to shared memory.
  struct Constants {
    float4 taps[2];
    float history[2][HISTORY], norm;
  };

  INLINE Constants load_constants() const {
    Constants own;
    own.norm = weights.norm[threadIdx.x % HEAD];
    // `gather` reads these two.
    prefetch_line(weights.decay_rate + index), prefetch_line(weights.decay_bias + index);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      int channel = column_of(i ? VALUE : threadIdx.x / HEAD) + threadIdx.x % HEAD;
      own.taps[i] = load4(weights.convolution + 4 * channel);
#pragma unroll
      for (int tap = 0; tap < HISTORY; tap++) own.history[i][tap] = layer.history()[tap * layer.channels() + channel];
    }
    return own;
  }

  INLINE void keep(const Constants& own) const {
    int at = threadIdx.x % HEAD;
    if (threadIdx.x >= HEAD) ((float*)batch.norm)[at] = own.norm;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      int part = i ? VALUE : threadIdx.x / HEAD;
      if (i && threadIdx.x >= HEAD) break;
      batch.taps[part].set(at, own.taps[i]);
#pragma unroll
      for (int tap = 0; tap < HISTORY; tap++) ((float*)batch.history[tap][part])[at] = own.history[i][tap];
    }
  }

  // Reads the visits' rows of the product, or of the log for the nodes of earlier passes. A warp takes one part of
  // AT_ONCE visits, and two threads take a visit's gates. All those loads share one round trip to L2.
  template <int AT_ONCE>
  INLINE void gather(int count) const {
    int thread = opaque(threadIdx.x), own = min(thread / 2, count - 1), own_node = batch.places[own].visit.node(), is_decay = thread % 2;
    Gate gate(layer, product, row_of(own_node), index, is_decay);
    int part = thread / 32 % 4, column = column_of(part) + thread % 32 * 4;
#pragma unroll 1
    for (int first = thread / 128; first < count; first += 2 * AT_ONCE) {
      int rows[AT_ONCE], columns[AT_ONCE];
      float4 sums[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++)
        rows[i] = row_of(batch.places[min(first + 2 * i, count - 1)].visit.node()), columns[i] = column;
      product.at4<Gate::SLICES>(rows, columns, sums);
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        if (first + 2 * i >= count) break;
        Batch::Place& place = batch.places[first + 2 * i];
        if (first_node > 0 && part != GATE && place.visit.node() < first_node) sums[i] = load4(layer.input(place.visit.node()) + column);
        (part == GATE ? place.gate : place.inputs[part])[thread % 32] = sums[i];
      }
    }

    if (thread >= 2 * count) return;
    float value = gate.value(layer, weights, product, row_of(own_node), index, is_decay);
    if (own_node < first_node) value = ((const float*)(layer.gates(own_node) + index))[is_decay];
    (is_decay ? batch.places[own].decay : batch.places[own].beta) = value;
  }

  // The causal convolution over each node's ancestors, SiLU, and unit length for q and k. A warp takes a visit.
  // If it IS_SHORT of registers, it loads for one part at a time.
  template <bool IS_SHORT>
  INLINE void convolve(int count) const {
    int lane = opaque(threadIdx.x) % 32;
#pragma unroll 1
    for (int at = warp_index(); at < count; at += HEAD_WARPS) {
      Batch::Place& place = batch.places[at];
      Visit visit = place.visit;
      if (!visit.has(Visit::OUTPUT | Visit::ADVANCE)) continue;
      float* log = visit.has(Visit::OUTPUT) ? layer.input(visit.node()) + 4 * lane : nullptr;
      float4 results[3];
#pragma unroll
      for (int part = 0; part < 3; part++) {
        float4 input = place.inputs[part][lane];
        results[part] = batch.taps[part].convolve(lane, input, [&](int tap) { return batch.inputs_at(visit.place_of_tap(tap))[part * 32 + lane]; });
        if (log && (part == VALUE || logs_key())) store4(log + column_of(part), input);
        if (IS_SHORT) scheduling_fence();
      }
      float overlap = normalise(results[KEY], results[QUERY], weights.epsilon);
      if (log && logs_key()) logged_key(layer, visit.node(), key_index).set(results[KEY]);
      if (lane == 0) place.key_dot_query = overlap;
      place.key.set(results[KEY]), place.value[lane] = results[VALUE];
      place.halves.key[lane] = as_halves(results[KEY]), place.halves.query[lane] = as_halves(results[QUERY]);
    }
  }

  // operand = rms(output / √128) ⊙ silu(z), and the log gets δ. A warp takes a visit.
  INLINE void finish(int count, const Operand& operand) const {
    int lane = opaque(threadIdx.x) % 32;
#pragma unroll 1
    for (int at = warp_index(); at < count; at += HEAD_WARPS) {
      const Batch::Place& place = batch.places[at];
      if (!place.visit.has(Visit::OUTPUT)) continue;
      int node = place.visit.node();
      store4(layer.delta(node, index) + 4 * lane, place.inputs[VALUE][lane]);
      if (lane == 0) layer.gates(node)[index] = make_float2(place.beta, place.decay);
      operand.store(row_of(node), index, gated_output(place.output(place.inputs[VALUE][lane], place.inputs[QUERY][lane]), batch.norm[lane], place.gate[lane], weights.epsilon));
    }
  }
};
