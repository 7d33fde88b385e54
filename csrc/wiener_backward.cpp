// fastcl.nn.LearnedWiener's backward pass. Only each round's estimate was kept: a round is computed
// again, and undone while it is in the cache. d_x is the gradient of x.
#include <complex>
#include <numeric>

#include "wiener_sample.h"

namespace fastcl {
namespace {

using namespace wiener;

// The slopes of log(evidence_ratio).
constexpr auto by_found = [](auto found, auto expected) {
  return 1 / (found + 0.05f * expected + kTiny);
};
constexpr auto by_expected = [](auto found, auto expected) {
  return 0.05f * by_found(found, expected) - 1.05f / (1.05f * expected + kTiny);
};

FASTCL_INLINE void add_scaled(float* total, float scale, const float* part, int64_t size) {
  map_row(total, size, [=](Floats sum, Floats x) { return sum + scale * x; }, total, part);
}

struct Backward : Sample {
  float* lags_back = arena.take(packed_size(lag_floats, bins));
  float* real_back = arena.take(packed_size(bins, floats));
  float* imaginary_back = arena.take(packed_size(bins, floats));
  float* blur_back = arena.take(packed_size(bins, bins));
  // For each mode, and then each group.
  float* d_found = arena.take((modes + groups) * bins);
  float* d_expected = arena.take((modes + groups) * bins);
  float *d_freedom = arena.take(modes + groups), *d_ratio = arena.take(modes);
  float *d_common = arena.take(bins), *d_crowding = arena.take(bins);
  // For each mode of a chunk.
  float *d_lags = arena.take(kChunk * lag_floats), *d_column = arena.take(kChunk * floats);
  float *d_noise = arena.take(kChunk), *d_bins = arena.take(kChunk * bins);
  float *d_solved = arena.take(3 * kChunk * floats), *d_sides = arena.take(2 * kChunk * floats);
  float *d_mix = arena.take(kChunk * kShares), *d_statistics = arena.take(kChunk * kStatistics);
  float *d_first = arena.take(kChunk * hidden), *d_second = arena.take(kChunk * hidden);
  float *d_steering = arena.take(hidden), *d_guidance = arena.take(context);
  float* turned = arena.take(kChunk * (hidden + kShares));
  float* packed_inputs = arena.take(packed_size(kChunk, hidden + context + kStatistics));
  // The sample's own gradients, of the estimate that is being undone.
  float* d_log_spectrum = nullptr;
  float d_log_noise = 0, d_pooled_ratio = 0;

  void prepare() {
    Sample::prepare();
    pack(at<float>(to_lags), bins, lag_floats, true, lags_back, 1);
    pack(at<float>(to_bins), floats, bins, true, real_back, 1);
    pack(at<float>(to_bins) + floats * bins, floats, bins, true, imaginary_back, 1);
    pack(at<float>(blur), bins, bins, true, blur_back, 1);
  }

  // Where each of a round's weights starts, and last where they end.
  std::array<int64_t, kWeightsPerRound + 1> offsets() const {
    std::array<int64_t, kWeightsPerRound + 1> sizes{
        0,      hidden * kStatistics, hidden, hidden * context, hidden, hidden * hidden,
        hidden, kShares * hidden,     kShares};
    std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
    return sizes;
  }

  // Takes d_solved back through the solve and the covariance, beside d_lags and d_noise.
  void undo_solve(const Fit& fit, int64_t start, int64_t count, int64_t each) {
    toeplitz_solve(address_of(fit.column), address_of(d_solved), address_of(d_sides),
                   address_of(fit.solved), address_of(d_column), count, each, window, 1);
    for (int64_t i = 0; i < count; ++i)
      add_to(d_lags + i * lag_floats, d_column + i * floats, floats);
    multiply(d_lags, lag_floats, lags_back, d_bins, bins, count, lag_floats, bins, false);
    const float least = std::exp(log_noise);
    for (int64_t i = 0; i < count; ++i) {
      const float d_level = d_noise[i] + d_column[i * floats],
                  each_bin = d_level * kModeFloor / bins;
      float* const d_row = d_log_spectrum + (start + i) * bins;
      map_row(
          d_row, bins, [=](Floats sum, Floats d, Floats s) { return sum + (d + each_bin) * s; },
          d_row, d_bins + i * bins, fit.spectrum + i * bins);
      d_log_noise += d_level * least;
    }
  }

