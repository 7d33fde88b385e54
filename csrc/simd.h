// Vectors of the widest kind that this build's instruction set has, on GCC's and Clang's vector
// extensions. Half-precision values widen to float when loaded and round to nearest when stored.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define FASTCL_INLINE inline __attribute__((always_inline))
#define FASTCL_INLINE_LAMBDA __attribute__((always_inline))

namespace fastcl {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using HalfWords = uint16_t __attribute__((vector_size(kVectorBytes / 2)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// The type in which values stored as T are computed, and a vector of it.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
template <class T>
using Vec = std::conditional_t<std::is_same_v<T, double>, Doubles, Floats>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(Real<T>);

// Stands in for a count of lanes when it is all of them.
struct Full {};

FASTCL_INLINE Floats splat(float x) { return x - Floats{}; }
FASTCL_INLINE Doubles splat(double x) { return x - Doubles{}; }

FASTCL_INLINE Floats widen(HalfWords bits, BFloat16) {
#if defined(__AVX512F__)
  return (Floats)((Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)bits) << 16);
#elif defined(__AVX2__)
  return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#else
  return (Floats)(__builtin_convertvector(bits, Words) << 16);
#endif
}

FASTCL_INLINE HalfWords narrow(Floats x, BFloat16) {
  const Words bits = (Words)x;
  const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, HalfWords);
}

FASTCL_INLINE Floats widen(HalfWords bits, Float16) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)bits);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)bits);
#else
  const Words wide = __builtin_convertvector(bits, Words);
  const Words magnitude = (wide & 0x7fff) << 13;
  // The product moves the exponent's bias, and normalises subnormal values on the way.
  const Words finite = (Words)((Floats)magnitude * 0x1p112f);
  const Words value = (wide & 0x7c00) == 0x7c00 ? magnitude | 0x7f800000 : finite;
  return (Floats)(value | (wide & 0x8000) << 16);
#endif
}

FASTCL_INLINE HalfWords narrow(Floats x, Float16) {
#if defined(__AVX512F__)
  return (HalfWords)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (HalfWords)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  const Words bits = (Words)x & 0x7fffffff;
  const Floats magnitude = (Floats)bits;
  // Next to 0.5 a float's spacing is that of subnormal halves, so the sum does the rounding.
  const Words subnormal = (Words)(magnitude + 0.5f) - 0x3f000000;
  const Words normal = (bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  Words half = magnitude < 0x1p-14f ? subnormal : normal;
  half = magnitude >= 0x1p16f ? Words{} + 0x7c00 : half;
  half = x == x ? half : Words{} + 0x7e00;
  return __builtin_convertvector(half | (((Words)x >> 16) & 0x8000), HalfWords);
#endif
}

// A vector of T as it lies in memory.
template <class T>
using Stored = std::conditional_t<sizeof(T) == 2, HalfWords, Vec<T>>;

template <class T>
FASTCL_INLINE Stored<T> read(const T* from, Full) {
  Stored<T> x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class T>
FASTCL_INLINE void write(T* to, Stored<T> x, Full) {
  std::memcpy(to, &x, sizeof x);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
FASTCL_INLINE __m256i first_words(int count) {
  return (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count);
}
#endif

template <class T>
FASTCL_INLINE Stored<T> read(const T* from, int count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 2) {
    return (Stored<T>)_mm256_maskz_loadu_epi16((1u << count) - 1, from);
  } else {
    return (Stored<T>)_mm512_maskz_loadu_epi32((1u << count * sizeof(T) / 4) - 1, from);
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) > 2) {
    return (Stored<T>)_mm256_maskload_epi32((const int*)from, first_words(count * sizeof(T) / 4));
  }
#endif
  Stored<T> x{};
  std::memcpy(&x, from, count * sizeof(T));
  return x;
}

template <class T>
FASTCL_INLINE void write(T* to, Stored<T> x, int count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 2) {
    return _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)x);
  } else {
    return _mm512_mask_storeu_epi32(to, (1u << count * sizeof(T) / 4) - 1, (__m512i)x);
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) > 2) {
    return _mm256_maskstore_epi32((int*)to, first_words(count * sizeof(T) / 4), (__m256i)x);
  }
#endif
  std::memcpy(to, &x, count * sizeof(T));
}

// Lanes past `count` are zero, and their memory is not touched.
template <class T, class Count = Full>
FASTCL_INLINE Vec<T> load(const T* from, Count count = {}) {
  if constexpr (sizeof(T) == 2) {
    return widen(read(from, count), T{});
  } else {
    return read(from, count);
  }
}

