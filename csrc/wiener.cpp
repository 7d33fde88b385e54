// fastcl.nn.LearnedWiener's forward pass, a sample at a time.
#include "wiener_sample.h"

namespace fastcl {

using namespace wiener;

int64_t wiener_workspace(const Wiener& sizes) {
  return parts_for(sizes) * Sample{sizes, {nullptr}}.arena.used + 16;
}

void wiener_predict(const Wiener& sizes, Address series, Address log_spectrum, Address log_noise,
                    Address context, std::vector<Address> weights, Address stages, Address future,
                    Address workspace) {
  const int64_t part_floats = Sample{sizes, {nullptr}}.arena.used;
  parallel_ranges(sizes.batch, parts_for(sizes), [&](int64_t begin, int64_t end, int part) {
    Sample s{sizes, {aligned(workspace) + part * part_floats}};
    s.prepare();
    const int64_t spectra = s.modes * s.bins;
    for (int64_t index = begin; index < end; ++index) {
      const float* const values = at<float>(series) + index * s.modes * s.floats;
      s.start_with(values);
      s.set_estimate(at<float>(log_spectrum) + index * spectra, at<float>(log_noise)[index]);
      for (int64_t round = 0; round < s.rounds; ++round) {
        s.round(values, at<float>(context) + index * s.context, &weights[round * kWeightsPerRound]);
        if (stages)
          *std::copy_n(s.log_spectrum, spectra, s.stage(stages, index, round)) = s.log_noise;
      }
      s.for_each_chunk([&](int64_t start, int64_t count) {
        s.filter(values, start, count, at<float>(future) + index * s.modes * 2 * s.horizon);
      });
    }
  });
}

}  // namespace fastcl