  void undo_filter(const float* series, int64_t start, int64_t count, const float* d_future) {
    using Complex = std::complex<float>;
    // std::complex's own product is a call, for the sake of infinities.
    const auto times_conjugate = [](Complex a, Complex b) {
      return Complex{a.real() * b.real() + a.imag() * b.imag(),
                     a.imag() * b.real() - a.real() * b.imag()};
    };
    const auto complex = [](const float* values) { return at<Complex>(address_of(values)); };
    const Fit fit = solve_taps(series, start, count);
    std::fill_n(d_lags, count * lag_floats, 0.f);
    std::fill_n(d_solved, count * floats, 0.f);
    std::fill_n(d_noise, count, 0.f);
    for (int64_t i = 0; i < count; ++i) {
      Complex *const taps = complex(fit.solved + i * floats), *const d_taps =
                                                                  complex(d_solved + i * floats);
      for (int64_t ahead = 1; ahead <= horizon; ++ahead) {
        const Complex d = complex(d_future)[(start + i) * horizon + ahead - 1];
        const int64_t row = i * lag_floats + 2 * ahead;
        for (int64_t j = 0; j < window; ++j) {
          complex(d_lags + row)[j] += times_conjugate(d, taps[window - 1 - j]);
          d_taps[window - 1 - j] += times_conjugate(d, complex(lags + row)[j]);
        }
      }
    }
    undo_solve(fit, start, count, 1);
  }

  // `d_weight` is followed by the bias's gradient.
  void undo_layer(const float* from, Address weight, const float* d_to, int64_t rows,
                  int64_t inputs, int64_t outputs, float* d_weight, float* d_from) {
    for (int64_t row = 0; row < rows; ++row) {
      add_to(d_weight + outputs * inputs, d_to + row * outputs, outputs);
      for (int64_t j = 0; j < outputs; ++j) turned[j * rows + row] = d_to[row * outputs + j];
    }
    pack(from, rows, inputs, false, packed_inputs, 1);
    multiply(turned, rows, packed_inputs, d_weight, inputs, outputs, rows, inputs, true);
    linear(address_of(d_to), weight, false, 0, false, 0, rows, outputs, inputs, address_of(d_from),
           address_of(for_linear), 1);
  }

  // From d_mix to d_statistics.
  void undo_mix(const Address* weights, float* d_weights, int64_t count) {
    const auto place = offsets();
    const auto undo_silu = [](Floats d, Floats x) {
      const Floats gate = sigmoid(x);
      return d * gate * (1 + x * (1 - gate));
    };
    undo_layer(second_active, weights[6], d_mix, count, hidden, kShares, d_weights + place[6],
               d_second);
    map_row(d_second, count * hidden, undo_silu, d_second, second);
    undo_layer(first_active, weights[4], d_second, count, hidden, hidden, d_weights + place[4],
               d_first);
    map_row(d_first, count * hidden, undo_silu, d_first, first);
    undo_layer(statistics, weights[0], d_first, count, kStatistics, hidden, d_weights,
               d_statistics);
    for (int64_t i = 0; i < count; ++i) add_to(d_steering, d_first + i * hidden, hidden);
  }

  // `d_step` is the gradient of each mode's step for the noise. The groups' rows of d_found collect
  // that of their evidence.
  void undo_update(const Address* weights, float* d_weights, float d_step, int64_t start,
                   int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const float* const d_row = d_log_spectrum + (start + i) * bins;
      float* d_share = d_mix + i * kShares;
      d_share[kConstantShare] = row_sum(d_row, bins);
      d_share[kModeShare] = d_share[kConstantShare] * statistics[i * kStatistics + 3];
      d_share[kNoiseShare] = d_step * noise_ratio[start + i];
      for (const float* term : terms(start, count, i)) *d_share++ = dot(d_row, term, bins);
    }
    undo_mix(weights, d_weights, count);
    multiply(d_log_spectrum + start * bins, bins, blur_back, d_bins, bins, count, bins, bins,
             false);
    for (int64_t i = 0, mode = start; i < count; ++i, ++mode) {
      const float *const share = mix + i * kShares, *const d = d_statistics + i * kStatistics;
      const int64_t row = mode * bins;
      float *const d_row = d_log_spectrum + row, *const d_blurred = d_bins + i * bins;
      const float d_sum = d_mix[i * kShares + kConstantShare];
      d_ratio[mode] = d_step * share[kNoiseShare] + d[4];
      d_pooled_ratio += d[5];
      d_log_noise -= (d[0] + d[2]) / 4;
      d_freedom[mode] = d[6] / 2 / (freedom[mode] + 0.01f);
      int kind = 0;
      for (int64_t group : groups_of(mode)) {
        d_freedom[group] += d[7 + kind] / 3 / (freedom[group] + 0.01f);
        add_scaled(d_found + group * bins, share[++kind], d_row, bins);
      }
      add_scaled(d_common, share[5], d_row, bins);
      add_scaled(d_crowding, share[8], d_row, bins);
      const float d_mode = share[kModeShare] * d_sum + d[3];
      const float all_found = row_sum(found + row, bins), all_expected = freedom[mode] * bins;
      const auto undo_evidence = [&](float* to, auto slope) {
        const float common_part = d_mode * slope(all_found, all_expected);
        map_row(
            to + row, bins,
            [=](Floats own, Floats blurred, Floats x, Floats y) {
              return (share[0] * own + share[7] * blurred) * slope(x, y) + common_part;
            },
            d_row, d_blurred, found + row, expected + row);
      };
      undo_evidence(d_found, by_found);
      undo_evidence(d_expected, by_expected);
      const float d_level =
          (d[2] - share[4] * d_sum - share[6] * row_sum(d_blurred, bins)) / 4 / bins;
      map_row(
          d_row, bins,
          [=](Floats own, Floats blurred) {
            return own + (share[4] * own + share[6] * blurred) / 4 + d_level;
          },
          d_row, d_blurred);
    }
  }

