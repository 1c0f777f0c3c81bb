inline Step ddim_step(const DdimStep& a) {
  constexpr Index kShare = 32768;
  return {ceil_div(a.size, kShare), 0, [=](Index task, float*) {
            const DdimStep b = a;  // A local copy cannot alias the output, so the loop vectorises.
            const Index end = std::min(b.size, (task + 1) * kShare);
            for (Index i = task * kShare; i < end; ++i) {
              const float moved = b.sample_scale * b.sample[i] + b.prediction_scale * b.prediction[i];
              b.out[i] = b.noise ? b.of_clean * std::clamp(moved, -1.0f, 1.0f) + b.of_sample * b.sample[i] +
                                       b.of_noise * b.noise[i]
                                 : moved;
            }
          }};
}
