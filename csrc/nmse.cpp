// Per-sample |prediction - target|^2 / |target|^2 and its gradients.
// In float32 the forward pass moves 8 bytes per element and the backward pass 12. A forward pass
// that also writes the gradient, while the sample is still in the cache, moves 12 for both.
#include "nmse.h"

namespace fastcl {
namespace {

constexpr int64_t kGrain = 16384;
// Longer samples are summed in pieces of this size, to bound the rounding error.
constexpr int64_t kPiece = 2048;
// Up to this width, rounding cannot move an element's position into the next sample.
constexpr int64_t kShort = 64;

struct Sums {
  double first = 0, second = 0;
  void operator+=(const Sums& other) { first += other.first, second += other.second; }
};

template <class T>
struct Nmse {
  using R = Real<T>;
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;
  static constexpr R kLargest = std::numeric_limits<R>::max();
  // Above this, whatever underflowed on the way to a sum of squares is below its last digit.
  static constexpr R kSmallest = std::numeric_limits<R>::min() * R(0x1p30);

  const T* prediction;
  const T* target;
  int64_t width;
  R* losses;
  R* inverse_norms;
  T* grad_prediction;
  T* grad_target;

  FASTCL_INLINE void add_squares(int64_t begin, int64_t end, V& errors, V& energies) const {
    V error{}, energy{};
    for_each_vector<T>(begin, end, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
      const V truth = load(target + i, count), miss = load(prediction + i, count) - truth;
      error += miss * miss;
      energy += truth * truth;
    });
    errors = error, energies = energy;
  }

  // For squares outside the type's range: float64, scaled by a power of two.
  void redo(int64_t sample) const {
    const int64_t begin = sample * width, end = begin + width;
    V peaks{}, poison{};
    for_each_vector<T>(begin, end, [&](int64_t i, auto count) {
      const V truth = load(target + i, count), size = truth < 0 ? -truth : truth;
      peaks = size > peaks ? size : peaks;
      poison += truth - truth;
    });
    double peak = 0;
    for (int lane = 0; lane < kWidth; ++lane) peak = std::max<double>(peak, peaks[lane]);
    const R zero_or_nan = sum_lanes(poison);
    if (peak == 0 || zero_or_nan != 0) {
      losses[sample] = inverse_norms[sample] = zero_or_nan;
      return;
    }
    const double unit = std::ldexp(1.0, -std::max(std::ilogb(peak), -1022));
    double errors[kWidth] = {}, energies[kWidth] = {}, error = 0, energy = 0;
    for_each_vector<T>(begin, end, [&](int64_t i, auto count) {
      const V truths = load(target + i, count), guesses = load(prediction + i, count);
      for (int lane = 0; lane < kWidth; ++lane) {
        const double truth = truths[lane] * unit, miss = guesses[lane] * unit - truth;
        errors[lane] += miss * miss;
        energies[lane] += truth * truth;
      }
    });
    for (int lane = 0; lane < kWidth; ++lane) error += errors[lane], energy += energies[lane];
    losses[sample] = error / energy;
    inverse_norms[sample] = std::min<double>(unit / std::sqrt(energy), kLargest);
  }

  // Takes the two sums of up to a vector's worth of samples; returns their total and count.
  FASTCL_INLINE Sums finish(int64_t first, int count, V error, V energy) const {
    const V loss = error / energy;
    store(losses + first, loss, count);
    store(inverse_norms + first, 1 / square_root(energy), count);
    const V lower = error < energy ? error : energy, upper = error + energy;
    const V lanes = lane_numbers<V>(), one = splat(R(1));
    const V unsafe =
        lanes < R(count) ? (lower >= kSmallest ? (upper <= kLargest ? V{} : one) : one) : V{};
    const R total =
        sum_lanes((lanes < R(count) ? loss : V{}) + (unsafe > 0 ? one * INFINITY : V{}));
    if (total <= kLargest) return {total, double(count)};
    Sums sums;
    for (int lane = 0; lane < count; ++lane) {
      if (unsafe[lane] > 0) redo(first + lane);
      sums += {losses[first + lane], double(inverse_norms[first + lane] != 0)};
    }
    return sums;
  }

  // Short samples go a vector's worth at a time, to share the sums across lanes and the division.
  FASTCL_INLINE Sums measure_short(int64_t first, int count) const {
    V errors[kWidth], energies[kWidth];
    if (count == kWidth && width > 0 && width < kWidth && kWidth % width == 0) {
      for (int i = 0; i < width; ++i) {
        const int64_t begin = first * width + i * kWidth;
        add_squares(begin, begin + kWidth, errors[i], energies[i]);
      }
      return finish(first, count, sum_runs(errors, width), sum_runs(energies, width));
    }
    for (int i = 0; i < kWidth; ++i) {
      const int64_t begin = (first + i) * width;
      add_squares(begin, i < count ? begin + width : begin, errors[i], energies[i]);
    }
    return finish(first, count, sum_runs(errors, kWidth), sum_runs(energies, kWidth));
  }

