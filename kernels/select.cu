// From logits to a token, its rivals and their log-sum-exp, by the rule of src/tree/sampling.rs.
//
// `reduce_logits` reads the logits once, with the whole card, and sums up each of at most 1024 stretches of the vocabulary.
// `choose` is one block per row with a thread per stretch; it goes back to the logits only in the stretches that matter.
//
// With penalties or masks (src/backend/steering.rs), those two first give the model's own log-probabilities. Then
// `steer` changes the logits in place, `reduce_logits` runs again, and `choose_steered` replaces the token.
#include "common/choices.cuh"
#include "common/gumbel.cuh"
#include "common/registers.cuh"

constexpr int THREADS = 1024;
constexpr float BANNED = -1e30f, LARGEST_PENALISED = 1e29f;

// A value and its token as one integer: a higher rank is a higher value, or the same value and a lower id.
typedef u64 Rank;

INLINE Rank rank_of(float value, u32 token) {
  u32 bits = __float_as_uint(value + 0);  // adding zero turns -0 into 0
  return (u64)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~token;
}
INLINE u32 token_of(Rank rank) { return ~(u32)rank; }
INLINE float value_of(Rank rank) {
  u32 bits = rank >> 32;
  return __uint_as_float(bits >> 31 ? bits & 0x7fffffff : ~bits);
}

// All relative to the stretch's best logit. `drawn` is its winner under noise, ranked by score.
struct Stretch {
  Rank best, drawn;
  float lowest;  // NaN if any logit is not finite
  float weight, tempered_weight, drawn_logit;
};

struct Vocabulary {
  Stretch* stretches;  // [row][THREADS]
  int size, stretch_length;

  INLINE int count() const { return (size + stretch_length - 1) / stretch_length; }

  // Calls visit(logit, token) for a stretch, dealt among a warp's lanes.
  template <class Visit>
  INLINE void each_in(const float* logits, int stretch, Visit visit) const {
    int end = min((stretch + 1) * stretch_length, size);
    for (int first = stretch * stretch_length + lane_index() * 8; first < end; first += 256) {
      float4 low = load4(logits + first), high = first + 4 < end ? load4(logits + first + 4) : zero4();
      float eight[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int i = 0; i < 8; i++)
        if (first + i < end) visit(eight[i], first + i);
    }
  }
};
MIRRORED(Vocabulary);

// A warp owns one stretch of one row. The finished logits are left in the product's first slice.
KERNEL(256, 4) reduce_logits(Frame pass, Product product, Vocabulary vocabulary, int first_row) {
  let_next_kernel_start();
  int row = first_row + blockIdx.y, stretch = blockIdx.x * 8 + warp_index();
  if (row >= pass->rows || stretch >= vocabulary.count()) return;
  const Member* member = pass->owner(row);
  Rule rule = member->rule;
  float inverse_temperature = 1 / member->temperature, *logits = product.row_at(row);
  u64 noise = pass->noise[row];
  pass.wait_for_inputs();

  // Each lane writes just the logits that it reads back below.
  if (product.slices > 1 || product.bias || rule == SHARED_NOISE) {
    int end = min((stretch + 1) * vocabulary.stretch_length, vocabulary.size);
    for (int first = stretch * vocabulary.stretch_length + lane_index() * 8; first < end; first += 256)
      for (int token = first; token < min(first + 8, end); token += 4) {
        float4 four = product.at4<2>(row, token);
        if (rule == SHARED_NOISE)
          four = four * inverse_temperature + make_float4(gumbel(noise, token), gumbel(noise, token + 1), gumbel(noise, token + 2),
                                               gumbel(noise, token + 3));
        store4(logits + token, four);
      }
  }

  Stretch own = {};
  float highest_negated = -3.4e38f, unless_finite = 0;
  vocabulary.each_in(logits, stretch, [&](float logit, int token) {
    own.best = Highest()(own.best, rank_of(logit, token));
    highest_negated = fmaxf(highest_negated, -logit), unless_finite += logit * 0;
  });
  own.best = across_lanes(own.best, Highest());
  own.lowest = across_lanes(unless_finite, Sum()) - across_lanes(highest_negated, Highest());

  float best = value_of(own.best);
  vocabulary.each_in(logits, stretch, [&](float logit, int token) {
    own.weight += quick_exp2((logit - best) * LOG2_E);
    if (rule != SAMPLE) return;
    float tempered = (logit - best) * inverse_temperature;
    own.tempered_weight += quick_exp2(tempered * LOG2_E);
    Rank drawn = rank_of(tempered + gumbel(noise, token), token);
    if (drawn > own.drawn) own.drawn = drawn, own.drawn_logit = logit;
  });
  own.weight = across_lanes(own.weight, Sum());
  own.tempered_weight = across_lanes(own.tempered_weight, Sum());
  // The lane that drew the winner also has its logit.
  bool won = own.drawn == across_lanes(own.drawn, Highest());
  if (rule == SAMPLE ? won : lane_index() == 0) vocabulary.stretches[row * THREADS + stretch] = own;
}

