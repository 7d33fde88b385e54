// The rounds of fastcl.nn.LearnedWiener and its last filter, on one sample. That module is the
// specification, and the names here are its names. A sample's spectra stay in the cache.
#pragma once

#include <array>
#include <tuple>

#include "functions.h"
#include "linear.h"
#include "matmul.h"
#include "rows.h"
#include "toeplitz.h"
#include "wiener.h"

namespace fastcl::wiener {

constexpr int64_t kChunk = 24;  // Modes at a time: whole tiles of products, and of systems.
constexpr int kStatistics = 10, kShares = 12;
constexpr int kTerms = 9, kModeShare = 9, kConstantShare = 10, kNoiseShare = 11;
constexpr int kWeightsPerRound = 8;
constexpr float kModeFloor = 1e-5f, kTiny = 1e-4f;
constexpr float kLeastSpectrum = -25, kMostSpectrum = 20, kLeastNoise = -12, kMostNoise = 3;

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
  bool keeps_fits = false;  // Every chunk's, for the backward pass.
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
  float* evidence = arena.take(groups * bins);
  float *common = arena.take(bins), *crowding = arena.take(bins);
  // What fit() leaves for a chunk, and where the first chunk's is.
  struct Fit {
    float *spectrum, *noise, *column, *solved, *real, *imaginary;
  };
  int64_t kept = keeps_fits ? modes : kChunk;
  Fit fits{arena.take(kept * bins),     arena.take(kept),
           arena.take(kept * floats),   arena.take(3 * kept * floats),
           arena.take(3 * kept * bins), arena.take(3 * kept * bins)};
  // For each mode of a chunk.
  float *lags = arena.take(kChunk * lag_floats), *sides = arena.take(2 * kChunk * floats);
  float *own = arena.take(2 * kChunk * bins), *blurred = arena.take(2 * kChunk * bins);
  float *statistics = arena.take(kChunk * kStatistics), *mix = arena.take(kChunk * kShares);
  float *first = arena.take(kChunk * hidden), *second = arena.take(kChunk * hidden);
  float *first_active = arena.take(kChunk * hidden), *second_active = arena.take(kChunk * hidden);
  float *steering = arena.take(hidden), *ramp = arena.take(floats);
  float* for_linear = arena.take((context + hidden + kStatistics) * (hidden + kShares + 16) + 16);
  float log_noise = 0, pooled_ratio = 0;

  void prepare() {
    pack(at<float>(to_lags), bins, lag_floats, false, packed_lags, 1);
    pack(at<float>(to_bins), floats, bins, false, packed_real, 1);
    pack(at<float>(to_bins) + floats * bins, floats, bins, false, packed_imaginary, 1);
    pack(at<float>(blur), bins, bins, false, packed_blur, 1);
    for (int64_t i = 0; i < floats; ++i) ramp[i] = window - 2 * (i / 2);
    std::fill_n(sides, 2 * kChunk * floats, 0.f);
    for (int64_t i = 0; i < kChunk; ++i) sides[(2 * i + 1) * floats] = 1;
  }

  void start_with(const float* series) {
    for (int64_t i = 0; i < modes; ++i) {
      power[i] = dot(series + i * floats, series + i * floats, floats) / window;
    }
  }

  void set_estimate(const float* spectra, float noise) {
    std::copy_n(spectra, modes * bins, log_spectrum);
    log_noise = noise;
  }

  // The estimate that a round leaves: the spectra, then the noise.
  float* stage(Address stages, int64_t index, int64_t round) const {
    return at<float>(stages) + (index * rounds + round) * (modes * bins + 1);
  }

