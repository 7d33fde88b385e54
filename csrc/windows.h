#pragma once

#include "runtime.h"

namespace fastcl {

// A float32 series of shape [time, channels, width], and the times at which windows may start.
struct Series {
  Address values;
  int64_t channels, width;
  Address starts;
  int64_t start_count, window, horizon;
  uint64_t seed;
};

// Fills `count` samples, numbered from `first`. A number is the window's index or, with `random`,
// the counter that picks it.
void cut_windows(const Series& series, int64_t first, int64_t count, bool random, double low_snr,
                 double high_snr, Address history, Address future, int threads);

}  // namespace fastcl
