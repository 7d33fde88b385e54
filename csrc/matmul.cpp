// Matrix products against a packed right-hand side, at two flops per multiply-add.
#include "matmul.h"

namespace fastcl {
namespace {

constexpr int kLane = kLanes<float>;

template <class Body>
FASTCL_INLINE void with_tile_shape(const Tile& tile, Body body) {
  with_constant<kTileRows>(tile.rows, [&](auto rows) FASTCL_INLINE_LAMBDA {
    with_constant<kTileVectors>(ceil_div(tile.columns, kLane),
                                [&](auto vectors) FASTCL_INLINE_LAMBDA { body(rows, vectors); });
  });
}

template <int Vectors>
FASTCL_INLINE void put(const Tile& tile, int row, int vector, Floats sum, bool add) {
  float* const to = tile.c + row * tile.stride + vector * kLane;
  if (vector < Vectors - 1 || tile.columns == Vectors * kLane) {
    store(to, add ? load(to) + sum : sum);
  } else {
    const int count = tile.columns - vector * kLane;
    store(to, add ? load(to, count) + sum : sum, count);
  }
}

// By reference: copying the caller's structs would wait for the last tile's stores to finish.
template <int Rows, int Vectors>
__attribute__((noinline)) void product(const Operands& operands, const Tile& place, bool add) {
  const Tile tile = place;
  for (int row = 0; row < Rows; ++row) {
    for (int i = 0; i < Vectors * kLane; i += 16)
      __builtin_prefetch(tile.c + row * tile.stride + i);
  }
  multiply_tile<Rows, Vectors>(operands, [&](int row, int vector, Floats sum) FASTCL_INLINE_LAMBDA {
    put<Vectors>(tile, row, vector, sum, add);
  });
}

template <int Rows, int Vectors>
__attribute__((noinline)) void squared_products(const Operands& all, const Tile& place,
                                                int64_t run) {
  Operands operands = all;
  const Tile tile = place;
  Floats squares[Rows][Vectors] = {};
  const int64_t runs = operands.depth / run;
  operands.depth = run;
  for (int64_t i = 0; i < runs; ++i) {
    multiply_tile<Rows, Vectors>(operands,
                                 [&](int row, int vector, Floats sum)
                                     FASTCL_INLINE_LAMBDA { squares[row][vector] += sum * sum; });
    operands.a += run * operands.a_step;
    operands.b += run * Vectors * kLane;
  }
  for (int row = 0; row < Rows; ++row) {
    for (int v = 0; v < Vectors; ++v) put<Vectors>(tile, row, v, squares[row][v], true);
  }
}

// The panel's columns are the rows of `from`, each `depth` long.
void pack_transposed_panel(const float* from, int64_t depth, int64_t width, float* to) {
  const int64_t padded = round_up(width, kLane);
  for (int64_t column = 0; column < width; column += kLane) {
    for_each_vector<float>(0, depth, [&](int64_t k, auto count) FASTCL_INLINE_LAMBDA {
      Floats square[kLane];
      unrolled<kLane>([&](int i) FASTCL_INLINE_LAMBDA {
        square[i] = column + i < width ? load(from + (column + i) * depth + k, count) : Floats{};
      });
      transpose(square);
      unrolled<kLane>([&](int i) FASTCL_INLINE_LAMBDA {
        if (k + i < depth) store(to + (k + i) * padded + column, square[i]);
      });
    });
  }
}

}  // namespace

void product_tile(const Operands& operands, const Tile& tile, bool add) {
  with_tile_shape(tile, [&](auto rows, auto vectors) FASTCL_INLINE_LAMBDA {
    product<rows.value, vectors.value>(operands, tile, add);
  });
}

void squared_products_tile(const Operands& operands, const Tile& tile, int64_t run) {
  with_tile_shape(tile, [&](auto rows, auto vectors) FASTCL_INLINE_LAMBDA {
    squared_products<rows.value, vectors.value>(operands, tile, run);
  });
}

void pack_panel(const float* from, int64_t stride, int64_t depth, int64_t width, bool square,
                float* to) {
  for (int64_t k = 0; k < depth; ++k, from += stride, to += round_up(width, kLane)) {
    for_each_vector<float>(0, width, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
      __builtin_prefetch(from + 8 * stride + i);
      const Floats x = load(from + i, count);
      store(to + i, square ? x * x : x);
    });
  }
}

void pack(const float* matrix, int64_t rows, int64_t columns, bool transposed, float* to,
          int threads) {
  const int64_t depth = transposed ? columns : rows, width = transposed ? rows : columns;
  threads = threads_for(rows * columns, 32768, threads);
  parallel_ranges(ceil_div(width, kPanel), threads, [&](int64_t begin, int64_t end, int) {
    for (int64_t first = begin * kPanel; first < end * kPanel; first += kPanel) {
      const int64_t count = std::min<int64_t>(kPanel, width - first);
      if (transposed) {
        pack_transposed_panel(matrix + first * depth, depth, count, to + first * depth);
      } else {
        pack_panel(matrix + first, columns, depth, count, false, to + first * depth);
      }
    }
  });
}

void multiply(const float* a, int64_t a_stride, const float* packed, float* c, int64_t c_stride,
              int64_t rows, int64_t depth, int64_t columns, bool add) {
  const int64_t piece = ceil_div(depth, ceil_div(depth, kDepth));
  for (int64_t k = 0; k < depth; k += piece) {
    for (int64_t column = 0; column < columns; column += kPanel) {
      const int width = std::min<int64_t>(kPanel, columns - column);
      const float* const panel = packed + column * depth + k * round_up(width, kLane);
      for (int64_t row = 0; row < rows;) {
        const int height = tile_height(rows - row);
        product_tile({a + row * a_stride + k, a_stride, 1, panel, std::min(piece, depth - k)},
                     {c + row * c_stride + column, c_stride, height, width}, add || k > 0);
        row += height;
      }
    }
  }
}

}  // namespace fastcl
