// What every kernel needs from its host: threads, addresses and element types.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

#if defined(_OPENMP)
#include <omp.h>
#endif
#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "simd.h"

namespace fastcl {

// A tensor's data_ptr(), already checked by fastcl.ops. Zero stands for "absent".
using Address = std::uintptr_t;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

inline Address address_of(const float* values) { return reinterpret_cast<Address>(values); }

// Calls body(T{}) for the element type that fastcl.ops.backend.DTYPE_CODES gives this code.
template <class Body>
auto with_dtype(int code, Body body) {
  switch (code) {
    case 0:
      return body(float{});
    case 1:
      return body(double{});
    case 2:
      return body(BFloat16{});
    case 3:
      return body(Float16{});
  }
  throw std::invalid_argument("unknown dtype code");
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The first cache line's start at or after `address`.
inline float* aligned(Address address) { return at<float>(round_up(address, 64)); }

// A thread's own working memory, kept between calls. It stays about the size of the L2 cache;
// whatever grows with the job is a tensor that the caller provides.
inline float* scratch(int64_t floats) {
  thread_local std::vector<float> memory;
  if (int64_t(memory.size()) < floats + 16) memory = std::vector<float>(floats + 16);
  return aligned(address_of(memory.data()));
}

// Below `grain` units of work each, waking more threads costs more than it saves.
inline int threads_for(int64_t work, int64_t grain, int available) {
  return static_cast<int>(std::clamp<int64_t>(work / grain, 1, available));
}

// Cuts [0, count) into `parts` ranges and calls body(begin, end, part) on each, in parallel.
template <class Body>
void parallel_ranges(int64_t count, int parts, Body body) {
  if (parts == 1) return body(int64_t{0}, count, 0);
#if defined(_OPENMP)
#pragma omp parallel for schedule(static, 1) num_threads(parts)
#endif
  for (int part = 0; part < parts; ++part) {
    body(count * part / parts, count * (part + 1) / parts, part);
  }
}

// The same, adding up what the calls return in a fixed order.
template <class Body>
auto parallel_sum(int64_t count, int parts, Body body) {
  using Sum = decltype(body(count, count));
  if (parts == 1) return body(0, count);
  std::vector<Sum> sums(parts);
  parallel_ranges(count, parts,
                  [&](int64_t begin, int64_t end, int part) { sums[part] = body(begin, end); });
  Sum total{};
  for (const Sum& sum : sums) total += sum;
  return total;
}

inline void add_to(float* total, const float* part, int64_t size) {
  for (int64_t i = 0; i < size; ++i) total[i] += part[i];
}

FASTCL_INLINE void prefetch(const float* start, int64_t floats) {
  for (int64_t i = 0; start && i < floats; i += 16) __builtin_prefetch(start + i);
}

// A large new tensor is unmapped memory, and faulting it in 4 kB at a time takes longer than
// computing its values.
inline void prefer_huge_pages([[maybe_unused]] Address start, [[maybe_unused]] int64_t bytes) {
#if defined(__linux__)
  constexpr Address kHugePage = 2 << 20;
  if (!start || bytes < 2 * int64_t{kHugePage}) return;
  const Address first = (start + kHugePage - 1) & -kHugePage;
  madvise(at<void>(first), ((start + bytes) & -kHugePage) - first, MADV_HUGEPAGE);
#endif
}

}  // namespace fastcl
