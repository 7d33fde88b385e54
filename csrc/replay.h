#pragma once

#include <tuple>

#include "runtime.h"

namespace fastcl {

// The bookkeeping of a replay buffer, as fastcl/ops/replay.py lays it out.
struct Ledger {
  int64_t capacity;
  double epsilon;
  Address counters, losses, stamps, sampled_at;
  Address tree;  // Absent for the reservoir policy.
  int64_t leaves;
};

// For each tensor: the buffer's rows, the batch's rows, and the bytes in a row.
using Rows = std::vector<std::tuple<Address, Address, int64_t>>;

void replay_add(const Ledger& ledger, Address losses, int64_t count, const Rows& rows, int threads);

// `slots` receives `count` slots and then the number of observations so far. False if it is empty.
bool replay_sample(const Ledger& ledger, Address slots, int64_t count, const Rows& rows,
                   int threads);

// `as_of`, if given, is that number. False, with nothing changed, if a slot is not filled.
bool replay_update(const Ledger& ledger, Address slots, Address losses, int64_t count,
                   Address as_of);

}  // namespace fastcl
