// An LSTM or GRU layer over a whole sequence, forward and backward, each pass at
// 2 * gates * hidden * (inputs + hidden) flops per sample and step.
// A thread takes a tile of the batch through all the steps, so threads never wait for each other.
#include "recurrence.h"

#include "functions.h"
#include "matmul.h"
#include "outer.h"

namespace fastcl {
namespace {

constexpr int64_t kGrain = 1 << 18;

struct Shape : Layer {
  bool weight_gradients = false;
  int64_t gates = (lstm ? 4 : 3) * hidden;
  int64_t kept = (lstm ? 5 : 4) * hidden;
  int64_t size_ih = std::max(packed_size(inputs, gates), packed_size(gates, inputs));
  int64_t size_hh = std::max(packed_size(hidden, gates), packed_size(gates, hidden));
  // Small weights stay in the cache and leave room for few rows. Large ones stream from memory,
  // and need many rows to pay for it.
  int64_t most_rows = size_ih + size_hh <= 1 << 17 ? 12 : kRowBlock;
  int parts = std::min<int64_t>(
      threads_for(batch * steps * gates * (inputs + hidden), kGrain, threads), batch);
  int64_t tile_rows = std::min(most_rows, ceil_div(batch, parts));
  // One more cache line a row keeps power-of-two widths out of each other's cache sets.
  int64_t sums_stride = round_up(gates, 16) + 16;
  int64_t delta_floats = round_up(tile_rows * steps * gates, 16);
  int64_t grad_floats = round_up(gates * (inputs + hidden + 2), 16);
  int64_t tile_floats =
      weight_gradients ? grad_floats + 3 * delta_floats : tile_rows * 2 * sums_stride;

  float* packed_ih(Address workspace) const { return aligned(workspace); }
  float* packed_hh(Address workspace) const { return packed_ih(workspace) + round_up(size_ih, 16); }
  float* biases(Address workspace) const { return packed_hh(workspace) + round_up(size_hh, 16); }
  float* tile_memory(Address workspace, int part) const {
    return biases(workspace) + 2 * sums_stride + part * tile_floats;
  }
  int64_t workspace_floats() const {
    return 48 + size_ih + size_hh + 2 * sums_stride + parts * tile_floats;
  }

  // Calls body(first row, rows, working memory, whether it is a thread's first) for tiles of about
  // equal size.
  template <class Body>
  void for_each_tile(Address workspace, Body body) const {
    parallel_ranges(batch, parts, [&](int64_t begin, int64_t end, int part) {
      const int64_t even = ceil_div(end - begin, ceil_div(end - begin, tile_rows));
      const int64_t rows = std::min(round_up(even, kTileRows), tile_rows);
      for (int64_t first = begin; first < end; first += rows) {
        body(first, std::min(rows, end - first), tile_memory(workspace, part), first == begin);
      }
    });
  }
};

template <class Count>
FASTCL_INLINE Floats load_or_zero(const float* from, int64_t offset, Count count) {
  return from ? load(from + offset, count) : Floats{};
}

// One sample at one step. The sums are those of the two products; an LSTM's are added already.
struct Forward {
  int64_t hidden;
  const float *sums_ih, *sums_hh, *bias_ih, *bias_hh;
  float *cells, *state, *output, *saved;

  template <class Count>
  FASTCL_INLINE void keep(int64_t i, Count count, std::initializer_list<Floats> values) const {
    if (!saved) return;
    for (const Floats& value : values) store(saved + std::exchange(i, i + hidden), value, count);
  }

  template <class Count>
  FASTCL_INLINE void lstm(int64_t i, Count count) const {
    const auto sum = [&](int gate) FASTCL_INLINE_LAMBDA {
      return load(sums_ih + gate * hidden + i) + load(bias_ih + gate * hidden + i);
    };
    const Floats in = sigmoid(sum(0)), forget = sigmoid(sum(1));
    const Floats candidate = hyperbolic_tangent(sum(2)), out = sigmoid(sum(3));
    const Floats cell = store(cells + i, forget * load(cells + i, count) + in * candidate, count);
    store(state + i, out, count);
    keep(i, count, {in, forget, candidate, out, cell});
  }

