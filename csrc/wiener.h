#pragma once

#include "runtime.h"

namespace fastcl {

// fastcl.nn.LearnedWiener's sizes and its three fixed matrices.
struct Wiener {
  int64_t batch, blocks, antennas, window, horizon, bins, context, hidden;
  Address to_lags, to_bins, blur;
  int threads;
};

int64_t wiener_workspace(const Wiener& sizes);

// Its forward pass, on dense tensors. `weights` holds each round's four weights and biases.
void wiener_predict(const Wiener& sizes, Address series, Address log_spectrum, Address log_noise,
                    Address context, std::vector<Address> weights, Address future,
                    Address workspace);

}  // namespace fastcl