  void undo_pool() {
    const int64_t all = modes + groups - 1, first_group = modes * bins;
    const float total = freedom[all];
    const auto undo_evidence = [&](float* to, auto slope) {
      map_row(
          to + first_group, groups * bins,
          [=](Floats d, Floats x, Floats y) { return d * slope(x, y); }, d_found + first_group,
          found + first_group, expected + first_group);
    };
    undo_evidence(d_expected, by_expected);
    undo_evidence(d_found, by_found);
    map_row(
        d_crowding, bins, [=](Floats d, Floats x) { return d / (x + 0.01f * total); }, d_crowding,
        expected + all * bins);
    add_to(d_expected + all * bins, d_crowding, bins);
    d_freedom[all] -=
        (dot(d_crowding, expected + all * bins, bins) + dot(d_common, common, bins)) / total;
    const float mean = row_sum(d_common, bins) / bins;
    map_row(d_common, bins, [=](Floats d) { return (d - mean) / (4 * total); }, d_common);
    for (int64_t i = 0; i < modes; ++i) {
      d_freedom[i] += dot(d_common, log_spectrum + i * bins, bins);
      add_scaled(d_log_spectrum + i * bins, freedom[i], d_common, bins);
    }
  }

  // Turns a mode's transforms into their gradients, in place.
  void undo_energies(const Fit& fit, int64_t mode, int64_t i, int64_t count) {
    const auto [antenna, block, all] = groups_of(mode);
    const std::array<int64_t, 4> rows{mode, antenna, block, all};
    float d_each = 0;
    for (int64_t row : rows) d_each += d_freedom[row] / bins;
    const int64_t whitened = 2 * i * bins, inverse = whitened + bins,
                  ramped = (2 * count + i) * bins;
    for_each_vector<float>(0, bins, [&](int64_t bin, auto lanes) FASTCL_INLINE_LAMBDA {
      const auto get = [&](const float* row)
                           FASTCL_INLINE_LAMBDA { return load(row + bin, lanes); };
      const auto put = [&](float* row, Floats x)
                           FASTCL_INLINE_LAMBDA { store(row + bin, x, lanes); };
      Floats d_f{}, d_e = splat(d_each);
      for (int64_t row : rows)
        d_f += get(d_found + row * bins), d_e += get(d_expected + row * bins);
      float* const d_row = d_log_spectrum + mode * bins;
      put(d_row, get(d_row) + d_f * get(found + mode * bins) + d_e * get(expected + mode * bins));
      const Floats s = get(fit.spectrum + i * bins);
      const Floats sum = get(fit.real + inverse) * get(fit.real + ramped) +
                         get(fit.imaginary + inverse) * get(fit.imaginary + ramped);
      const Floats d_sum = (sum < 0 ? -d_e : d_e) * s;
      for (float* part : {fit.real, fit.imaginary}) {
        const Floats of_inverse = get(part + inverse);
        put(part + whitened, 2 * d_f * s * get(part + whitened));
        put(part + inverse, d_sum * get(part + ramped));
        put(part + ramped, d_sum * of_inverse);
      }
    });
  }