  Sums measure_long(int64_t sample, int threads) const {
    const Sums squares = parallel_sum(width, threads, [&](int64_t begin, int64_t end) {
      Sums sums;
      for (; begin < end; begin += kPiece) {
        V error, energy;
        add_squares(sample * width + begin, sample * width + std::min(begin + kPiece, end), error,
                    energy);
        sums += {sum_lanes(error), sum_lanes(energy)};
      }
      return sums;
    });
    return finish(sample, 1, splat(R(squares.first)), splat(R(squares.second)));
  }

  // One vector of elements, each lane with its own sample's figures.
  template <class Count>
  FASTCL_INLINE void slopes(int64_t i, Count count, V inverse, V weight, V loss) const {
    // Halving first, and applying 1 / |target| twice, keeps every step inside the type's range.
    const V half_truth = R(0.5) * load(target + i, count);
    const V half_miss = R(0.5) * load(prediction + i, count) - half_truth;
    const V slope = half_miss * inverse * (4 * weight) * inverse;
    if (grad_prediction) store(grad_prediction + i, inverse != 0 ? slope : V{}, count);
    if (grad_target) {
      const V total = -slope - half_truth * inverse * (4 * weight * loss) * inverse;
      store(grad_target + i, inverse != 0 ? total : V{}, count);
    }
  }

  // Columns [begin, end) of one sample.
  FASTCL_INLINE void differentiate(int64_t sample, int64_t begin, int64_t end, R weight) const {
    const V inverse = splat(inverse_norms[sample]), loss = splat(losses[sample]);
    for_each_vector<T>(sample * width + begin, sample * width + end,
                       [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
                         slopes(i, count, inverse, splat(weight), loss);
                       });
  }

  // Up to a vector's worth of short samples, as one run of elements.
  FASTCL_INLINE void differentiate_short(int64_t first, int count, V weights) const {
    const V inverses = load(inverse_norms + first, count), loss = load(losses + first, count);
    const V stride = splat(R(kWidth) / width);
    V owner = (lane_numbers<V>() + R(0.5)) / R(width);
    for_each_vector<T>(first * width, (first + count) * width,
                       [&](int64_t i, auto lanes) FASTCL_INLINE_LAMBDA {
                         slopes(i, lanes, pick_lanes(inverses, owner), pick_lanes(weights, owner),
                                pick_lanes(loss, owner));
                         owner += stride;
                       });
  }

  // The kernel is a copy, so that the compiler knows that no store changes its fields.
  static Sums forward(const Nmse nmse, int64_t begin, int64_t end, R weight, int threads_each) {
    Sums sums;
    if (nmse.width <= kPiece / 4) {
      for (int64_t first = begin; first < end; first += kWidth) {
        const int count = std::min<int64_t>(kWidth, end - first);
        sums += nmse.measure_short(first, count);
        if (!nmse.grad_prediction) continue;
        if (nmse.width <= kShort) {
          nmse.differentiate_short(first, count, splat(weight));
        } else {
          for (int i = 0; i < count; ++i) nmse.differentiate(first + i, 0, nmse.width, weight);
        }
      }
      return sums;
    }
    for (int64_t sample = begin; sample < end; ++sample) {
      sums += nmse.measure_long(sample, threads_each);
      if (!nmse.grad_prediction) continue;
      parallel_ranges(nmse.width, threads_each, [=](int64_t from, int64_t to, int) {
        Nmse(nmse).differentiate(sample, from, to, weight);
      });
    }
    return sums;
  }
};

// The same where samples lie side by side, as in MATLAB's order, each in `parts` lanes.
template <class T>
struct Interleaved {
  using R = Real<T>;
  using V = Vec<T>;
  static constexpr int kBlock = 512, kRun = 64;

  Nmse<T> nmse;
  int64_t samples;
  int parts;
  int64_t rows = nmse.width / parts, stride = samples * parts;

  // Returns its loss, and whether it counts.
  Sums gather_and_measure(int64_t sample) const {
    std::vector<T> values(2 * nmse.width);
    for (int64_t i = 0; i < nmse.width; ++i) {
      const int64_t place = i / parts * stride + sample * parts + i % parts;
      values[i] = nmse.prediction[place], values[nmse.width + i] = nmse.target[place];
    }
    const Nmse<T> alone{values.data(),
                        values.data() + nmse.width,
                        nmse.width,
                        nmse.losses + sample,
                        nmse.inverse_norms + sample,
                        nullptr,
                        nullptr};
    return alone.measure_long(0, 1);
  }

