// Levinson's recursion in float64, with one system in each lane of a vector. It takes about
// 8 * (1 + sides) * size^2 flops a system, where a factorisation takes size^3.
#include "toeplitz.h"

namespace fastcl {
namespace {

constexpr int kSystems = kLanes<double>;

struct Complex {
  Doubles re, im;
  Complex conjugate() const { return {re, -im}; }
  Complex operator*(Doubles x) const { return {re * x, im * x}; }
  Complex operator*(const Complex& z) const {
    return {re * z.re - im * z.im, re * z.im + im * z.re};
  }
  Complex operator+(const Complex& z) const { return {re + z.re, im + z.im}; }
  Complex operator-(const Complex& z) const { return {re - z.re, im - z.im}; }
};

// Systems `first` on, each `length` values long. Lanes past the last repeat it.
void gather(Address from, int64_t first, int live, int64_t length, Complex* to) {
  for (int lane = 0; lane < kSystems; ++lane) {
    const float* const values = at<float>(from) + 2 * length * (first + std::min(lane, live - 1));
    for (int64_t i = 0; i < length; ++i) {
      to[i].re[lane] = values[2 * i], to[i].im[lane] = values[2 * i + 1];
    }
  }
}

void scatter(const Complex* from, int64_t first, int live, int64_t length, Address to) {
  for (int lane = 0; lane < live; ++lane) {
    float* const values = at<float>(to) + 2 * length * (first + lane);
    for (int64_t i = 0; i < length; ++i) {
      values[2 * i] = from[i].re[lane], values[2 * i + 1] = from[i].im[lane];
    }
  }
}

// Row `order` of the matrix, left of its diagonal, times x.
FASTCL_INLINE Complex row_times(const Complex* column, const Complex* x, int64_t order) {
  Complex sum{};
  for (int64_t j = 0; j < order; ++j) sum = sum + column[order - j] * x[j];
  return sum;
}

// `x` holds the right-hand sides on entry. `filter` grows into the prediction-error filter.
void levinson(const Complex* column, Complex* filter, Complex* x, int64_t sides, int64_t size) {
  Doubles error = column[0].re, inverse = 1 / error;
  filter[0] = {splat(1.0), Doubles{}};
  for (int64_t order = 0; order < size; ++order) {
    if (order > 0) {
      const Complex reflection = row_times(column, filter, order) * inverse;
      filter[order] = Complex{};
      for (int64_t low = 0, high = order; low <= high; ++low, --high) {
        const Complex a = filter[low], b = filter[high];
        filter[low] = a - reflection * b.conjugate();
        filter[high] = b - reflection * a.conjugate();
      }
      error *= 1 - (reflection * reflection.conjugate()).re;
      inverse = 1 / error;
    }
    for (Complex* side = x; side < x + sides * size; side += size) {
      const Complex step = (side[order] - row_times(column, side, order)) * inverse;
      side[order] = Complex{};
      for (int64_t j = 0; j <= order; ++j) side[j] = side[j] + step * filter[order - j].conjugate();
    }
  }
}

// The matrix's gradient is -adjoint * solution^H, and each lag collects two of its diagonals.
void column_gradient(const Complex* adjoint, const Complex* solution, int64_t sides, int64_t size,
                     Complex* gradient) {
  for (int64_t lag = 0; lag < size; ++lag) {
    Complex sum{};
    for (int64_t start = 0; start < sides * size; start += size) {
      for (int64_t j = start; j + lag < start + size; ++j) {
        sum = sum - adjoint[j + lag] * solution[j].conjugate() -
              solution[j + lag] * adjoint[j].conjugate();
      }
    }
    gradient[lag] = lag ? sum : Complex{sum.re / 2, Doubles{}};
  }
}

}  // namespace

void toeplitz_solve(Address columns, Address b, Address x, Address earlier, Address grad_columns,
                    int64_t count, int64_t sides, int64_t size, int threads) {
  const int64_t length = sides * size;
  threads = threads_for(count * length * size, 1 << 15, threads);
  parallel_ranges(ceil_div(count, kSystems), threads, [&](int64_t begin, int64_t end, int) {
    std::vector<Complex> memory(2 * size + 2 * length);
    Complex *const column = memory.data(), *const filter = column + size;
    Complex *const found = filter + size, *const solution = found + length;
    for (int64_t first = begin * kSystems; first < end * kSystems; first += kSystems) {
      const int live = std::min<int64_t>(kSystems, count - first);
      gather(columns, first, live, size, column);
      gather(b, first, live, length, found);
      levinson(column, filter, found, sides, size);
      scatter(found, first, live, length, x);
      if (!earlier) continue;
      gather(earlier, first, live, length, solution);
      column_gradient(found, solution, sides, size, column);
      scatter(column, first, live, size, grad_columns);
    }
  });
}

}  // namespace fastcl