// Returns the value as stored, after rounding to T.
template <class T, class Count = Full>
FASTCL_INLINE Vec<T> store(T* to, Vec<T> x, Count count = {}) {
  if constexpr (sizeof(T) == 2) {
    const HalfWords bits = narrow(x, T{});
    write(to, bits, count);
    return widen(bits, T{});
  } else {
    write(to, x, count);
    return x;
  }
}

// A store that skips the cache, and so need not read the line first. Call end_streaming() after.
template <class T, class Count>
FASTCL_INLINE void stream(T* to, Vec<T> x, Count count) {
#if defined(__AVX2__)
  if constexpr (sizeof(T) > 2 && std::is_same_v<Count, Full>) {
    if (reinterpret_cast<uintptr_t>(to) % kVectorBytes == 0) {
#if defined(__AVX512F__)
      return _mm512_stream_si512((__m512i*)to, (__m512i)x);
#else
      return _mm256_stream_si256((__m256i*)to, (__m256i)x);
#endif
    }
  }
#endif
  store(to, x, count);
}

FASTCL_INLINE void end_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// Calls body(index, count) for each vector of T in [begin, end).
template <class T, class Body>
FASTCL_INLINE void for_each_vector(int64_t begin, int64_t end, Body body) {
  int64_t i = begin;
  for (; i + kLanes<T> <= end; i += kLanes<T>) body(i, Full{});
  if (i < end) body(i, static_cast<int>(end - i));
}

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(V{}[0]);

template <class V>
FASTCL_INLINE V square_root(V x) {
#if defined(__AVX512F__)
  if constexpr (kLanesOf<V> == 16) return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  if constexpr (kLanesOf<V> == 8) return _mm256_sqrt_ps(x);
#endif
  for (int lane = 0; lane < kLanesOf<V>; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

template <class V>
FASTCL_INLINE V lane_numbers() {
  V lanes;
  for (int lane = 0; lane < kLanesOf<V>; ++lane) lanes[lane] = lane;
  return lanes;
}

// Lane i of the result is x[positions[i]], with positions rounded down and wrapped.
template <class V>
FASTCL_INLINE V pick_lanes(V x, V positions) {
  const auto indices = __builtin_convertvector(positions, decltype(x < x));
#if defined(__clang__)
  for (int i = 0; i < kLanesOf<V>; ++i) positions[i] = x[indices[i] % kLanesOf<V>];
  return positions;
#else
  return __builtin_shuffle(x, indices);
#endif
}

template <class V>
FASTCL_INLINE V finite_or_zero(V x) {
  return x - x == 0 ? x : V{};
}

template <int Offset, class V, size_t... Lane>
FASTCL_INLINE V alternate_lanes(V a, V b, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (2 * Lane + Offset)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(2 * Lane + Offset)...});
#endif
}

// The sums of neighbouring lanes: those of `a`, then those of `b`.
template <class V>
FASTCL_INLINE V pair_sums(V a, V b) {
  constexpr auto lanes = std::make_index_sequence<kLanesOf<V>>{};
  return alternate_lanes<0>(a, b, lanes) + alternate_lanes<1>(a, b, lanes);
}

// Transposes a square of as many vectors as they have lanes.
FASTCL_INLINE void transpose(Floats* rows) {
  constexpr int kSize = kLanes<float>;
  constexpr auto lanes = std::make_index_sequence<kSize>{};
#pragma GCC unroll 4
  for (int left = kSize; left > 1; left /= 2) {
    Floats next[kSize];
#pragma GCC unroll 8
    for (int i = 0; i < kSize / 2; ++i) {
      next[i] = alternate_lanes<0>(rows[2 * i], rows[2 * i + 1], lanes);
      next[i + kSize / 2] = alternate_lanes<1>(rows[2 * i], rows[2 * i + 1], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSize; ++i) rows[i] = next[i];
  }
}

template <class V>
FASTCL_INLINE auto sum_lanes(V x) {
  for (int left = kLanesOf<V>; left > 1; left /= 2) x = pair_sums(x, x);
  return x[0];
}

// Lane i of the result is the sum of run i, when `vectors` holds equal runs back to back.
// `count` is a power of two, and the vectors are overwritten.
template <class V>
FASTCL_INLINE V sum_runs(V* vectors, int count) {
  for (; count > 1; count /= 2) {
    for (int i = 0; i < count / 2; ++i) vectors[i] = pair_sums(vectors[2 * i], vectors[2 * i + 1]);
  }
  return vectors[0];
}

}  // namespace fastcl
