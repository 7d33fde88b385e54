// All the rounds of fastcl.nn.LearnedWiener and its last filter, a sample at a time. That module is
// the specification, and the names here are its names. A sample's spectra stay in the cache.
#include "wiener.h"

#include <array>

#include "functions.h"
#include "linear.h"
#include "matmul.h"
#include "rows.h"
#include "toeplitz.h"

namespace fastcl {
namespace {

constexpr int64_t kChunk = 24;  // Modes at a time: whole tiles of products, and of systems.
constexpr int kStatistics = 10, kShares = 12;
constexpr float kModeFloor = 1e-5f, kTiny = 1e-4f;

template <class V>
FASTCL_INLINE V evidence_ratio(V found, V expected) {
  return (found + 0.05f * expected + kTiny) / (1.05f * expected + kTiny);
}

// With no memory, it only counts.
struct Arena {
  float* memory;
  int64_t used = 0;
  float* take(int64_t floats) {
    const int64_t start = std::exchange(used, used + round_up(floats, 16));
    return memory ? memory + start : nullptr;
  }
};

// One thread's working memory, and the work on a sample.
struct Sample : Wiener {
  Arena arena;
  int64_t modes = blocks * antennas, groups = antennas + blocks + 1;
  int64_t floats = 2 * window, lag_floats = 2 * (window + horizon);
  float* packed_lags = arena.take(packed_size(bins, lag_floats));
  float* packed_real = arena.take(packed_size(floats, bins));
  float* packed_imaginary = arena.take(packed_size(floats, bins));
  float* packed_blur = arena.take(packed_size(bins, bins));
  // For each mode. After the modes come the sums for each antenna mode, each block mode and all.
  float* log_spectrum = arena.take(modes * bins);
  float* found = arena.take((modes + groups) * bins);
  float* expected = arena.take((modes + groups) * bins);
  float* freedom = arena.take(modes + groups);
  float *power = arena.take(modes), *level = arena.take(modes), *noise_ratio = arena.take(modes);
  float *common = arena.take(bins), *crowding = arena.take(bins);
  // For each mode of a chunk.
  float *spectrum = arena.take(kChunk * bins), *noise = arena.take(kChunk);
  float *lags = arena.take(kChunk * lag_floats), *column = arena.take(kChunk * floats);
  float *sides = arena.take(2 * kChunk * floats), *solved = arena.take(3 * kChunk * floats);
  float *real = arena.take(3 * kChunk * bins), *imaginary = arena.take(3 * kChunk * bins);
  float *own = arena.take(2 * kChunk * bins), *blurred = arena.take(2 * kChunk * bins);
  float *statistics = arena.take(kChunk * kStatistics), *mix = arena.take(kChunk * kShares);
  float *first = arena.take(kChunk * hidden), *second = arena.take(kChunk * hidden);
  float *steering = arena.take(hidden), *ramp = arena.take(floats);
  float* for_linear = arena.take((context + hidden + kStatistics) * (hidden + kShares + 16) + 16);
  float log_noise = 0;

  void prepare() {
    pack(at<float>(to_lags), bins, lag_floats, false, packed_lags, 1);
    pack(at<float>(to_bins), floats, bins, false, packed_real, 1);
    pack(at<float>(to_bins) + floats * bins, floats, bins, false, packed_imaginary, 1);
    pack(at<float>(blur), bins, bins, false, packed_blur, 1);
    for (int64_t i = 0; i < floats; ++i) ramp[i] = window - 2 * (i / 2);
    std::fill_n(sides, 2 * kChunk * floats, 0.f);
    for (int64_t i = 0; i < kChunk; ++i) sides[(2 * i + 1) * floats] = 1;
  }

  template <class Body>
  void for_each_chunk(Body body) {
    for (int64_t start = 0; start < modes; start += kChunk) {
      body(start, std::min(kChunk, modes - start));
    }
  }

  std::array<int64_t, 3> groups_of(int64_t mode) const {
    return {modes + mode % antennas, modes + antennas + mode / antennas, modes + groups - 1};
  }

  void covariance(int64_t start, int64_t count) {
    map_row(
        spectrum, count * bins, [](Floats x) { return exponential(x); },
        log_spectrum + start * bins);
    multiply(spectrum, bins, packed_lags, lags, lag_floats, count, bins, lag_floats, false);
    const float least = std::exp(log_noise);
    for (int64_t i = 0; i < count; ++i) {
      noise[i] = least + kModeFloor * row_sum(spectrum + i * bins, bins) / bins;
      std::copy_n(lags + i * lag_floats, floats, column + i * floats);
      column[i * floats] += noise[i];
    }
  }

  void solve(const float* right, int64_t count, int64_t each) {
    toeplitz_solve(address_of(column), address_of(right), address_of(solved), 0, 0, count, each,
                   window, 1);
  }

