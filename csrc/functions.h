// Elementary functions on vectors of floats, good to about two units in the last place.
#pragma once

#include "simd.h"

namespace fastcl {

// Horner's rule, lowest power first.
template <class... Rest>
FASTCL_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return polynomial(x, rest...) * x + first;
  }
}

FASTCL_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Splits e^x into 2^n and e^r - 1, with |r| at most ln 2 / 2. It saturates near |x| = 87.
FASTCL_INLINE std::pair<Floats, Floats> exponential_parts(Floats x) {
  x = x > 87.f ? splat(87.f) : x;
  x = x < -87.f ? splat(-87.f) : x;
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves it, with the bias, in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const Floats series = polynomial(r, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  return {(Floats)((Words)shifted << 23), r + r * r * series};
}

FASTCL_INLINE Floats exponential(Floats x) {
  const auto [power, rest] = exponential_parts(x);
  return power * rest + power;
}

FASTCL_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

// By way of e^2x - 1, so that small values keep their digits.
FASTCL_INLINE Floats hyperbolic_tangent(Floats x) {
  const auto [power, rest] = exponential_parts(x + x);
  const Floats grown = power * rest + (power - 1);
  return grown / (grown + 2);
}

// For positive, normal x.
FASTCL_INLINE Floats logarithm(Floats x) {
  constexpr int32_t kRootHalf = 0x3f3504f3;
  const Ints exponent = ((Ints)x - kRootHalf) >> 23;
  const Floats mantissa = (Floats)((Words)x - ((Words)exponent << 23));
  const Floats z = (mantissa - 1) / (mantissa + 1);  // log m = 2 atanh z
  const Floats series = polynomial(z * z, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
  return to_floats(exponent) * 0.69314718f + z * series;
}

// The cosine and sine of a fraction of a turn in [0, 1].
FASTCL_INLINE std::pair<Floats, Floats> unit_circle(Floats turns) {
  const Ints quarter = __builtin_convertvector(turns * 4 + 0.5f, Ints);
  const Floats x = (turns * 4 - to_floats(quarter)) * 1.57079633f, x2 = x * x;
  const Floats cosine = polynomial(x2, 1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320);
  const Floats sine = x * polynomial(x2, 1.f, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880);
  const Words flip = ((Words)quarter & 2) << 30;
  return {(Floats)((Words)((quarter & 1) != 0 ? -sine : cosine) ^ flip),
          (Floats)((Words)((quarter & 1) != 0 ? cosine : sine) ^ flip)};
}

}  // namespace fastcl
