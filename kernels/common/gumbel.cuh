// The noise that a sample adds to a token's logit. `Noise::gumbel` in src/tree/sampling.rs is its twin.
#include "common/base.cuh"

INLINE float gumbel(u64 noise, u32 token) {
  u64 bits = noise + (token + 1ull) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  float uniform = fminf(((float)(u32)((bits ^ bits >> 31) >> 32) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  return -logf(-log1pf(-uniform));
}