  // Apart from the gates, since the processor cannot overlap one long chain with the next.
  FASTCL_INLINE void lstm_output() const {
    for_each_vector<float>(0, hidden, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
      const Floats next = load(state + i, count) * hyperbolic_tangent(load(cells + i, count));
      store(output + i, store(state + i, next, count), count);
    });
  }

  template <class Count>
  FASTCL_INLINE void gru(int64_t i, Count count) const {
    const auto ih = [&](int gate) FASTCL_INLINE_LAMBDA {
      return load(sums_ih + gate * hidden + i) + load(bias_ih + gate * hidden + i);
    };
    const auto hh = [&](int gate) FASTCL_INLINE_LAMBDA {
      return load(sums_hh + gate * hidden + i) + load(bias_hh + gate * hidden + i);
    };
    const Floats reset = sigmoid(ih(0) + hh(0)), update = sigmoid(ih(1) + hh(1));
    const Floats recurrent = hh(2), candidate = hyperbolic_tangent(ih(2) + reset * recurrent);
    const Floats next = candidate + update * (load(state + i, count) - candidate);
    store(state + i, next, count);
    store(output + i, next, count);
    keep(i, count, {reset, update, candidate, recurrent});
  }
};

struct Backward {
  int64_t hidden;
  const float *saved, *old_hidden, *old_cell, *grad_output;
  float *grad_hidden, *grad_cell, *delta_ih, *delta_hh, *previous;

  template <class Count>
  FASTCL_INLINE void lstm(int64_t i, Count count) const {
    const auto kept = [&](int k)
                          FASTCL_INLINE_LAMBDA { return load(saved + k * hidden + i, count); };
    const Floats in = kept(0), forget = kept(1), candidate = kept(2), out = kept(3);
    const Floats squashed = hyperbolic_tangent(kept(4));
    const Floats grad = load(grad_hidden + i, count) + load_or_zero(grad_output, i, count);
    const Floats cell = load(grad_cell + i, count) + grad * out * (1 - squashed * squashed);
    store(delta_ih + i, cell * candidate * in * (1 - in), count);
    store(delta_ih + hidden + i, cell * load_or_zero(old_cell, i, count) * forget * (1 - forget),
          count);
    store(delta_ih + 2 * hidden + i, cell * in * (1 - candidate * candidate), count);
    store(delta_ih + 3 * hidden + i, grad * squashed * out * (1 - out), count);
    store(grad_cell + i, cell * forget, count);
    store(previous + i, load_or_zero(old_hidden, i, count), count);
  }

