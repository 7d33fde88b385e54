// A weight's gradient, or the sum of its squared per-sample gradients, at the same
// 2 * samples * steps * rows * columns flops. A sample's gradient exists only in registers.
#include "outer.h"

#include "matmul.h"

namespace fastcl {
namespace {

constexpr int64_t kGrain = 1 << 18;
// `left` is packed in strips of whole tiles and whole vectors.
constexpr int64_t kStrip = 48;
constexpr int64_t kPackedFloats = 1 << 16;
constexpr int64_t kPiece = 256;

// Threads share a small result's samples, and a large one's rows.
int sample_parts(int64_t samples, int64_t steps, int64_t rows, int64_t columns, int threads) {
  threads = threads_for(samples * steps * rows * columns, kGrain, threads);
  return rows * columns <= 1 << 17 ? std::clamp<int64_t>(samples, 1, threads) : 1;
}

struct Outer {
  const float *left, *right;
  int64_t rows, columns;
  int64_t run;  // The steps of a sample, where its sum is to be squared; else 0.
  bool square_inputs;
  bool left_is_cached = false;  // Packing it would then be wasted work.

  // Adds depths [begin, end) to rows [top, bottom) of the result, or with `fresh`, sets them.
  void add(int64_t begin, int64_t end, int64_t top, int64_t bottom, bool fresh, float* result,
           float* left_sum) const {
    const int64_t piece = run ? std::max<int64_t>(kPiece / run, 1) * run : kPiece;
    const int64_t block = std::max<int64_t>(kPackedFloats / piece / kPanel, 1) * kPanel;
    float* const panels = scratch(piece * (block + kStrip));
    float* const strip = panels + piece * block;
    if (left_sum && fresh) std::fill(left_sum + top, left_sum + bottom, 0.f);
    if (fresh && (run || begin == end)) {
      std::fill(result + top * columns, result + bottom * columns, 0.f);
    }
    for (int64_t k = begin; k < end; k += piece) {
      const int64_t depth = std::min(piece, end - k);
      for (int64_t first = 0; first < columns; first += block) {
        const int64_t last = std::min(first + block, columns);
        for (int64_t column = first; column < last; column += kPanel) {
          pack_panel(right + k * columns + column, columns, depth,
                     std::min<int64_t>(kPanel, last - column), square_inputs,
                     panels + (column - first) * depth);
        }
        for (int64_t row = top; row < bottom; row += kStrip) {
          const int64_t height = std::min(kStrip, bottom - row);
          Operands operands{left + k * rows + row, 1, rows, panels, depth};
          if (!left_is_cached) {
            pack_panel(operands.a, rows, depth, height, square_inputs, strip);
            operands.a = strip, operands.a_step = round_up(height, kLanes<float>);
          }
          if (left_sum && first == 0) add_columns(operands, height, left_sum + row);
          add_strip(operands, height, last - first, !fresh || k > begin,
                    result + row * columns + first);
        }
      }
    }
  }

  void add_strip(const Operands& strip, int64_t height, int64_t width, bool add,
                 float* result) const {
    for (int64_t column = 0; column < width; column += kPanel) {
      for (int64_t row = 0; row < height;) {
        const int count = tile_height(height - row);
        const Operands operands{strip.a + row, 1, strip.a_step, strip.b + column * strip.depth,
                                strip.depth};
        const Tile tile{result + row * columns + column, columns, count,
                        int(std::min<int64_t>(kPanel, width - column))};
        run ? squared_products_tile(operands, tile, run) : product_tile(operands, tile, add);
        row += count;
      }
    }
  }

  static void add_columns(const Operands& strip, int64_t width, float* sums) {
    for_each_vector<float>(0, width, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
      const auto row = [&](int64_t k) FASTCL_INLINE_LAMBDA {
        return load(strip.a + k * strip.a_step + i, count);
      };
      Floats total{};
      int64_t k = 0;
      for (; k + 4 <= strip.depth; k += 4)
        total += (row(k) + row(k + 1)) + (row(k + 2) + row(k + 3));
      for (; k < strip.depth; ++k) total += row(k);
      store(sums + i, load(sums + i, count) + total, count);
    });
  }
};

}  // namespace

void add_cached_outer(const float* left, const float* right, int64_t depth, int64_t rows,
                      int64_t columns, bool fresh, float* result, float* left_sum) {
  Outer{left, right, rows, columns, 0, false, true}.add(0, depth, 0, rows, fresh, result, left_sum);
}

int64_t outer_workspace(int64_t samples, int64_t steps, int64_t rows, int64_t columns,
                        int threads) {
  return (sample_parts(samples, steps, rows, columns, threads) - 1) * rows * (columns + 1);
}

void outer_sum(Address left, Address right, int64_t samples, int64_t steps, int64_t rows,
               int64_t columns, bool square, Address result, Address left_sum, Address workspace,
               int threads) {
  // With one step, the square of a product is the product of the squares.
  const Outer outer{
      at<float>(left),     at<float>(right), rows, columns, square && steps > 1 ? steps : 0,
      square && steps == 1};
  const int64_t size = rows * columns;
  const int parts = sample_parts(samples, steps, rows, columns, threads);
  if (parts == 1) {
    if (!square) prefer_huge_pages(result, size * sizeof(float));
    threads = threads_for(samples * steps * size, kGrain, threads);
    return parallel_ranges(ceil_div(rows, 16), threads, [&](int64_t top, int64_t bottom, int) {
      outer.add(0, samples * steps, std::min(16 * top, rows), std::min(16 * bottom, rows), !square,
                at<float>(result), at<float>(left_sum));
    });
  }
  const auto partial = [&](int part) { return at<float>(workspace) + (part - 1) * (size + rows); };
  parallel_ranges(samples, parts, [&](int64_t begin, int64_t end, int part) {
    outer.add(begin * steps, end * steps, 0, rows, part || !square,
              part ? partial(part) : at<float>(result),
              part && left_sum ? partial(part) + size : at<float>(left_sum));
  });
  for (int part = 1; part < parts; ++part) {
    add_to(at<float>(result), partial(part), size);
    if (left_sum) add_to(at<float>(left_sum), partial(part) + size, rows);
  }
}

}  // namespace fastcl
