// The one matrix-product microkernel, and the packing of its right-hand side.
#pragma once

#include "runtime.h"

namespace fastcl {

// A tile of the result stays in registers: 24 of AVX-512's 32, or 12 of 16.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kVectorBytes == 64 ? 4 : 2;
constexpr int kPanel = kTileVectors * kLanes<float>;
// A panel this deep, and the rows that meet it, share the L2 cache.
constexpr int64_t kDepth = 512;
constexpr int64_t kRowBlock = 192;

template <int Size, class Body>
FASTCL_INLINE void unrolled(Body body) {
#pragma GCC unroll 32
  for (int i = 0; i < Size; ++i) body(i);
}

// A tile's operands: a[row * a_row + k * a_step] and a panel of b, both `depth` deep.
struct Operands {
  const float* a;
  int64_t a_row, a_step;
  const float* b;
  int64_t depth;
};

// Computes a tile, and hands each vector to epilogue(row, vector, sum).
template <int Rows, int Vectors, class Epilogue>
FASTCL_INLINE void multiply_tile(Operands operands, Epilogue epilogue) {
  Floats sums[Rows][Vectors] = {};
  const float *a = operands.a, *b = operands.b;
#pragma GCC unroll 2
  for (int64_t k = operands.depth; k > 0; --k, a += operands.a_step, b += Vectors * kLanes<float>) {
    Floats columns[Vectors];
    unrolled<Vectors>([&](int v)
                          FASTCL_INLINE_LAMBDA { columns[v] = load(b + v * kLanes<float>); });
    unrolled<Rows>([&](int row) FASTCL_INLINE_LAMBDA {
      const Floats value = splat(a[row * operands.a_row]);
      unrolled<Vectors>([&](int v) FASTCL_INLINE_LAMBDA { sums[row][v] += value * columns[v]; });
    });
  }
  unrolled<Rows>([&](int row) FASTCL_INLINE_LAMBDA {
    unrolled<Vectors>([&](int v) FASTCL_INLINE_LAMBDA { epilogue(row, v, sums[row][v]); });
  });
}

// Calls body(std::integral_constant) for a count from 1 to Most.
template <int Most, class Body>
FASTCL_INLINE void with_constant(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

// Where a tile goes: up to kTileRows rows, and up to kPanel columns.
struct Tile {
  float* c;
  int64_t stride;
  int rows, columns;
};

// The last seven or eight rows make two tiles that both keep the multipliers busy.
constexpr int tile_height(int64_t rows_left) {
  return rows_left <= kTileRows ? rows_left : rows_left <= kTileRows + 2 ? 4 : kTileRows;
}

// tile = product, or with `add`, tile += product.
void product_tile(const Operands& operands, const Tile& tile, bool add);

// tile += the sum of the squares of the products over each run of `run` depths.
void squared_products_tile(const Operands& operands, const Tile& tile, int64_t run);

// A packed [depth, columns] matrix is panels of kPanel columns, one after the other. The last may
// be narrower, and is padded with zeros to whole vectors.
constexpr int64_t packed_size(int64_t depth, int64_t columns) {
  return depth * round_up(columns, kLanes<float>);
}

// Packs one panel, of up to `width` columns, from rows that lie `stride` apart.
void pack_panel(const float* from, int64_t stride, int64_t depth, int64_t width, bool square,
                float* to);

// Packs a dense [rows, columns] matrix or, with `transposed`, its transpose.
void pack(const float* matrix, int64_t rows, int64_t columns, bool transposed, float* to,
          int threads);

// c = a · packed, or with `add`, c += a · packed, on this thread. `a` is [rows, depth].
void multiply(const float* a, int64_t a_stride, const float* packed, float* c, int64_t c_stride,
              int64_t rows, int64_t depth, int64_t columns, bool add);

}  // namespace fastcl
