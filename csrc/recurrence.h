#pragma once

#include <array>

#include "runtime.h"

namespace fastcl {

// One direction of one LSTM or GRU layer. Sequences are dense float32 [batch, steps, ...].
struct Layer {
  bool lstm;
  int64_t batch, steps, inputs, hidden;
  Address weight_ih, weight_hh;
  int threads;
};

// Floats of working memory for a pass that does, or does not, form the weights' gradients.
int64_t recurrence_workspace(const Layer& layer, bool weight_gradients);

// Biases and first states may be absent. `saved`, if given, receives five values per unit for an
// LSTM (its gates and its cell) and four for a GRU (its gates and the candidate's recurrent part).
void recurrence_forward(const Layer& layer, Address input, Address bias_ih, Address bias_hh,
                        Address first_hidden, Address first_cell, Address output,
                        Address last_hidden, Address last_cell, Address saved, Address workspace);

// On entry `grad_hidden` and `grad_cell` belong to the last states, and on return to the first.
// `delta_ih` and `delta_hh` receive the gradients of the two matrix products, which for an LSTM are
// one tensor, and `previous` each step's incoming hidden state. If they are absent, they live in
// the cache a tile at a time, and `grads` receives the gradients of the two weights and two biases.
void recurrence_backward(const Layer& layer, Address input, Address first_hidden,
                         Address first_cell, Address output, Address saved, Address grad_output,
                         Address grad_hidden, Address grad_cell, Address grad_input,
                         Address delta_ih, Address delta_hh, Address previous, Address workspace,
                         std::array<Address, 4> grads);

}  // namespace fastcl