// One row's logits, as a block sees them. Neighbouring stretches go to different warps.
struct Row {
  const Vocabulary& vocabulary;
  const float* logits;
  Stretch own;  // zero beyond the vocabulary
  Rank best;
  Rank least;  // tokens that rank below it are banned

  // Calls visit(logit, token) for every stretch whose thread says it is `wanted`.
  template <class Visit>
  INLINE void scan(bool wanted, Visit visit) const {
    for (u32 lanes = __ballot_sync(ALL_LANES, wanted && own.best); lanes; lanes &= lanes - 1)
      vocabulary.each_in(logits, (__ffs(lanes) - 1) * 32 + warp_index(), visit);
  }

  template <class Visit>
  INLINE void each_from(Rank floor, Visit visit) const {
    scan(own.best >= floor, [&](float logit, int token) {
      if (rank_of(logit, token) >= floor) visit(logit, token);
    });
  }

  // A floor that exactly k tokens reach. If k is at most THREADS, they are left in `sorted`, best first.
  // If fewer than k are allowed, it is the floor of those, and `sorted` is not written.
  INLINE Rank floor_of_best(int k, Rank* sorted) const {
    __shared__ Rank found[THREADS];
    __shared__ int found_count;
    // The k best stretches hold at least k tokens, which is nearly always a close bound.
    Rank floor = least, ceiling = best + 1;
    if (k <= __syncthreads_count(own.best >= least))
      for (Rank above = ceiling; above - floor > 1;) {
        Rank middle = floor + (above - floor) / 2;
        int count = __syncthreads_count(own.best >= middle);
        (count >= k ? floor : above) = middle;
        if (count == k) break;
      }

    int count;
    for (Rank trial = floor;; trial = floor + (ceiling - floor) / 2) {
      __syncthreads();
      if (threadIdx.x == 0) found_count = 0;
      __syncthreads();
      each_from(trial, [&](float logit, int token) {
        int at = atomicAdd(&found_count, 1);
        if (at < THREADS) found[at] = rank_of(logit, token);
      });
      __syncthreads();
      count = found_count;
      if (count < k && trial == least) return least;
      (count >= k ? floor : ceiling) = trial;
      if (count == k || (count > k && count <= THREADS)) break;
    }
    if (count > THREADS) return floor;

    if (threadIdx.x < count) {
      int ahead = 0;
      for (int i = 0; i < count; i++) ahead += found[i] > found[threadIdx.x];
      sorted[ahead] = found[threadIdx.x];
    }
    __syncthreads();
    return sorted[k - 1];
  }

  INLINE float weight_from(Rank floor, float inverse_temperature) const {
    float weight = 0;
    each_from(floor, [&](float logit, int) { weight += quick_exp2((logit - value_of(best)) * inverse_temperature * LOG2_E); });
    return across_block(weight, Sum());
  }

