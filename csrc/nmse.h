#pragma once

#include "runtime.h"

namespace fastcl {

// Inputs are dense [samples, width] or, with `parts` above 0, [width / parts, samples, parts].
// Each sample gets its NMSE in `losses`, and in `inverse_norms`
// 1 / |target|, or 0 if it has no NMSE. `total`, if given, receives the mean or the
// sum. `grad`, if given, receives d total / d prediction on the assumption that every sample
// counts; it needs `parts` to be 0. Returns how many do.
int64_t nmse_forward(int dtype, Address prediction, Address target, int64_t samples, int64_t width,
                     int parts, Address losses, Address inverse_norms, Address total, bool mean,
                     Address grad, int threads);

// Sample i is weighted by scale * upstream[i * upstream_stride]. Either gradient may be absent.
void nmse_backward(int dtype, Address prediction, Address target, int64_t samples, int64_t width,
                   int parts, Address losses, Address inverse_norms, Address upstream,
                   int64_t upstream_stride, double scale, Address grad_prediction,
                   Address grad_target, int threads);

}  // namespace fastcl
