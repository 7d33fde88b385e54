// A linear layer's product, with its bias and ReLU applied while each block is in the cache.
#include "linear.h"

#include "matmul.h"

namespace fastcl {

void linear(Address input, Address weight, bool transposed, Address bias, bool relu, Address gate,
            int64_t rows, int64_t depth, int64_t columns, Address output, Address workspace,
            int threads) {
  float* const packed = aligned(workspace);
  prefer_huge_pages(workspace, depth * columns * sizeof(float));
  prefer_huge_pages(output, rows * columns * sizeof(float));
  pack(at<float>(weight), transposed ? columns : depth, transposed ? depth : columns, transposed,
       packed, threads);
  // Small weights stay in the cache, and short blocks then keep the result there too.
  const int64_t height = depth * columns <= 1 << 17 ? 24 : kRowBlock;
  const auto finish = [=](int64_t row, int64_t left, int64_t right) {
    float* const to = at<float>(output) + row * columns;
    for_each_vector<float>(left, right, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
      Floats x = load(to + i, count);
      if (bias) x += load(at<float>(bias) + i, count);
      if (relu) x = x < 0 ? Floats{} : x;
      if (gate) x = load(at<float>(gate) + row * columns + i, count) == 0 ? Floats{} : x;
      store(to + i, x, count);
    });
  };
  const auto block = [=](int64_t top, int64_t bottom, int64_t left, int64_t right) {
    for (; top < bottom; top += height) {
      const int64_t count = std::min(height, bottom - top);
      multiply(at<float>(input) + top * depth, depth, packed + left * depth,
               at<float>(output) + top * columns + left, columns, count, depth, right - left,
               false);
      for (int64_t i = 0; (bias || relu || gate) && i < count; ++i) finish(top + i, left, right);
    }
  };
  threads = threads_for(rows * depth * columns, 1 << 18, threads);
  if (rows >= height * threads || columns < kPanel * threads) {
    parallel_ranges(rows, threads,
                    [&](int64_t top, int64_t bottom, int) { block(top, bottom, 0, columns); });
  } else {
    parallel_ranges(ceil_div(columns, kPanel), threads, [&](int64_t first, int64_t last, int) {
      block(0, rows, first * kPanel, std::min(last * kPanel, columns));
    });
  }
}

}  // namespace fastcl
