// Admission, eviction and sampling for a replay buffer. A LARS victim takes two walks of a binary
// sum tree; each row that is still there at the end of its batch is copied once.
#include "replay.h"

#include "random.h"

namespace fastcl {
namespace {

constexpr int64_t kGrainBytes = 1 << 17;
enum Counter { kSeed, kSeen, kDrawn };
enum Stream { kAdmission, kSampling };

void set_loss(const Ledger& ledger, int64_t slot, float loss) {
  at<float>(ledger.losses)[slot] = loss = std::max(loss, 0.f);
  double* const tree = at<double>(ledger.tree);
  if (!tree) return;
  // Each parent is recomputed from its children, so the sums cannot drift.
  double sum = 1 / (loss + ledger.epsilon);
  for (int64_t node = ledger.leaves + slot; node >= 1; sum += tree[node ^ 1], node /= 2) {
    tree[node] = sum;
  }
}

int64_t find_victim(const Ledger& ledger, double fraction) {
  const double* const tree = at<double>(ledger.tree);
  double mass = fraction * tree[1];
  int64_t node = 1;
  while (node < ledger.leaves) {
    __builtin_prefetch(tree + 8 * node);
    const double left = tree[2 * node];
    // Rounding must not lead into the empty leaves past the last slot. A branch here would be
    // mispredicted half the time.
    const bool right = (mass >= left) & (tree[2 * node + 1] > 0);
    const double choices[] = {mass, mass - left};
    mass = choices[right];
    node = 2 * node + right;
  }
  return node - ledger.leaves;
}

// Calls copy(buffer's row, batch's row, bytes) for each item whose slot is not negative.
template <class Copy>
void for_each_row(const Rows& rows, const int64_t* slots, int64_t count, int64_t moved, int threads,
                  Copy copy) {
  for (const auto& tensor : rows) {
    const int64_t bytes = std::get<2>(tensor);
    if (bytes == 0) continue;
    parallel_ranges(count, threads_for(moved * bytes, kGrainBytes, threads),
                    [&](int64_t begin, int64_t end, int) {
                      for (int64_t i = begin; i < end; ++i) {
                        if (slots[i] < 0) continue;
                        copy(at<char>(std::get<0>(tensor)) + slots[i] * bytes,
                             at<char>(std::get<1>(tensor)) + i * bytes, bytes);
                      }
                    });
  }
}

}  // namespace

void replay_add(const Ledger& ledger, Address losses, int64_t count, const Rows& rows,
                int threads) {
  int64_t *const counters = at<int64_t>(ledger.counters), *const stamps =
                                                              at<int64_t>(ledger.stamps);
  std::vector<int64_t> slots(count, -1), numbers(count);
  int64_t moved = 0;
  for (int64_t i = 0; i < count; ++i) {
    const float loss = losses ? at<float>(losses)[i] : 0;
    if (!std::isfinite(loss)) continue;
    const int64_t number = ++counters[kSeen];
    int64_t slot = number - 1;
    if (number > ledger.capacity) {
      const auto words = philox(counters[kSeed], number, kAdmission, uint32_t{0});
      slot = below(words[0], words[1], number);
      if (slot >= ledger.capacity) continue;
      if (ledger.tree) slot = find_victim(ledger, below(words[2], words[3], 1LL << 53) * 0x1p-53);
    }
    slots[i] = slot, stamps[slot] = numbers[i] = number, ++moved;
    set_loss(ledger, slot, loss);
  }
  for (int64_t i = 0; i < count; ++i) {
    if (slots[i] >= 0 && stamps[slots[i]] != numbers[i]) slots[i] = -1;  // A later item took it.
  }
  for_each_row(rows, slots.data(), count, moved, threads,
               [](char* stored, char* item, int64_t bytes) { std::memcpy(stored, item, bytes); });
}

bool replay_sample(const Ledger& ledger, Address slots, int64_t count, const Rows& rows,
                   int threads) {
  int64_t *const counters = at<int64_t>(ledger.counters), *const chosen = at<int64_t>(slots);
  const int64_t seen = chosen[count] = counters[kSeen];
  if (seen == 0) return false;
  for (int64_t i = 0; i < count; ++i) {
    const auto words = philox(counters[kSeed], counters[kDrawn]++, kSampling, uint32_t{0});
    chosen[i] = below(words[0], words[1], std::min(seen, ledger.capacity));
    at<int64_t>(ledger.sampled_at)[chosen[i]] = seen;
  }
  for_each_row(rows, chosen, count, count, threads,
               [](char* stored, char* item, int64_t bytes) { std::memcpy(item, stored, bytes); });
  return true;
}

bool replay_update(const Ledger& ledger, Address slots, Address losses, int64_t count,
                   Address as_of) {
  const int64_t* const chosen = at<int64_t>(slots);
  const int64_t filled = std::min(at<int64_t>(ledger.counters)[kSeen], ledger.capacity);
  if (std::any_of(chosen, chosen + count, [=](int64_t s) { return s < 0 || s >= filled; })) {
    return false;
  }
  for (int64_t i = 0; i < count; ++i) {
    const int64_t slot = chosen[i];
    const int64_t sampled = as_of ? *at<int64_t>(as_of) : at<int64_t>(ledger.sampled_at)[slot];
    const float loss = at<float>(losses)[i];
    if (std::isfinite(loss) && at<int64_t>(ledger.stamps)[slot] <= sampled) {
      set_loss(ledger, slot, loss);
    }
  }
  return true;
}

}  // namespace fastcl
