// An optimizer step under a quadratic penalty, with SI's path integral, for many tensors at once.
// Bytes per float32 parameter: Adam with SI 44 (36 before the first consolidation), Adam with EWC
// 36, the clipping norm 16, and 24 + 20 for the passes around any other optimizer.
#include "step.h"

namespace fastcl {
namespace {

constexpr int64_t kGrain = 8192;
// Seven streams at once are more than the hardware prefetcher keeps up with.
constexpr int64_t kAhead = 256;

// Mirrors Column in fastcl/ops/table.py. `first` to `third` hold the optimizer's moments or, around
// another optimizer, the gradient to hand it and the parameter as it was.
template <class T>
struct Row {
  int64_t size, offset;
  T *parameter, *grad;
  Real<T>*importance, *anchor, *path;
  T *first, *second, *third;
  float* step;
};

template <class T>
struct Objective {
  using R = Real<T>;
  using V = Vec<T>;
  R pull, sign, clip = 1;

  explicit Objective(const Regularised& table)
      : pull(*at<int32_t>(table.consolidated) ? table.pull : 0), sign(table.sign) {
    if (table.squared_norm) {
      const double ratio = table.max_norm / (std::sqrt(*at<double>(table.squared_norm)) + 1e-6);
      clip = ratio > 1 ? 1 : ratio;
    }
  }

  FASTCL_INLINE void look_ahead(const Row<T>& row, int64_t i) const {
    __builtin_prefetch(row.parameter + i + kAhead);
    __builtin_prefetch(row.grad + i + kAhead);
    if (pull == 0) return;
    __builtin_prefetch(row.importance + i + kAhead);
    __builtin_prefetch(row.anchor + i + kAhead);
  }

  // The gradient to descend, given that of the data loss.
  template <class Count>
  FASTCL_INLINE V gradient(const Row<T>& row, int64_t i, Count count, V parameter, V data) const {
    if (pull != 0) {
      data += pull * load(row.importance + i, count) * (parameter - load(row.anchor + i, count));
    }
    return data * clip;
  }
};

template <class T, class Count>
FASTCL_INLINE void integrate(const Row<T>& row, int64_t i, Count count, Vec<T> data, Vec<T> move) {
  store(row.path + i, load(row.path + i, count) - finite_or_zero(data * move), count);
}

// Shares the elements of all rows evenly among threads; sums body(row, objective, begin, end).
template <class Body>
double over_rows(const Regularised& table, Body body) {
  return with_dtype(table.dtype, [&](auto element) {
    using T = decltype(element);
    static_assert(sizeof(Row<T>) == 11 * sizeof(int64_t));
    const Row<T>*rows = at<Row<T>>(table.rows), *last = rows + table.count - 1;
    const int64_t total = last->offset + last->size;
    const Objective<T> objective(table);
    const int threads = threads_for(total, kGrain, table.threads);
    return parallel_sum(total, threads, [&](int64_t begin, int64_t end) {
      double sum = 0;
      for (const Row<T>* row = rows; row <= last && row->offset < end; ++row) {
        // Whole cache lines to each thread, and the same vectors whatever the number of threads.
        auto cut = [&](int64_t at) {
          return std::min(ceil_div(std::max<int64_t>(at - row->offset, 0), 32) * 32, row->size);
        };
        if (cut(begin) < cut(end)) sum += body(element, *row, objective, cut(begin), cut(end));
      }
      return sum;
    });
  });
}

// The frame of a fused step. rule(i, count, parameter, gradient) returns the new parameter.
template <class T, class Rule>
FASTCL_INLINE double update(const Row<T> row, const Objective<T> objective, int64_t begin,
                            int64_t end, Rule rule) {
  for_each_vector<T>(begin, end, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
    objective.look_ahead(row, i);
    if (row.first) __builtin_prefetch(row.first + i + kAhead);
    if (row.second) __builtin_prefetch(row.second + i + kAhead);
    if (row.path) __builtin_prefetch(row.path + i + kAhead);
    const Vec<T> old = load(row.parameter + i, count);
    const Vec<T> data = objective.sign * load(row.grad + i, count);
    const Vec<T> gradient = objective.gradient(row, i, count, old, data);
    const Vec<T> applied = store(row.parameter + i, rule(i, count, old, gradient), count);
    if (row.path) integrate(row, i, count, data, applied - old);
  });
  return 0;
}

// Short float sums keep the rounding error small.
template <class T, class Term>
FASTCL_INLINE double sum_of(int64_t begin, int64_t end, Term term) {
  double sum = 0;
  for (; begin < end; begin += 4096) {
    Vec<T> terms{};
    for_each_vector<T>(begin, std::min(begin + 4096, end),
                       [&](int64_t i, auto count)
                           FASTCL_INLINE_LAMBDA { terms += term(i, count); });
    sum += sum_lanes(terms);
  }
  return sum;
}

}  // namespace

