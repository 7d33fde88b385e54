// Philox 4x32-10 (Salmon et al., 2011): the same stream as fastcl/ops/random.py and Triton's.
#pragma once

#include <array>

#include "functions.h"

namespace fastcl {

// The high and low words of a product, for one counter or a vector of them.
FASTCL_INLINE std::pair<uint32_t, uint32_t> wide_product(uint32_t a, uint32_t b) {
  return {uint64_t{a} * b >> 32, a * b};
}

FASTCL_INLINE std::pair<Words, Words> wide_product(Words a, uint32_t b) {
  using Longs = uint64_t __attribute__((vector_size(kVectorBytes)));
  const auto low_words_times_b = [b](Longs x) FASTCL_INLINE_LAMBDA {
#if defined(__AVX512F__)
    return (Longs)_mm512_maskz_mul_epu32(0xff, (__m512i)x, _mm512_set1_epi32(b));
#elif defined(__AVX2__)
    return (Longs)_mm256_mul_epu32((__m256i)x, _mm256_set1_epi32(b));
#else
    return (x & 0xffffffff) * b;
#endif
  };
  const Longs even = low_words_times_b((Longs)a), odd = low_words_times_b((Longs)a >> 32);
  return {(Words)(even >> 32 | (odd & ~uint64_t{0xffffffff})), a * b};
}

// Four random words for each `lane` of one `item` in one `stream`.
template <class W>
FASTCL_INLINE std::array<W, 4> philox(uint64_t seed, uint64_t item, uint32_t stream, W lane) {
  std::array<W, 4> x{W{} + uint32_t(item), W{} + uint32_t(item >> 32), W{} + stream, lane};
  uint32_t key0 = seed, key1 = seed >> 32;
  for (int round = 0; round < 10; ++round, key0 += 0x9e3779b9, key1 += 0xbb67ae85) {
    const auto [high0, low0] = wide_product(x[0], 0xd2511f53);
    const auto [high1, low1] = wide_product(x[2], 0xcd9e8d57);
    x = {high1 ^ x[1] ^ key0, low1, high0 ^ x[3] ^ key1, low0};
  }
  return x;
}

// A whole number below `bound`, from 63 random bits.
inline int64_t below(uint32_t high, uint32_t low, int64_t bound) {
  return (uint64_t{high >> 1} << 32 | low) % bound;
}

// Strictly between 0 and 1.
FASTCL_INLINE float uniform(uint32_t word) { return ((word >> 9) + 0.5f) * 0x1p-23f; }
FASTCL_INLINE Floats uniform(Words word) {
  return (to_floats((Ints)(word >> 9)) + 0.5f) * 0x1p-23f;
}

// Box and Muller's two standard normal values.
FASTCL_INLINE std::pair<Floats, Floats> normals(Words a, Words b) {
  const Floats radius = square_root(-2 * logarithm(uniform(a)));
  const auto [cosine, sine] = unit_circle(uniform(b));
  return {radius * cosine, radius * sine};
}

}  // namespace fastcl