  // The winner under noise among the tokens from `floor` up.
  INLINE u32 draw(Rank floor, float inverse_temperature, u64 noise) const {
    float offset = (value_of(own.best) - value_of(best)) * inverse_temperature;
    Rank reduced = rank_of(value_of(own.drawn) + offset, token_of(own.drawn));
    bool stands = own.best && rank_of(own.drawn_logit, token_of(own.drawn)) >= floor;
    Rank winner = across_block(stands ? reduced : 0, Highest());
    // A stretch whose winner is below the floor can only win if that winner would have.
    scan(own.best >= floor && reduced > winner, [&](float logit, int token) {
      if (rank_of(logit, token) < floor) return;
      winner = Highest()(winner, rank_of((logit - value_of(best)) * inverse_temperature + gumbel(noise, token), token));
    });
    return token_of(across_block(winner, Highest()));
  }

  INLINE u32 sample(const Member* member, u64 noise, Rank* sorted) const {
    float inverse_temperature = 1 / member->temperature;
    bool has_top_k = member->top_k > 0 && member->top_k < vocabulary.size;
    Rank floor = has_top_k ? floor_of_best(member->top_k, sorted) : least;
    float total = 0;
    if (member->top_p < 1) {
      float rescaled = own.tempered_weight * quick_exp2((value_of(own.best) - value_of(best)) * inverse_temperature * LOG2_E);
      total = has_top_k ? weight_from(floor, inverse_temperature) : across_block(own.best ? rescaled : 0, Sum());
    }
    if (member->min_p > 0) floor = Highest()(floor, rank_of(value_of(best) + member->temperature * logf(member->min_p), ~0u));

    // Top-p needs no sorting. The winner stands if the tokens ahead of it weigh too little to exclude it; if not, all
    // that top-p keeps lie ahead of it, and the draw is repeated among those.
    while (true) {
      u32 token = draw(floor, inverse_temperature, noise);
      if (member->top_p >= 1 || token == token_of(best)) return token;
      floor = rank_of(logits[token], token) + 1;
      if (weight_from(floor, inverse_temperature) < member->top_p * total) return token;
    }
  }
};

// The stretch that this thread of a choosing block stands for.
INLINE Stretch own_stretch(const Vocabulary& vocabulary, int row) {
  int stretch = lane_index() * 32 + warp_index();
  return stretch < vocabulary.count() ? vocabulary.stretches[row * THREADS + stretch] : Stretch{};
}

INLINE uint2 token_and_logit(u32 token, float logit) { return make_uint2(token, __float_as_uint(logit)); }

KERNEL(THREADS, 1) choose(Frame pass, Product product, Vocabulary vocabulary, uint2* choices) {
  __shared__ Rank sorted[THREADS];
  let_next_kernel_start();
  int index = blockIdx.x, top = pass->top;
  if (index >= pass->rows) return;
  pass.wait_for_inputs();
  Row row{vocabulary, product.row_at(index), own_stretch(vocabulary, index), 0, 1};
  choices += index * (CHOICE_HEAD + top);
  if (__syncthreads_count(row.own.lowest != row.own.lowest)) {
    if (threadIdx.x < CHOICE_HEAD + top) choices[threadIdx.x] = make_uint2(0, ~0u);
    return;
  }

  row.best = across_block(row.own.best, Highest());
  float highest = value_of(row.best);
  float lowest = -value_of(across_block(row.own.best ? rank_of(-row.own.lowest, 0) : 0, Highest()));
  float weight = across_block(row.own.best ? row.own.weight * expf(value_of(row.own.best) - highest) : 0, Sum());
  if (top > 1) row.floor_of_best(top, sorted);
  if (threadIdx.x < top) {
    Rank listed = top > 1 ? sorted[threadIdx.x] : row.best;
    choices[CHOICE_HEAD + threadIdx.x] = token_and_logit(token_of(listed), value_of(listed));
  }
  if (threadIdx.x == 0) {
    choices[1] = make_uint2(__float_as_uint(lowest), __float_as_uint(highest));
    choices[2] = make_uint2(__float_as_uint(logf(weight)), 0);
  }
  const Member* member = pass->owner(index);
  u32 token = member->rule == SAMPLE  ? row.sample(member, pass->noise[index], sorted)
              : member->rule == GIVEN ? (u32)pass->noise[index]
                                      : token_of(row.best);
  if (threadIdx.x == 0) choices[0] = token_and_logit(token, row.logits[token]);
}