  Sums measure(int64_t first, int count) const {
    double errors[2 * kBlock] = {}, energies[2 * kBlock] = {};
    for (int64_t top = 0; top < rows; top += kRun) {
      R error[2 * kBlock] = {}, energy[2 * kBlock] = {};
      for (int64_t row = top; row < std::min(top + kRun, rows); ++row) {
        const int64_t start = row * stride + first * parts;
        for_each_vector<T>(0, count * parts, [&](int64_t i, auto lanes) FASTCL_INLINE_LAMBDA {
          const V truth = load(nmse.target + start + i, lanes);
          const V miss = load(nmse.prediction + start + i, lanes) - truth;
          store(error + i, load(error + i) + miss * miss);
          store(energy + i, load(energy + i) + truth * truth);
        });
      }
      for (int i = 0; i < count * parts; ++i) errors[i] += error[i], energies[i] += energy[i];
    }
    Sums sums;
    for (int i = 0; i < count; ++i) {
      const auto joined = [&](const double* lanes) {
        return parts == 1 ? lanes[i] : lanes[2 * i] + lanes[2 * i + 1];
      };
      const double error = joined(errors), energy = joined(energies);
      if (std::min(error, energy) >= nmse.kSmallest && error + energy <= nmse.kLargest) {
        nmse.inverse_norms[first + i] = 1 / std::sqrt(energy);
        sums += {nmse.losses[first + i] = error / energy, 1};
      } else {
        sums += gather_and_measure(first + i);
      }
    }
    return sums;
  }

  Sums forward(int64_t begin, int64_t end) const {
    Sums sums;
    for (; begin < end; begin += kBlock)
      sums += measure(begin, std::min<int64_t>(kBlock, end - begin));
    return sums;
  }

  template <class Weight>
  void backward(int64_t begin, int64_t end, Weight weight) const {
    for (const Nmse<T> own = nmse; begin < end; begin += kBlock) {
      const int lanes = std::min<int64_t>(kBlock, end - begin) * parts;
      R inverses[2 * kBlock] = {}, weights[2 * kBlock] = {}, losses[2 * kBlock] = {};
      for (int i = 0; i < lanes; ++i) {
        const int64_t sample = begin + i / parts;
        inverses[i] = own.inverse_norms[sample], losses[i] = own.losses[sample];
        weights[i] = weight(sample);
      }
      for (int64_t start = begin * parts; start < rows * stride; start += stride) {
        for_each_vector<T>(0, lanes, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
          own.slopes(start + i, count, load(inverses + i), load(weights + i), load(losses + i));
        });
      }
    }
  }
};

}  // namespace

int64_t nmse_forward(int dtype, Address prediction, Address target, int64_t samples, int64_t width,
                     int parts, Address losses, Address inverse_norms, Address total, bool mean,
                     Address grad, int threads) {
  return with_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    using R = Real<T>;
    const Nmse<T> nmse{at<T>(prediction),    at<T>(target), width,  at<R>(losses),
                       at<R>(inverse_norms), at<T>(grad),   nullptr};
    const R weight = mean ? 1.0 / std::max<int64_t>(samples, 1) : 1.0;
    prefer_huge_pages(grad, samples * width * sizeof(T));
    threads = threads_for(samples * width, kGrain, threads);
    const bool split_samples = !parts && samples < 8 * threads && width >= kGrain * threads;
    const Sums sums =
        parallel_sum(samples, split_samples ? 1 : threads, [&](int64_t begin, int64_t end) {
          if (parts) return Interleaved<T>{nmse, samples, parts}.forward(begin, end);
          return nmse.forward(nmse, begin, end, weight, split_samples ? threads : 1);
        });
    if (total) *at<R>(total) = mean ? sums.first / std::max(sums.second, 1.0) : sums.first;
    return static_cast<int64_t>(sums.second);
  });
}

void nmse_backward(int dtype, Address prediction, Address target, int64_t samples, int64_t width,
                   int parts, Address losses, Address inverse_norms, Address upstream,
                   int64_t upstream_stride, double scale, Address grad_prediction,
                   Address grad_target, int threads) {
  const int64_t elements = samples * width;
  if (elements == 0) return;
  with_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    using R = Real<T>;
    const Nmse<T> nmse{at<T>(prediction), at<T>(target),        width,
                       at<R>(losses),     at<R>(inverse_norms), at<T>(grad_prediction),
                       at<T>(grad_target)};
    prefer_huge_pages(grad_prediction, elements * sizeof(T));
    prefer_huge_pages(grad_target, elements * sizeof(T));
    threads = threads_for(elements, kGrain, threads);
    const auto weight = [=](int64_t sample) -> R {
      return scale * at<R>(upstream)[sample * upstream_stride];
    };
    if (parts) {
      return parallel_ranges(samples, threads, [&](int64_t begin, int64_t end, int) {
        Interleaved<T>{nmse, samples, parts}.backward(begin, end, weight);
      });
    }
    if (width <= kShort) {
      return parallel_ranges(samples, threads, [&](int64_t first, int64_t end, int) {
        for (const Nmse<T> own = nmse; first < end; first += kLanes<T>) {
          const int count = std::min<int64_t>(kLanes<T>, end - first);
          Vec<T> weights = splat(weight(first));
          for (int i = 1; upstream_stride && i < count; ++i) weights[i] = weight(first + i);
          own.differentiate_short(first, count, weights);
        }
      });
    }
    parallel_ranges(elements, threads, [&](int64_t begin, int64_t end, int) {
      const Nmse<T> own = nmse;
      for (int64_t sample = begin / width; sample * width < end; ++sample) {
        const int64_t start = sample * width;
        own.differentiate(sample, std::max<int64_t>(begin - start, 0), std::min(end - start, width),
                          weight(sample));
      }
    });
  });
}

}  // namespace fastcl
