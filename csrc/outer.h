#pragma once

#include "runtime.h"

namespace fastcl {

// On this thread, for a `left` that is in its cache: adds left^T · right to `result`, and the sum
// of left's rows to `left_sum` if that is given. With `fresh` it sets them instead.
void add_cached_outer(const float* left, const float* right, int64_t depth, int64_t rows,
                      int64_t columns, bool fresh, float* result, float* left_sum);

// Floats of working memory that outer_sum needs.
int64_t outer_workspace(int64_t samples, int64_t steps, int64_t rows, int64_t columns, int threads);

// `left` is dense [samples, steps, rows] and `right` [samples, steps, columns]. With G(n) the sum
// over steps of sample n's outer products, `result` becomes the sum of G(n), and `left_sum`, if
// given, the sum of `left`; or, with `square`, the sum of G(n)^2 is added to `result`.
void outer_sum(Address left, Address right, int64_t samples, int64_t steps, int64_t rows,
               int64_t columns, bool square, Address result, Address left_sum, Address workspace,
               int threads);

}  // namespace fastcl
