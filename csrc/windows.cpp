// Gathers windows of a complex series, adds noise to their history and scales them to unit power.
// Each value is read from memory once and written once; the passes in between stay in the cache.
#include "windows.h"

#include "random.h"

namespace fastcl {
namespace {

constexpr int64_t kGrain = 4096;

float peak_of(const float* values, int64_t rows, int64_t stride, int64_t width) {
  Floats peaks{};
  for (int64_t row = 0; row < rows; ++row) {
    for_each_vector<float>(0, width, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
      const Floats size = (Floats)((Words)load(values + row * stride + i, count) & 0x7fffffff);
      peaks = size > peaks ? size : peaks;
    });
  }
  float peak = 0;
  for (int lane = 0; lane < kLanes<float>; ++lane) peak = std::max(peak, peaks[lane]);
  return peak;
}

// Packs the rows, times `gain`, and returns their sum of squares.
float copy_rows(const float* from, int64_t rows, int64_t stride, int64_t width, float gain,
                float* to) {
  Floats squares{};
  for (int64_t row = 0; row < rows; ++row) {
    for_each_vector<float>(0, width, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
      const Floats x = gain * load(from + row * stride + i, count);
      store(to + row * width + i, x, count);
      squares += x * x;
    });
  }
  return sum_lanes(squares);
}

// Each Philox counter serves one value in each quarter. Returns the new sum of squares.
float add_noise(float* values, int64_t size, float deviation, uint64_t seed, uint64_t item) {
  const int64_t quarter = ceil_div(size, 4);
  const Words lanes = lane_numbers<Words>();
  Floats squares{};
  for (int64_t i = 0; i < quarter; i += kLanes<float>) {
    const auto words = philox(seed, item, 1, lanes + uint32_t(i));
    const auto [a, b] = normals(words[0], words[1]);
    const auto [c, d] = normals(words[2], words[3]);
    const Floats noise[] = {a, b, c, d};
    for (int part = 0; part < 4; ++part) {
      float* const to = values + part * quarter + i;
      const int64_t left = std::min(quarter, size - part * quarter) - i;
      Floats x{};
      if (left >= kLanes<float>) {
        x = store(to, load(to) + deviation * noise[part]);
      } else if (left > 0) {
        store(to, load(to, int(left)) + deviation * noise[part], int(left));
        x = load(to, int(left));
      }
      squares += x * x;
    }
  }
  return sum_lanes(squares);
}

}  // namespace

void cut_windows(const Series& series, int64_t first, int64_t count, bool random, double low_snr,
                 double high_snr, Address history, Address future, int threads) {
  const int64_t width = series.width, stride = series.channels * width;
  const int64_t size = series.window * width;
  const auto words_of = [&](uint64_t item) { return philox(series.seed, item, 0, uint32_t{0}); };
  const auto locate = [&](int64_t item) {
    const auto words = words_of(item);
    const int64_t index =
        random ? below(words[0], words[1], series.start_count * series.channels) : item;
    const int64_t start = at<int64_t>(series.starts)[index / series.channels];
    return at<float>(series.values) + start * stride + index % series.channels * width;
  };
  prefer_huge_pages(history, count * size * sizeof(float));
  threads = threads_for(count * size, kGrain, threads);
  parallel_ranges(count, threads, [&](int64_t begin, int64_t end, int) {
    const float* next = begin < end ? locate(first + begin) : nullptr;
    for (int64_t sample = begin; sample < end; ++sample) {
      const float* const from = next;
      float* const to = at<float>(history) + sample * size;
      const float peak = peak_of(from, series.window, stride, width);
      if (sample + 1 < end) {
        // Its rows lie far apart, where the hardware does not look ahead.
        next = locate(first + sample + 1);
        for (int64_t row = 0; row < series.window + series.horizon; ++row) {
          for (int64_t i = 0; i < std::min<int64_t>(width + 15, 64); i += 16) {
            __builtin_prefetch(next + row * stride + i);
          }
        }
      }
      // Dividing by the peak first keeps the squares of raw gains in range.
      const float unit = 1 / std::max(peak, std::numeric_limits<float>::min());
      float energy = copy_rows(from, series.window, stride, width, unit, to);
      if (low_snr < INFINITY) {
        const double snr = low_snr + (high_snr - low_snr) * uniform(words_of(first + sample)[2]);
        const float deviation = std::sqrt(energy / size * std::exp(-0.23025850929940457 * snr));
        energy = add_noise(to, size, deviation, series.seed, first + sample);
      }
      const float gain = energy == 0 ? 0 : 1 / std::sqrt(2 * energy / size);
      copy_rows(to, 1, 0, size, gain, to);
      copy_rows(from + series.window * stride, series.horizon, stride, width, gain * unit,
                at<float>(future) + sample * series.horizon * width);
    }
  });
}

}  // namespace fastcl
