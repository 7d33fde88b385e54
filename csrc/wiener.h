#pragma once

#include "runtime.h"

namespace fastcl {

// fastcl.nn.LearnedWiener's sizes and its three fixed matrices.
struct Wiener {
  int64_t batch, blocks, antennas, window, horizon, bins, context, hidden, rounds;
  Address to_lags, to_bins, blur;
  int threads;
};

int64_t wiener_workspace(const Wiener& sizes);

// Its forward pass, on dense tensors. `weights` holds each round's four weights and biases.
// `stages`, if given, is [batch, rounds, modes * bins + 1], and receives each round's estimate.
void wiener_predict(const Wiener& sizes, Address series, Address log_spectrum, Address log_noise,
                    Address context, std::vector<Address> weights, Address stages, Address future,
                    Address workspace);

int64_t wiener_backward_workspace(const Wiener& sizes);

// Adds to each thread's own row of `grad_weights`, in which the weights lie back to back.
void wiener_backward(const Wiener& sizes, Address series, Address log_spectrum, Address log_noise,
                     Address context, std::vector<Address> weights, Address stages,
                     Address grad_future, Address grad_spectrum, Address grad_noise,
                     Address grad_context, Address grad_weights, Address workspace);

}  // namespace fastcl