double squared_norm(const Regularised& table) {
  return over_rows(table, [](auto element, auto row, auto objective, int64_t begin, int64_t end) {
    using T = decltype(element);
    return sum_of<T>(begin, end, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
      const Vec<T> data = objective.sign * load(row.grad + i, count);
      const Vec<T> old = objective.pull != 0 ? load(row.parameter + i, count) : Vec<T>{};
      const Vec<T> gradient = objective.gradient(row, i, count, old, data);
      return gradient * gradient;
    });
  });
}

double quadratic(const Regularised& table) {
  return over_rows(table, [](auto element, auto row, auto, int64_t begin, int64_t end) {
    return sum_of<decltype(element)>(begin, end, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
      const auto distance = load(row.parameter + i, count) - load(row.anchor + i, count);
      return distance * distance * load(row.importance + i, count);
    });
  });
}

double consolidate(const Regularised& table, double damping, bool commit) {
  return over_rows(table, [=](auto element, auto row, auto, int64_t begin, int64_t end) {
    using T = decltype(element);
    const Real<T> floor = damping;
    return sum_of<T>(begin, end, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
      const Vec<T> weight = load(row.parameter + i, count), path = load(row.path + i, count);
      const Vec<T> distance = weight - load(row.anchor + i, count);
      const Vec<T> gain = path <= 0 ? Vec<T>{} : path / (distance * distance + floor);
      const Vec<T> importance = load(row.importance + i, count) + gain;
      if (commit) {
        store(row.importance + i, importance, count);
        store(row.anchor + i, weight, count);
        store(row.path + i, Vec<T>{}, count);
      }
      return weight * 0 + importance * 0;
    });
  });
}

void adam_step(const Regularised& table, double lr, double beta1, double beta2, double eps,
               double weight_decay, bool decoupled) {
  for (int64_t i = 0; i < table.count; ++i) *at<Row<float>>(table.rows)[i].step += 1;
  over_rows(table, [=](auto element, auto row, auto objective, int64_t begin, int64_t end) {
    using R = Real<decltype(element)>;
    const R step_size = lr / (1 - std::pow(beta1, double{*row.step}));
    const R unbias = 1 / std::sqrt(1 - std::pow(beta2, double{*row.step}));
    const R shrink = decoupled ? 1 - lr * weight_decay : 1, l2 = decoupled ? 0 : weight_decay;
    const R gain1 = 1 - beta1, keep2 = beta2, gain2 = 1 - beta2, floor = eps;
    return update(row, objective, begin, end,
                  [=](int64_t i, auto count, auto old, auto gradient) FASTCL_INLINE_LAMBDA {
                    if (l2 != 0) gradient += l2 * old;
                    auto mean = load(row.first + i, count);
                    mean += gain1 * (gradient - mean);
                    auto power = keep2 * load(row.second + i, count) + gain2 * gradient * gradient;
                    store(row.first + i, mean, count);
                    store(row.second + i, power, count);
                    if (row.third) {
                      const auto peak = load(row.third + i, count);
                      power = peak > power ? peak : power;
                      store(row.third + i, power, count);
                    }
                    return shrink * old - step_size * mean / (square_root(power) * unbias + floor);
                  });
  });
}

void sgd_step(const Regularised& table, double lr, double momentum, double dampening,
              double weight_decay, bool nesterov) {
  over_rows(table, [=](auto element, auto row, auto objective, int64_t begin, int64_t end) {
    using R = Real<decltype(element)>;
    const R step_size = lr, keep = momentum, gain = 1 - dampening, l2 = weight_decay;
    return update(row, objective, begin, end,
                  [=](int64_t i, auto count, auto old, auto gradient) FASTCL_INLINE_LAMBDA {
                    if (l2 != 0) gradient += l2 * old;
                    if (row.first) {
                      const auto velocity = keep * load(row.first + i, count) + gain * gradient;
                      store(row.first + i, velocity, count);
                      gradient = nesterov ? gradient + keep * velocity : velocity;
                    }
                    return old - step_size * gradient;
                  });
  });
}

void before_step(const Regularised& table, bool record) {
  const Row<float>& last = at<Row<float>>(table.rows)[table.count - 1];
  const bool outgrows_cache = last.offset + last.size > 1 << 22;
  over_rows(table, [=](auto element, auto row, auto objective, int64_t begin, int64_t end) {
    const auto put = [=](auto* to, auto x, auto count) FASTCL_INLINE_LAMBDA {
      outgrows_cache ? stream(to, x, count) : void(store(to, x, count));
    };
    for_each_vector<decltype(element)>(begin, end, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
      objective.look_ahead(row, i);
      const auto old = load(row.parameter + i, count);
      const auto data = objective.sign * load(row.grad + i, count);
      put(row.first + i, objective.sign * objective.gradient(row, i, count, old, data), count);
      if (record) put(row.second + i, old, count);
    });
    end_streaming();
    return 0.0;
  });
}

void after_step(const Regularised& table) {
  over_rows(table, [](auto element, auto row, auto objective, int64_t begin, int64_t end) {
    for_each_vector<decltype(element)>(begin, end, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
      const auto move = load(row.parameter + i, count) - load(row.second + i, count);
      integrate(row, i, count, objective.sign * load(row.grad + i, count), move);
    });
    return 0.0;
  });
}

}  // namespace fastcl