  void fit(const float* series, int64_t start, int64_t count) {
    covariance(start, count);
    for (int64_t i = 0; i < count; ++i) {
      std::copy_n(series + (start + i) * floats, floats, sides + 2 * i * floats);
    }
    solve(sides, count, 2);
    for (int64_t i = 0; i < count; ++i) {
      const float *const whitened = solved + 2 * i * floats, *const inverse = whitened + floats;
      float* const ramped = solved + (2 * count + i) * floats;
      const float corner = inverse[0];
      map_row(ramped, floats, [=](Floats x, Floats y) { return x * (y / corner); }, inverse, ramp);
      noise_ratio[start + i] = (noise[i] * dot(whitened, whitened, floats) + 0.1f) /
                               (noise[i] * std::abs(dot(inverse, ramped, floats)) + 0.1f);
    }
    multiply(solved, floats, packed_real, real, bins, 3 * count, floats, bins, false);
    multiply(solved, floats, packed_imaginary, imaginary, bins, 3 * count, floats, bins, false);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t whitened = 2 * i * bins, inverse = whitened + bins;
      const int64_t ramped = (2 * count + i) * bins, row = (start + i) * bins;
      map_row(
          found + row, bins, [](Floats s, Floats x, Floats y) { return s * (x * x + y * y); },
          spectrum + i * bins, real + whitened, imaginary + whitened);
      map_row(
          expected + row, bins,
          [](Floats s, Floats a, Floats b, Floats c, Floats d) {
            const Floats sum = a * b + c * d;
            return s * (sum < 0 ? -sum : sum);
          },
          spectrum + i * bins, real + inverse, real + ramped, imaginary + inverse,
          imaginary + ramped);
      for (int64_t group : groups_of(start + i)) {
        add_to(found + group * bins, found + row, bins);
        add_to(expected + group * bins, expected + row, bins);
      }
    }
  }

  // Leaves the groups' evidence in place of what was found in them.
  void pool() {
    const int64_t all = modes + groups - 1;
    map_row(noise_ratio, modes, [](Floats x) { return logarithm(x); }, noise_ratio);
    for (int64_t i = 0; i <= all; ++i) freedom[i] = row_sum(expected + i * bins, bins) / bins;
    map_row(
        found + modes * bins, groups * bins,
        [](Floats x, Floats y) { return logarithm(evidence_ratio(x, y)); }, found + modes * bins,
        expected + modes * bins);
    map_row(
        crowding, bins, [&](Floats x) { return logarithm(x / freedom[all] + 0.01f); },
        expected + all * bins);
    std::fill_n(common, bins, 0.f);
    for (int64_t i = 0; i < modes; ++i) {
      const float mean = level[i] = row_sum(log_spectrum + i * bins, bins) / bins;
      const float weight = freedom[i] / freedom[all];
      map_row(
          common, bins, [=](Floats sum, Floats x) { return sum + (x - mean) * weight; }, common,
          log_spectrum + i * bins);
    }
  }

  void layer(const float* from, const Address* weights, Address bias, int64_t rows, int64_t inputs,
             int64_t outputs, float* to) {
    linear(address_of(from), weights[0], true, bias, false, 0, rows, inputs, outputs,
           address_of(to), address_of(for_linear), 1);
  }

  void choose_mix(const Address* weights, float pooled_ratio, int64_t start, int64_t count) {
    for (int64_t i = 0, mode = start; i < count; ++i, ++mode) {
      const auto [antenna, block, all] = groups_of(mode);
      const float ratio = evidence_ratio(row_sum(found + mode * bins, bins), freedom[mode] * bins);
      // Each statistic is gain * log(argument) + offset.
      constexpr float kThird = 1.f / 3;
      constexpr float gains[kStatistics] = {.25f, .25f, 0, 1, 0, 0, .5f, kThird, kThird, kThird};
      const float arguments[kStatistics] = {power[mode] + kTiny,
                                            power[mode] + kTiny,
                                            1,
                                            ratio,
                                            1,
                                            1,
                                            freedom[mode] + 0.01f,
                                            freedom[antenna] + 0.01f,
                                            freedom[block] + 0.01f,
                                            freedom[all] + 0.01f};
      const float offsets[kStatistics] = {
          -log_noise / 4, 0, (level[mode] - log_noise) / 4, 0, noise_ratio[mode], pooled_ratio};
      map_row(
          statistics + i * kStatistics, kStatistics,
          [](Floats gain, Floats x, Floats offset) { return gain * logarithm(x) + offset; }, gains,
          arguments, offsets);
    }
    const auto silu = [](Floats x) { return x * sigmoid(x); };
    layer(statistics, weights, address_of(steering), count, kStatistics, hidden, first);
    map_row(first, count * hidden, silu, first);
    layer(first, weights + 4, weights[5], count, hidden, hidden, second);
    map_row(second, count * hidden, silu, second);
    layer(second, weights + 6, weights[7], count, hidden, kShares, mix);
  }