struct Occurrences {
  u32 token, count, window_end;
};
static_assert(sizeof(Occurrences) == 12, "the host uploads three words for each token");

// The penalties and masks of one member. `mask_starts` is by its own rows.
struct Steering {
  const u32* tokens;  // by node
  const Occurrences* occurrences;
  const u32 *mask_starts, *masks;  // null without masks
  float* originals;                // [row − first_row][occurrence]: the logits before their penalties
  int first_row, occurrence_count, window;
  float presence, frequency, repeat;

  INLINE float penalised(const Member* member, int row, Occurrences entry, float logit) const {
    bool is_in_window = (u32)member->position(row) < entry.window_end;
    // The occurrences already count the root.
    for (int node = member->is_tree() ? member->first_node + row : 0, age = 0; node > 0; node = member->parent(node), age++)
      if (tokens[node] == entry.token) entry.count++, is_in_window |= age < window;
    if (is_in_window) logit = logit > 0 ? logit / repeat : logit * repeat;
    if (entry.count > 0) logit -= entry.count * frequency + presence;
    return fminf(fmaxf(logit, -LARGEST_PENALISED), LARGEST_PENALISED);
  }
};
MIRRORED(Steering);

// The blocks of one grid row share a row of logits. A logit is either banned or penalised, so it has one writer.
KERNEL(256, 4) steer(Frame pass, Product product, Vocabulary vocabulary, Steering steering) {
  let_next_kernel_start();
  int row = steering.first_row + blockIdx.y, first = blockIdx.x * 256 + threadIdx.x, stride = gridDim.x * 256;
  pass.wait_for_inputs();
  float* logits = product.row_at(row);
  const Member* member = pass->owner(row);
  int own_row = row - member->first_row;
  const u32* mask = steering.masks ? steering.masks + steering.mask_starts[own_row] : nullptr;
  auto is_banned = [&](int token) { return mask && !(mask[token / 32] >> token % 32 & 1); };
  for (int index = first; index < steering.occurrence_count; index += stride) {
    Occurrences entry = steering.occurrences[index];
    if (is_banned(entry.token)) continue;
    float logit = steering.originals[blockIdx.y * steering.occurrence_count + index] = logits[entry.token];
    logits[entry.token] = steering.penalised(member, own_row, entry, logit);
  }
  if (!mask) return;
  for (int token = first; token < vocabulary.size; token += stride)
    if (is_banned(token)) logits[token] = BANNED;
}

// Replaces the token that `choose` wrote, and gives it the logit that it had before any penalty.
KERNEL(THREADS, 1) choose_steered(Frame pass, Product product, Vocabulary vocabulary, Steering steering, uint2* choices) {
  __shared__ Rank sorted[THREADS];
  let_next_kernel_start();
  int index = steering.first_row + blockIdx.x;
  pass.wait_for_inputs();
  Row row{vocabulary, product.row_at(index), own_stretch(vocabulary, index), 0, rank_of(BANNED, 0) + 1};
  choices += index * (CHOICE_HEAD + pass->top);
  row.best = across_block(row.own.best, Highest());
  if (choices[1].y == ~0u) return;
  if (row.best < row.least) {
    __syncthreads();
    if (threadIdx.x == 0) choices[1].y = ~0u;
    return;
  }

  const Member* member = pass->owner(index);
  u32 token = member->rule == SAMPLE ? row.sample(member, pass->noise[index], sorted) : token_of(row.best);
  if (threadIdx.x == 0) choices[0] = token_and_logit(token, row.logits[token]);
  __syncthreads();
  for (int entry = threadIdx.x; entry < steering.occurrence_count; entry += THREADS)
    if (steering.occurrences[entry].token == token)
      choices[0] = token_and_logit(token, steering.originals[blockIdx.x * steering.occurrence_count + entry]);
}