  template <class Count>
  FASTCL_INLINE void gru(int64_t i, Count count) const {
    const auto kept = [&](int k)
                          FASTCL_INLINE_LAMBDA { return load(saved + k * hidden + i, count); };
    const Floats reset = kept(0), update = kept(1), candidate = kept(2), recurrent = kept(3);
    const Floats old = store(previous + i, load_or_zero(old_hidden, i, count), count);
    const Floats grad = load(grad_hidden + i, count) + load_or_zero(grad_output, i, count);
    const Floats to_candidate = grad * (1 - update) * (1 - candidate * candidate);
    const Floats to_reset = to_candidate * recurrent * reset * (1 - reset);
    const Floats to_update = grad * (old - candidate) * update * (1 - update);
    for (float* delta : {delta_ih, delta_hh}) {
      store(delta + i, to_reset, count);
      store(delta + hidden + i, to_update, count);
    }
    store(delta_ih + 2 * hidden + i, to_candidate, count);
    store(delta_hh + 2 * hidden + i, to_candidate * reset, count);
    store(grad_hidden + i, grad * update, count);
  }
};

template <class Step>
FASTCL_INLINE void apply(const Step step, bool lstm) {
  if (lstm) {
    for_each_vector<float>(
        0, step.hidden, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA { step.lstm(i, count); });
  } else {
    for_each_vector<float>(0, step.hidden,
                           [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA { step.gru(i, count); });
  }
}

float* offset(Address base, int64_t floats) { return base ? at<float>(base) + floats : nullptr; }

void copy_or_zero(const float* from, int64_t size, float* to) {
  from ? std::copy_n(from, size, to) : std::fill_n(to, size, 0.f);
}

}  // namespace

int64_t recurrence_workspace(const Layer& layer, bool weight_gradients) {
  return Shape{layer, weight_gradients}.workspace_floats();
}

void recurrence_forward(const Layer& layer, Address input, Address bias_ih, Address bias_hh,
                        Address first_hidden, Address first_cell, Address output,
                        Address last_hidden, Address last_cell, Address saved, Address workspace) {
  const Shape s{layer};
  const int64_t hidden = s.hidden, steps = s.steps;
  prefer_huge_pages(workspace, s.workspace_floats() * sizeof(float));
  prefer_huge_pages(saved, s.batch * steps * s.kept * sizeof(float));
  prefer_huge_pages(output, s.batch * steps * hidden * sizeof(float));
  pack(at<float>(s.weight_ih), s.gates, s.inputs, true, s.packed_ih(workspace), s.threads);
  pack(at<float>(s.weight_hh), s.gates, hidden, true, s.packed_hh(workspace), s.threads);
  float *const own_ih = s.biases(workspace), *const own_hh = own_ih + s.sums_stride;
  std::fill_n(own_ih, 2 * s.sums_stride, 0.f);
  copy_or_zero(at<float>(bias_ih), s.gates, own_ih);
  copy_or_zero(at<float>(bias_hh), s.gates, own_hh);
  for (int64_t i = 0; s.lstm && i < s.gates; ++i) own_ih[i] += own_hh[i];

  s.for_each_tile(workspace, [&](int64_t first, int64_t rows, float* sums_ih, bool) {
    float* const sums_hh = s.lstm ? sums_ih : sums_ih + rows * s.sums_stride;
    float* const hiddens = at<float>(last_hidden) + first * hidden;
    // Whole vectors are read past each row's end, where stray subnormals would be slow.
    std::fill_n(sums_ih, 2 * rows * s.sums_stride, 0.f);
    copy_or_zero(offset(first_hidden, first * hidden), rows * hidden, hiddens);
    if (s.lstm) {
      copy_or_zero(offset(first_cell, first * hidden), rows * hidden,
                   offset(last_cell, first * hidden));
    }
    for (int64_t t = 0; t < steps; ++t) {
      multiply(at<float>(input) + (first * steps + t) * s.inputs, steps * s.inputs,
               s.packed_ih(workspace), sums_ih, s.sums_stride, rows, s.inputs, s.gates, false);
      if (t > 0 || first_hidden) {
        multiply(hiddens, hidden, s.packed_hh(workspace), sums_hh, s.sums_stride, rows, hidden,
                 s.gates, s.lstm);
      }
      const auto step_of = [&](int64_t row) FASTCL_INLINE_LAMBDA {
        const int64_t place = (first + row) * steps + t;
        return Forward{hidden,
                       sums_ih + row * s.sums_stride,
                       sums_hh + row * s.sums_stride,
                       own_ih,
                       own_hh,
                       offset(last_cell, (first + row) * hidden),
                       hiddens + row * hidden,
                       at<float>(output) + place * hidden,
                       offset(saved, place * s.kept)};
      };
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t place = (first + row) * steps + t;
        // The next step's memory arrives during its products.
        const int64_t next = t + 1 < steps ? place + 1 : place + 1 + (rows - 1) * steps;
        prefetch(offset(input, next * s.inputs), s.inputs);
        prefetch(offset(output, next * hidden), hidden);
        prefetch(offset(saved, next * s.kept), s.kept);
        apply(step_of(row), s.lstm);
      }
      for (int64_t row = 0; s.lstm && row < rows; ++row) step_of(row).lstm_output();
    }
  });
}

