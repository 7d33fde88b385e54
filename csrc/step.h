#pragma once

#include "runtime.h"

namespace fastcl {

// A table of parameters (fastcl/ops/table.py) and how their gradients are to be changed.
struct Regularised {
  int dtype;
  Address rows;
  int64_t count;
  double pull;  // The penalty's gradient is pull * importance * (parameter - anchor).
  double sign;  // -1 if the optimizer maximises.
  Address consolidated;
  Address squared_norm;  // Of all penalised gradients, in float64. Absent with no clipping.
  double max_norm;
  int threads;
};

double squared_norm(const Regularised& table);
void adam_step(const Regularised& table, double lr, double beta1, double beta2, double eps,
               double weight_decay, bool decoupled);
void sgd_step(const Regularised& table, double lr, double momentum, double dampening,
              double weight_decay, bool nesterov);
void before_step(const Regularised& table, bool record);
void after_step(const Regularised& table);

// The sum of importance * (parameter - anchor)^2.
double quadratic(const Regularised& table);

// SI's hand-over. Without `commit` it changes nothing, and returns NaN if a weight or a new
// importance is not finite, and else 0.
double consolidate(const Regularised& table, double damping, bool commit);

}  // namespace fastcl
