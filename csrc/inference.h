#pragma once

#include <string>

#include "runtime.h"

namespace fastcl {

// A whole network, as fastcl/ops/inference.py records it: its stages, packed, and `slots` places
// for their results, each of `slot_floats` a sample. The input goes in the first.
struct Program {
  std::string stages;
  int64_t slots, slot_floats, inputs, batch;
  int threads;
};

int64_t inference_workspace(const Program& program);

// With `rescale`, each sample is divided by the RMS of its complex pairs, and its result multiplied
// by it. It then returns false if a sample is not finite.
bool infer(const Program& program, Address input, Address output, Address workspace, bool rescale);

}  // namespace fastcl