  Fit fit_at(int64_t start) const {
    const int64_t i = keeps_fits ? start : 0;
    return {fits.spectrum + i * bins,     fits.noise + i,           fits.column + i * floats,
            fits.solved + 3 * i * floats, fits.real + 3 * i * bins, fits.imaginary + 3 * i * bins};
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

  void covariance(const Fit& fit, int64_t start, int64_t count) {
    float *const spectrum = fit.spectrum, *const noise = fit.noise, *const column = fit.column;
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

  void solve(const Fit& fit, const float* right, int64_t count, int64_t each) {
    toeplitz_solve(address_of(fit.column), address_of(right), address_of(fit.solved), 0, 0, count,
                   each, window, 1);
  }

  void fit(const float* series, int64_t start, int64_t count) {
    const Fit chunk = fit_at(start);
    const auto [spectrum, noise, column, solved, real, imaginary] = chunk;
    covariance(chunk, start, count);
    for (int64_t i = 0; i < count; ++i) {
      std::copy_n(series + (start + i) * floats, floats, sides + 2 * i * floats);
    }
    solve(chunk, sides, count, 2);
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

  void pool() {
    const int64_t all = modes + groups - 1;
    map_row(noise_ratio, modes, [](Floats x) { return logarithm(x); }, noise_ratio);
    pooled_ratio = row_sum(noise_ratio, modes) / modes;
    for (int64_t i = 0; i <= all; ++i) freedom[i] = row_sum(expected + i * bins, bins) / bins;
    map_row(
        evidence, groups * bins, [](Floats x, Floats y) { return logarithm(evidence_ratio(x, y)); },
        found + modes * bins, expected + modes * bins);
    map_row(
        crowding, bins, [&](Floats x) { return logarithm(x / freedom[all] + 0.01f); },
        expected + all * bins);
    std::fill_n(common, bins, 0.f);
    for (int64_t i = 0; i < modes; ++i) {
      const float mean = level[i] = row_sum(log_spectrum + i * bins, bins) / bins;
      const float weight = freedom[i] / freedom[all] / 4;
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

  void choose_mix(const Address* weights, int64_t start, int64_t count) {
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
    map_row(first_active, count * hidden, silu, first);
    layer(first_active, weights + 4, weights[5], count, hidden, hidden, second);
    map_row(second_active, count * hidden, silu, second);
    layer(second_active, weights + 6, weights[7], count, hidden, kShares, mix);
  }

  void own_terms(int64_t start, int64_t count) {
    map_row(
        own, count * bins, [](Floats x, Floats y) { return logarithm(evidence_ratio(x, y)); },
        found + start * bins, expected + start * bins);
    for (int64_t i = 0; i < count; ++i) {
      const float mean = level[start + i];
      map_row(
          own + (count + i) * bins, bins, [=](Floats x) { return (x - mean) / 4; },
          log_spectrum + (start + i) * bins);
    }
    multiply(own, bins, packed_blur, blurred, bins, 2 * count, bins, bins, false);
  }

  // Those of a chunk's mode `i`, in the order of their shares.
  std::array<const float*, kTerms> terms(int64_t start, int64_t count, int64_t i) const {
    const auto [antenna, block, all] = groups_of(start + i);
    const auto of = [this](int64_t group) { return evidence + (group - modes) * bins; };
    const int64_t shape = (count + i) * bins;
    return {own + i * bins, of(antenna),     of(block),          of(all), own + shape,
            common,         blurred + shape, blurred + i * bins, crowding};
  }

  // Returns the sum of the modes' steps for the noise.
  float update(int64_t start, int64_t count) {
    float step = 0;
    for (int64_t i = 0; i < count; ++i) {
      float *const row = log_spectrum + (start + i) * bins, *const shares = mix + i * kShares;
      const float constant =
          shares[kModeShare] * statistics[i * kStatistics + 3] + shares[kConstantShare];
      const auto moved = [=](Floats x, auto... term) {
        const float* share = shares;
        x += constant, ((x += *share++ * term), ...);
        return x < kLeastSpectrum  ? splat(kLeastSpectrum)
               : x > kMostSpectrum ? splat(kMostSpectrum)
                                   : x;
      };
      std::apply([&](auto... term) { map_row(row, bins, moved, row, term...); },
                 terms(start, count, i));
      step += shares[kNoiseShare] * noise_ratio[start + i];
    }
    return step;
  }

  // A round up to its update, and then body(start, count) on each chunk's shares and terms.
  template <class Body>
  void weigh(const float* series, const float* guidance, const Address* weights, Body body) {
    std::fill_n(found + modes * bins, groups * bins, 0.f);
    std::fill_n(expected + modes * bins, groups * bins, 0.f);
    for_each_chunk([&](int64_t start, int64_t count) { fit(series, start, count); });
    pool();
    layer(guidance, weights + 2, weights[3], 1, context, hidden, steering);
    add_to(steering, at<float>(weights[1]), hidden);
    for_each_chunk([&](int64_t start, int64_t count) {
      choose_mix(weights, start, count);
      own_terms(start, count);
      body(start, count);
    });
  }

  void round(const float* series, const float* guidance, const Address* weights) {
    float step = 0;
    weigh(series, guidance, weights,
          [&](int64_t start, int64_t count) { step += update(start, count); });
    log_noise = std::clamp(log_noise + step / modes, kLeastNoise, kMostNoise);
  }

  // Leaves the last filter's taps in `solved`.
  Fit solve_taps(const float* series, int64_t start, int64_t count) {
    covariance(fits, start, count);
    solve(fits, series + start * floats, count, 1);
    return fits;
  }

  void filter(const float* series, int64_t start, int64_t count, float* future) {
    const auto [spectrum, noise, column, solved, real, imaginary] =
        solve_taps(series, start, count);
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

inline int parts_for(const Wiener& sizes) { return threads_for(sizes.batch, 1, sizes.threads); }

}  // namespace fastcl::wiener
