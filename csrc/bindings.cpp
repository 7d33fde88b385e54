// The Python module. It includes no torch header, so one binary serves every torch release.
// Kernels take raw addresses: fastcl.ops checks everything first.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <tuple>

#include "inference.h"
#include "linear.h"
#include "nmse.h"
#include "outer.h"
#include "recurrence.h"
#include "replay.h"
#include "step.h"
#include "toeplitz.h"
#include "wiener.h"
#include "windows.h"

namespace py = pybind11;
using namespace fastcl;

namespace {

// Raise it, here and in fastcl/ops/backend.py, whenever a signature or a layout changes.
constexpr int kInterfaceVersion = 3;

// Those that this processor runs, the fastest last.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> names{"portable"};
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
  }
#endif
  return names;
}

// A kernel whose first argument is a struct takes it from Python as a tuple of its fields.
template <class... Fields, class Result, class Struct, class... Rest>
auto from_tuple(Result (*kernel)(const Struct&, Rest...)) {
  return [kernel](std::tuple<Fields...> fields, Rest... rest) {
    return kernel(std::apply([](auto... field) { return Struct{field...}; }, fields), rest...);
  };
}

template <class Kernel>
auto on_table(Kernel kernel) {
  return from_tuple<int, Address, int64_t, double, double, Address, Address, double, int>(kernel);
}

template <class Kernel>
auto on_layer(Kernel kernel) {
  return from_tuple<bool, int64_t, int64_t, int64_t, int64_t, Address, Address, int>(kernel);
}

template <class Kernel>
auto on_buffer(Kernel kernel) {
  return from_tuple<int64_t, double, Address, Address, Address, Address, Address, int64_t>(kernel);
}

template <class Kernel>
auto on_program(Kernel kernel) {
  return from_tuple<std::string, int64_t, int64_t, int64_t, int64_t, int>(kernel);
}

template <class Kernel>
auto on_wiener(Kernel kernel) {
  using Size = int64_t;
  return from_tuple<Size, Size, Size, Size, Size, Size, Size, Size, Size, Address, Address, Address,
                    int>(kernel);
}

}  // namespace

PYBIND11_MODULE(FASTCL_MODULE, module) {
  module.attr("interface_version") = kInterfaceVersion;
  module.def("instruction_sets", instruction_sets);
  const auto def = [&](const char* name, auto kernel) {
    module.def(name, kernel, py::call_guard<py::gil_scoped_release>());
  };
  def("prefer_huge_pages", prefer_huge_pages);
  def("nmse_forward", nmse_forward);
  def("nmse_backward", nmse_backward);
  def("squared_norm", on_table(squared_norm));
  def("adam_step", on_table(adam_step));
  def("sgd_step", on_table(sgd_step));
  def("before_step", on_table(before_step));
  def("after_step", on_table(after_step));
  def("quadratic", on_table(quadratic));
  def("consolidate", on_table(consolidate));
  def("linear", linear);
  def("toeplitz_solve", toeplitz_solve);
  def("inference_workspace", on_program(inference_workspace));
  def("infer", on_program(infer));
  def("wiener_workspace", on_wiener(wiener_workspace));
  def("wiener_predict", on_wiener(wiener_predict));
  def("wiener_backward_workspace", on_wiener(wiener_backward_workspace));
  def("wiener_backward", on_wiener(wiener_backward));
  def("outer_workspace", outer_workspace);
  def("outer_sum", outer_sum);
  def("recurrence_workspace", on_layer(recurrence_workspace));
  def("recurrence_forward", on_layer(recurrence_forward));
  def("recurrence_backward", on_layer(recurrence_backward));
  def("replay_add", on_buffer(replay_add));
  def("replay_sample", on_buffer(replay_sample));
  def("replay_update", on_buffer(replay_update));
  def("cut_windows",
      from_tuple<Address, int64_t, int64_t, Address, int64_t, int64_t, int64_t, uint64_t>(
          cut_windows));
}