  // Returns the sum of the modes' steps for the noise.
  float update(int64_t start, int64_t count) {
    float* const shape = own + count * bins;
    map_row(
        own, count * bins, [](Floats x, Floats y) { return logarithm(evidence_ratio(x, y)); },
        found + start * bins, expected + start * bins);
    for (int64_t i = 0; i < count; ++i) {
      const float mean = level[start + i];
      map_row(
          shape + i * bins, bins, [=](Floats x) { return (x - mean) / 4; },
          log_spectrum + (start + i) * bins);
    }
    multiply(own, bins, packed_blur, blurred, bins, 2 * count, bins, bins, false);
    float step = 0;
    for (int64_t i = 0; i < count; ++i) {
      const auto [antenna, block, all] = groups_of(start + i);
      float *const row = log_spectrum + (start + i) * bins, *const shares = mix + i * kShares;
      const float constant = shares[9] * statistics[i * kStatistics + 3] + shares[10];
      shares[5] /= 4;
      map_row(
          row, bins,
          [=](Floats x, auto... terms) {
            const float* share = shares;
            x += constant, ((x += *share++ * terms), ...);
            return x < -25 ? splat(-25.f) : x > 20 ? splat(20.f) : x;
          },
          row, own + i * bins, found + antenna * bins, found + block * bins, found + all * bins,
          shape + i * bins, common, blurred + (count + i) * bins, blurred + i * bins, crowding);
      step += shares[11] * noise_ratio[start + i];
    }
    return step;
  }

  void round(const float* series, const float* guidance, const Address* weights) {
    std::fill_n(found + modes * bins, groups * bins, 0.f);
    std::fill_n(expected + modes * bins, groups * bins, 0.f);
    for_each_chunk([&](int64_t start, int64_t count) { fit(series, start, count); });
    pool();
    layer(guidance, weights + 2, weights[3], 1, context, hidden, steering);
    add_to(steering, at<float>(weights[1]), hidden);
    const float pooled_ratio = row_sum(noise_ratio, modes) / modes;
    float step = 0;
    for_each_chunk([&](int64_t start, int64_t count) {
      choose_mix(weights, pooled_ratio, start, count);
      step += update(start, count);
    });
    log_noise = std::clamp(log_noise + step / modes, -12.f, 3.f);
  }

  void filter(const float* series, int64_t start, int64_t count, float* future) {
    covariance(start, count);
    solve(series + start * floats, count, 1);
    for (int64_t i = 0; i < count; ++i) {
      // The taps, reversed: conjugated for the real part, and swapped for the imaginary one.
      const float* const taps = solved + i * floats;
      for (int64_t j = 0; j < floats; j += 2) {
        real[j] = imaginary[j + 1] = taps[floats - 2 - j];
        real[j + 1] = -(imaginary[j] = taps[floats - 1 - j]);
      }
      for (int64_t ahead = 1; ahead <= horizon; ++ahead) {
        const float* const correlation = lags + i * lag_floats + 2 * ahead;
        float* const to = future + 2 * ((start + i) * horizon + ahead - 1);
        to[0] = dot(correlation, real, floats), to[1] = dot(correlation, imaginary, floats);
      }
    }
  }
};

int parts_for(const Wiener& sizes) { return threads_for(sizes.batch, 1, sizes.threads); }

}  // namespace

int64_t wiener_workspace(const Wiener& sizes) {
  return parts_for(sizes) * Sample{sizes, {nullptr}}.arena.used + 16;
}

void wiener_predict(const Wiener& sizes, Address series, Address log_spectrum, Address log_noise,
                    Address context, std::vector<Address> weights, Address future,
                    Address workspace) {
  const int64_t part_floats = Sample{sizes, {nullptr}}.arena.used;
  parallel_ranges(sizes.batch, parts_for(sizes), [&](int64_t begin, int64_t end, int part) {
    Sample s{sizes, {aligned(workspace) + part * part_floats}};
    s.prepare();
    for (int64_t index = begin; index < end; ++index) {
      const float* const values = at<float>(series) + index * s.modes * s.floats;
      std::copy_n(at<float>(log_spectrum) + index * s.modes * s.bins, s.modes * s.bins,
                  s.log_spectrum);
      s.log_noise = at<float>(log_noise)[index];
      for (int64_t i = 0; i < s.modes; ++i) {
        s.power[i] = dot(values + i * s.floats, values + i * s.floats, s.floats) / s.window;
      }
      for (size_t i = 0; i < weights.size(); i += 8) {
        s.round(values, at<float>(context) + index * s.context, &weights[i]);
      }
      s.for_each_chunk([&](int64_t start, int64_t count) {
        s.filter(values, start, count, at<float>(future) + index * s.modes * 2 * s.horizon);
      });
    }
  });
}

}  // namespace fastcl
