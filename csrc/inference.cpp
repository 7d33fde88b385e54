// A network's whole forward pass in one call, since for a few samples dispatching each layer costs
// more than computing it. A thread takes a tile of the batch through all the stages.
#include "inference.h"

#include <atomic>

#include "functions.h"
#include "linear.h"
#include "matmul.h"
#include "recurrence.h"
#include "rows.h"

namespace fastcl {
namespace {

enum class Kind : int64_t { linear, linear_relu, offset, norm, attention, last, lstm, gru };

// A sample's result is [rows, width], and its last operand [steps, inputs].
struct Stage {
  Kind kind;
  int64_t rows, width, steps, inputs, to, from[3];
  Address weights[4];
  double setting;  // A norm's epsilon, or the number of attention heads.

  bool recurrent() const { return kind == Kind::lstm || kind == Kind::gru; }
  Layer layer(int64_t batch, int threads) const {
    return {kind == Kind::lstm, batch, steps, inputs, width, weights[0], weights[1], threads};
  }
};

struct Plan {
  std::vector<Stage> stages;
  int parts = 1, threads_in_part = 1;
  int64_t tile = 24, slot_floats, scratch_floats = 0, part_floats;

  explicit Plan(const Program& program) : stages(program.stages.size() / sizeof(Stage)) {
    std::memcpy(stages.data(), program.stages.data(), program.stages.size());
    int64_t work = 0;
    for (const Stage& stage : stages) {
      work += stage.rows * stage.width * stage.inputs;
      // Weights that stream from memory at every step need many rows to pay for it.
      if (stage.recurrent() && stage.width > 128) tile = kRowBlock;
    }
    if (program.batch < program.threads) {
      threads_in_part = threads_for(program.batch * work, 1 << 22, program.threads);
      tile = program.batch;
    } else {
      parts = threads_for(program.batch * work, 1 << 19, program.threads);
      tile = std::min(tile, ceil_div(program.batch, parts));
    }
    for (const Stage& s : stages) {
      scratch_floats = std::max(
          scratch_floats,
          s.recurrent()
              ? recurrence_workspace(s.layer(tile, threads_in_part), false) + 2 * tile * s.width
          : s.kind == Kind::attention
              ? packed_size(s.width + s.rows, s.steps) + packed_size(s.steps, kPanel)
              : s.inputs * (s.width + 16) + 16);
    }
    slot_floats = round_up(tile * program.slot_floats, 16);
    part_floats = round_up(program.slots * slot_floats + scratch_floats + tile, 16);
  }
};

void normalise_row(const Stage& s, const float* x, const float* residual, float* to) {
  if (residual) {
    map_row(to, s.width, [](Floats a, Floats b) { return a + b; }, x, residual);
    x = to;
  }
  const float mean = row_sum(x, s.width) / s.width;
  map_row(to, s.width, [=](Floats a) { return a - mean; }, x);
  const float gain = 1 / std::sqrt(dot(to, to, s.width) / s.width + float(s.setting));
  map_row(
      to, s.width, [=](Floats a, Floats weight, Floats bias) { return a * gain * weight + bias; },
      to, at<float>(s.weights[0]), at<float>(s.weights[1]));
}

void softmax(float* scores, int64_t size, float gain) {
  float top = scores[0];
  for (int64_t i = 1; i < size; ++i) top = std::max(top, scores[i]);
  map_row(scores, size, [=](Floats x) { return exponential((x - top) * gain); }, scores);
  const float share = 1 / row_sum(scores, size);
  map_row(scores, size, [=](Floats x) { return x * share; }, scores);
}

void attend(const Stage& s, const float* query, const float* key, const float* value, float* to,
            float* scratch) {
  const int64_t head = s.width / int64_t(s.setting), stride = packed_size(1, s.steps);
  float *const keys = scratch, *const scores = keys + s.width * stride;
  float* const values = scores + s.rows * stride;
  pack(key, s.steps, s.width, true, keys, 1);
  for (int64_t first = 0; first < s.width; first += head) {
    for (int64_t step = 0; step < s.steps; step += kPanel) {
      const int64_t count = std::min<int64_t>(kPanel, s.steps - step);
      multiply(query + first, s.width, keys + step * s.width + packed_size(first, count),
               scores + step, stride, s.rows, head, count, false);
    }
    for (int64_t row = 0; row < s.rows; ++row) {
      softmax(scores + row * stride, s.steps, 1 / std::sqrt(float(head)));
    }
    for (int64_t column = first; column < first + head; column += kPanel) {
      const int64_t count = std::min<int64_t>(kPanel, first + head - column);
      pack_panel(value + column, s.width, s.steps, count, false, values);
      multiply(scores, stride, values, to + column, s.width, s.rows, s.steps, count, false);
    }
  }
}

void run(const Stage& s, const Plan& plan, float* slots, float* scratch, int64_t batch) {
  const auto slot = [&](int64_t index) { return slots + index * plan.slot_floats; };
  float *const to = slot(s.to), *const x = slot(s.from[0]);
  const int64_t size = s.rows * s.width, operand = s.steps * s.inputs;
  switch (s.kind) {
    case Kind::linear:
    case Kind::linear_relu:
      return linear(address_of(x), s.weights[0], true, s.weights[1], s.kind == Kind::linear_relu, 0,
                    batch * s.rows, s.inputs, s.width, address_of(to), address_of(scratch),
                    plan.threads_in_part);
    case Kind::lstm:
    case Kind::gru: {
      const int64_t state = batch * s.width;
      return recurrence_forward(s.layer(batch, plan.threads_in_part), address_of(x), s.weights[2],
                                s.weights[3], 0, 0, address_of(to), address_of(scratch),
                                address_of(scratch + state), 0, address_of(scratch + 2 * state));
    }
    case Kind::offset:
      for (int64_t i = 0; i < batch * size; i += size) {
        map_row(
            to + i, size, [](Floats a, Floats b) { return a + b; }, x + i, at<float>(s.weights[0]));
      }
      return;
    case Kind::norm:
      for (int64_t i = 0; i < batch * size; i += s.width) {
        normalise_row(s, x + i, s.from[1] < 0 ? nullptr : slot(s.from[1]) + i, to + i);
      }
      return;
    case Kind::attention:
      for (int64_t i = 0; i < batch; ++i) {
        attend(s, x + i * size, slot(s.from[1]) + i * operand, slot(s.from[2]) + i * operand,
               to + i * size, scratch);
      }
      return;
    case Kind::last:
      for (int64_t i = 0; i < batch; ++i) {
        std::copy_n(x + (i + 1) * operand - size, size, to + i * size);
      }
  }
}

// In float64, the squares of raw gains stay in range.
float complex_rms(const float* values, int64_t size) {
  Doubles sum{};
  for_each_vector<float>(0, size, [&](int64_t i, auto count) FASTCL_INLINE_LAMBDA {
    const Floats x = load(values + i, count);
    Doubles low, high;
    for (int k = 0; k < kLanes<double>; ++k) low[k] = x[k], high[k] = x[k + kLanes<double>];
    sum += low * low + high * high;
  });
  return std::sqrt(2 * sum_lanes(sum) / size);
}

}  // namespace

int64_t inference_workspace(const Program& program) {
  const Plan plan(program);
  return plan.parts * plan.part_floats + 16;
}

bool infer(const Program& program, Address input, Address output, Address workspace, bool rescale) {
  const Plan plan(program);
  const Stage& last = plan.stages.back();
  const int64_t inputs = program.inputs, outputs = last.rows * last.width;
  std::atomic<bool> finite = true;
  prefer_huge_pages(workspace, plan.parts * plan.part_floats * sizeof(float));
  parallel_ranges(program.batch, plan.parts, [&](int64_t begin, int64_t end, int part) {
    float* const slots = aligned(workspace) + part * plan.part_floats;
    float* const scratch = slots + program.slots * plan.slot_floats;
    float* const scales = scratch + plan.scratch_floats;
    for (int64_t first = begin; first < end; first += plan.tile) {
      const int64_t batch = std::min(plan.tile, end - first);
      for (int64_t i = 0; i < batch; ++i) {
        const float* const sample = at<float>(input) + (first + i) * inputs;
        scales[i] = rescale ? complex_rms(sample, inputs) : 1;
        if (!std::isfinite(scales[i])) finite = false;
        const float scale = std::max(scales[i], std::numeric_limits<float>::min());
        map_row(slots + i * inputs, inputs, [=](Floats x) { return x / scale; }, sample);
      }
      for (const Stage& stage : plan.stages) run(stage, plan, slots, scratch, batch);
      for (int64_t i = 0; i < batch; ++i) {
        map_row(
            at<float>(output) + (first + i) * outputs, outputs,
            [&](Floats x) { return x * scales[i]; },
            slots + last.to * plan.slot_floats + i * outputs);
      }
    }
  });
  return finite;
}

}  // namespace fastcl
