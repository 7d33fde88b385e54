#pragma once

#include "runtime.h"

namespace fastcl {

// Solves T x = b for `count` Hermitian positive definite Toeplitz matrices of one `size`, given by
// their first columns, each with `sides` right-hand sides. All are dense complex64. If `b` is the
// gradient of an `earlier` solution, `grad_columns` receives that of the columns.
void toeplitz_solve(Address columns, Address b, Address x, Address earlier, Address grad_columns,
                    int64_t count, int64_t sides, int64_t size, int threads);

}  // namespace fastcl
