#pragma once

#include "runtime.h"

namespace fastcl {

// output = input · weight^T + bias or, without `transposed`, input · weight + bias. All are dense,
// and `input` is [rows, depth]. `relu` clamps the result at 0; `gate`, if given, zeroes it wherever
// the gate is 0. The workspace holds depth * (columns + 16) + 16 floats.
void linear(Address input, Address weight, bool transposed, Address bias, bool relu, Address gate,
            int64_t rows, int64_t depth, int64_t columns, Address output, Address workspace,
            int threads);

}  // namespace fastcl
