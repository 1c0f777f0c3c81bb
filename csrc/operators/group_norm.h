// totals[groups, 2] = a block of pixels' sums and sums of squares.
// In float32 they are taken about the block's first pixel, so that a large mean does not swamp a small variance.
inline void sum_moments(const GroupNorm& a, const float* x, Index pixels, float* scratch, double* totals) {
  const Index channels = a.channels;
  float *sums = scratch, *squares = scratch + channels;
  std::fill_n(scratch, 2 * channels, 0.0f);
  for (Index top = 0; top < pixels; top += 8) {
    for_each_vector(channels, [&](Index c, auto lanes) {
      const Vec pivot = load(x + c, lanes);
      Vec sum{}, square{};
      for (Index p = top; p < std::min(top + 8, pixels); ++p) {
        __builtin_prefetch(x + (p + 8) * channels + c);
        const Vec offset = load(x + p * channels + c, lanes) - pivot;
        sum += offset, square = fma(offset, offset, square);
      }
      store(sums + c, load(sums + c, lanes) + sum, lanes);
      store(squares + c, load(squares + c, lanes) + square, lanes);
    });
  }
  for (Index group = 0, c = 0, size = channels / a.groups; group < a.groups; ++group) {
    double sum = 0, square = 0;
    for (; c < (group + 1) * size; ++c) {
      const double pivot = double(x[c]) + (a.shift ? a.shift[c] : 0);
      sum += sums[c] + pixels * pivot, square += squares[c] + pivot * (2.0 * sums[c] + pixels * pivot);
    }
    totals[2 * group] = sum, totals[2 * group + 1] = square;
  }
}

// From one picture's totals[blocks, groups, 2], what each channel has taken from it and is then multiplied by.
inline void find_scales(const GroupNorm& a, const double* totals, Index blocks, float* centres, float* factors) {
  const Index size = a.channels / a.groups;
  for (Index group = 0; group < a.groups; ++group) {
    double sum = 0, square = 0;
    for (Index b = 0; b < blocks; ++b)
      sum += totals[2 * (b * a.groups + group)], square += totals[2 * (b * a.groups + group) + 1];
    const double mean = sum / (a.pixels * size), variance = std::max(square / (a.pixels * size) - mean * mean, 0.0);
    for (Index c = group * size; c < (group + 1) * size; ++c) {
      centres[c] = float(mean - (a.shift ? a.shift[c] : 0));
      factors[c] = float(a.weight[c] / std::sqrt(variance + a.eps));
    }
  }
}

inline std::vector<Step> group_norm(const GroupNorm& a) {
  constexpr Index kPixels = 256;
  const Index blocks = ceil_div(a.pixels, kPixels), channels = a.channels;
  const auto totals = std::make_shared<std::vector<double>>(a.batch * blocks * a.groups * 2);
  const auto scales = std::make_shared<std::vector<float>>(a.batch * 2 * channels);
  const auto start = [=](Index task) { return (task / blocks * a.pixels + task % blocks * kPixels) * channels; };
  const auto pixels = [=](Index task) { return std::min(kPixels, a.pixels - task % blocks * kPixels); };

  const auto measure = [=](Index task, float* scratch) {
    sum_moments(a, a.x + start(task), pixels(task), scratch, totals->data() + task * a.groups * 2);
  };
  const auto combine = [=](Index picture, float*) {
    float* centres = scales->data() + picture * 2 * channels;
    find_scales(a, totals->data() + picture * blocks * a.groups * 2, blocks, centres, centres + channels);
  };
  const auto apply = [=](Index task, float*) {
    const float *centres = scales->data() + task / blocks * 2 * channels, *factors = centres + channels, *bias = a.bias;
    const float* x = a.x + start(task);
    float* out = a.out + start(task);
    const bool activate = a.silu;
    for (Index p = pixels(task), size = channels; p > 0; --p, x += size, out += size) {
      for_each_vector(size, [&](Index c, auto lanes) {
        const Vec y =
            fma(load(x + c, lanes) - load(centres + c, lanes), load(factors + c, lanes), load(bias + c, lanes));
        store(out + c, activate ? silu(y) : y, lanes);
      });
    }
  };
  return {
      {a.batch * blocks, 2 * channels, measure, true}, {a.batch, 0, combine, true}, {a.batch * blocks, 0, apply, true}};
}