void recurrence_backward(const Layer& layer, Address input, Address first_hidden,
                         Address first_cell, Address output, Address saved, Address grad_output,
                         Address grad_hidden, Address grad_cell, Address grad_input,
                         Address delta_ih, Address delta_hh, Address previous, Address workspace,
                         std::array<Address, 4> grads) {
  const Shape s{layer, !delta_ih};
  const int64_t hidden = s.hidden, steps = s.steps, places = s.batch * steps;
  prefer_huge_pages(workspace, s.workspace_floats() * sizeof(float));
  for (Address delta : {delta_ih, delta_hh}) prefer_huge_pages(delta, places * s.gates * 4);
  prefer_huge_pages(previous, places * hidden * sizeof(float));
  prefer_huge_pages(grad_input, places * s.inputs * sizeof(float));
  pack(at<float>(s.weight_hh), s.gates, hidden, false, s.packed_hh(workspace), s.threads);
  if (grad_input) {
    pack(at<float>(s.weight_ih), s.gates, s.inputs, false, s.packed_ih(workspace), s.threads);
  }

  const int64_t sizes[] = {s.gates * s.inputs, s.gates * hidden, s.gates, s.gates};
  const int64_t starts[] = {0, sizes[0], sizes[0] + sizes[1], sizes[0] + sizes[1] + s.gates};

  s.for_each_tile(workspace, [&](int64_t first, int64_t rows, float* memory, bool fresh) {
    float* const own = memory + s.grad_floats;
    float* const ih = delta_ih ? offset(delta_ih, first * steps * s.gates) : own;
    float* const hh = s.lstm     ? ih
                      : delta_hh ? offset(delta_hh, first * steps * s.gates)
                                 : own + s.delta_floats;
    float* const olds =
        previous ? offset(previous, first * steps * hidden) : own + 2 * s.delta_floats;
    for (int64_t t = steps - 1; t >= 0; --t) {
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t in_tile = row * steps + t, place = first * steps + in_tile;
        const int64_t state = (first + row) * hidden;
        const int64_t next = t > 0 ? place - 1 : place + (rows + 1) * steps - 1;
        prefetch(offset(saved, next * s.kept - hidden), s.kept + hidden);
        prefetch(offset(output, (next - 1) * hidden), hidden);
        prefetch(offset(grad_output, next * hidden), hidden);
        const float* const kept = at<float>(saved) + place * s.kept;
        apply(Backward{hidden, kept,
                       t ? offset(output, (place - 1) * hidden) : offset(first_hidden, state),
                       t ? kept - hidden : offset(first_cell, state),
                       offset(grad_output, place * hidden), offset(grad_hidden, state),
                       offset(grad_cell, state), ih + in_tile * s.gates, hh + in_tile * s.gates,
                       olds + in_tile * hidden},
              s.lstm);
      }
      if (t > 0 || first_hidden) {
        multiply(hh + t * s.gates, steps * s.gates, s.packed_hh(workspace),
                 offset(grad_hidden, first * hidden), hidden, rows, s.gates, hidden, !s.lstm);
      }
    }
    for (int64_t done = 0; grad_input && done < rows * steps; done += kRowBlock) {
      multiply(ih + done * s.gates, s.gates, s.packed_ih(workspace),
               offset(grad_input, (first * steps + done) * s.inputs), s.inputs,
               std::min(kRowBlock, rows * steps - done), s.gates, s.inputs, false);
    }
    if (!s.weight_gradients) return;
    add_cached_outer(ih, offset(input, first * steps * s.inputs), rows * steps, s.gates, s.inputs,
                     fresh, memory, memory + starts[2]);
    add_cached_outer(hh, olds, rows * steps, s.gates, hidden, fresh, memory + starts[1],
                     s.lstm ? nullptr : memory + starts[3]);
  });

  for (int i = 0; i < 4 && grads[i]; ++i) {
    const int64_t start = starts[s.lstm && i == 3 ? 2 : i];
    std::copy_n(s.tile_memory(workspace, 0) + start, sizes[i], at<float>(grads[i]));
    for (int part = 1; part < s.parts; ++part) {
      add_to(at<float>(grads[i]), s.tile_memory(workspace, part) + start, sizes[i]);
    }
  }
}

}  // namespace fastcl