  void undo_fit(int64_t start, int64_t count) {
    const Fit fit = fit_at(start);
    for (int64_t i = 0; i < count; ++i) undo_energies(fit, start + i, i, count);
    multiply(fit.real, bins, real_back, d_solved, floats, 3 * count, bins, floats, false);
    multiply(fit.imaginary, bins, imaginary_back, d_solved, floats, 3 * count, bins, floats, true);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t first_row = 2 * i * floats, last_row = (2 * count + i) * floats;
      const float *const whitened = fit.solved + first_row, *const inverse = whitened + floats;
      const float* const ramped = fit.solved + last_row;
      float *const d_inverse = d_solved + first_row + floats, *const d_ramped = d_solved + last_row;
      const float energy = dot(whitened, whitened, floats), trace = dot(inverse, ramped, floats);
      const float d = d_ratio[start + i] + d_pooled_ratio / modes, noise = fit.noise[i];
      const float d_above = d / (noise * energy + 0.1f),
                  d_below = -d / (noise * std::abs(trace) + 0.1f);
      const float d_trace = (trace < 0 ? -d_below : d_below) * noise, corner = inverse[0];
      d_noise[i] = d_above * energy + d_below * std::abs(trace);
      add_scaled(d_solved + first_row, 2 * d_above * noise, whitened, floats);
      add_scaled(d_ramped, d_trace, inverse, floats);
      map_row(
          d_inverse, floats,
          [=](Floats sum, Floats x, Floats d_x, Floats slope) {
            return sum + d_trace * x + d_x * (slope / corner);
          },
          d_inverse, ramped, d_ramped, ramp);
      d_inverse[0] -= dot(d_ramped, ramped, floats) / corner;
    }
    std::fill_n(d_lags, count * lag_floats, 0.f);
    undo_solve(fit, start, count, 2);
  }

  // A value that was clamped passes no gradient.
  void undo_clamps() {
    map_row(
        d_log_spectrum, modes * bins,
        [](Floats d, Floats x) {
          return (x <= kLeastSpectrum) | (x >= kMostSpectrum) ? Floats{} : d;
        },
        d_log_spectrum, log_spectrum);
    if (log_noise <= kLeastNoise || log_noise >= kMostNoise) d_log_noise = 0;
  }

  void undo_round(const float* series, const float* guidance, const Address* weights,
                  float* d_weights, float* d_context) {
    std::fill_n(d_found + modes * bins, groups * bins, 0.f);
    std::fill_n(d_freedom + modes, groups, 0.f);
    std::fill_n(d_common, bins, 0.f);
    std::fill_n(d_crowding, bins, 0.f);
    std::fill_n(d_steering, hidden, 0.f);
    d_pooled_ratio = 0;
    const float d_step = d_log_noise / modes;
    weigh(series, guidance, weights, [&](int64_t start, int64_t count) {
      undo_update(weights, d_weights, d_step, start, count);
    });
    undo_layer(guidance, weights[2], d_steering, 1, context, hidden, d_weights + offsets()[2],
               d_guidance);
    add_to(d_context, d_guidance, context);
    undo_pool();
    for_each_chunk([&](int64_t start, int64_t count) { undo_fit(start, count); });
  }
};

int64_t part_floats(const Wiener& sizes) { return Backward{{sizes, {nullptr}, true}}.arena.used; }

}  // namespace

int64_t wiener_backward_workspace(const Wiener& sizes) {
  return parts_for(sizes) * part_floats(sizes) + 16;
}

void wiener_backward(const Wiener& sizes, Address series, Address log_spectrum, Address log_noise,
                     Address context, std::vector<Address> weights, Address stages,
                     Address grad_future, Address grad_spectrum, Address grad_noise,
                     Address grad_context, Address grad_weights, Address workspace) {
  parallel_ranges(sizes.batch, parts_for(sizes), [&](int64_t begin, int64_t end, int part) {
    Backward s{{sizes, {aligned(workspace) + part * part_floats(sizes)}, true}};
    s.prepare();
    const int64_t spectra = s.modes * s.bins, round_floats = s.offsets().back();
    for (int64_t index = begin; index < end; ++index) {
      const auto set_stage = [&](int64_t round) {
        if (round < 0)
          return s.set_estimate(at<float>(log_spectrum) + index * spectra,
                                at<float>(log_noise)[index]);
        const float* const stage = s.stage(stages, index, round);
        s.set_estimate(stage, stage[spectra]);
      };
      const float* const values = at<float>(series) + index * s.modes * s.floats;
      float* const d_context = at<float>(grad_context) + index * s.context;
      s.d_log_spectrum = at<float>(grad_spectrum) + index * spectra, s.d_log_noise = 0;
      std::fill_n(s.d_log_spectrum, spectra, 0.f);
      std::fill_n(d_context, s.context, 0.f);
      s.start_with(values);
      set_stage(s.rounds - 1);
      s.for_each_chunk([&](int64_t start, int64_t count) {
        s.undo_filter(values, start, count,
                      at<float>(grad_future) + index * s.modes * 2 * s.horizon);
      });
      for (int64_t round = s.rounds - 1; round >= 0; --round) {
        s.undo_clamps();
        set_stage(round - 1);
        s.undo_round(values, at<float>(context) + index * s.context,
                     &weights[round * kWeightsPerRound],
                     at<float>(grad_weights) + (part * s.rounds + round) * round_floats, d_context);
      }
      at<float>(grad_noise)[index] = s.d_log_noise;
    }
  });
}

}  // namespace fastcl
