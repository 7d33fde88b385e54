// Loops over rows of floats, a vector at a time.
#pragma once

#include "simd.h"

namespace fastcl {

// to[i] = body(from[i]...).
template <class Body, class... Rows>
FASTCL_INLINE void map_row(float* to, int64_t size, Body body, Rows... from) {
  for_each_vector<float>(0, size, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
    store(to + i, body(load(from + i, count)...), count);
  });
}

inline float row_sum(const float* row, int64_t size) {
  Floats sum{};
  for_each_vector<float>(
      0, size, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA { sum += load(row + i, count); });
  return sum_lanes(sum);
}

inline float dot(const float* a, const float* b, int64_t size) {
  Floats sum{};
  for_each_vector<float>(0, size, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
    sum += load(a + i, count) * load(b + i, count);
  });
  return sum_lanes(sum);
}

}  // namespace fastcl
