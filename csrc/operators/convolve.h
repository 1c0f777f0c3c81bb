// A 3x3 convolution by Winograd's F(4x4, 3x3), at the points 0, 1, -1, 2, -2 and infinity: a patch of 4x4 outputs takes
// 36 multiplications a channel pair in place of 144, as 36 matrix products.
//
// Transformed filters are four times as large, so they are made as they are needed, in the L2 cache, and not kept.

constexpr int kSide = 6, kPoints = kSide * kSide;
constexpr Index kPatches = 36;   // In a task.
constexpr Index kChannels = 32;  // Inputs whose filters are transformed at a time.

// Floats from one point's matrix to the next one's.
constexpr Index kInputPoint = kPatches * kChannels + kLine, kFilterPoint = kChannels * kGroup + kLine,
                kSumPoint = kPatches * kGroup + kLine;

inline void transform_inputs(const Vec (&d)[6], Vec (&t)[6]) {
  const Vec even = fma(splat(-4), d[2], d[4]), odd = fma(splat(-4), d[1], d[3]), far = d[4] - d[2], near = d[3] - d[1];
  t[0] = fma(splat(4), d[0], fma(splat(-5), d[2], d[4]));
  t[1] = even + odd, t[2] = even - odd;
  t[3] = fma(splat(2), near, far), t[4] = fma(splat(-2), near, far);
  t[5] = fma(splat(4), d[1], fma(splat(-5), d[3], d[5]));
}

inline void transform_filter(const Vec (&g)[3], Vec (&t)[6]) {
  const Vec ends = (g[0] + g[2]) * (-1.0f / 6), slope = fma(splat(1.0f / 24), g[0], g[2] * (1.0f / 6));
  t[0] = g[0] * 0.25f;
  t[1] = fma(splat(-1.0f / 6), g[1], ends), t[2] = fma(splat(1.0f / 6), g[1], ends);
  t[3] = fma(splat(1.0f / 12), g[1], slope), t[4] = fma(splat(-1.0f / 12), g[1], slope);
  t[5] = g[2];
}

inline void transform_sums(const Vec (&m)[6], Vec (&t)[4]) {
  const Vec even = m[1] + m[2], odd = m[1] - m[2], far_even = m[3] + m[4], far_odd = m[3] - m[4];
  t[0] = m[0] + even + far_even;
  t[1] = fma(splat(2), far_odd, odd);
  t[2] = fma(splat(4), far_even, even);
  t[3] = fma(splat(8), far_odd, odd) + m[5];
}

// Applies `Line` to the columns of the square `get(i, j)`, then to its rows, and gives the result to `put(i, j,
// value)`.
template <int From, int To, void Line(const Vec (&)[From], Vec (&)[To]), class Get, class Put>
[[gnu::flatten]] void transform(Get get, Put put) {
  Vec rows[To][From], given[From], found[To];
#pragma GCC unroll 6
  for (int j = 0; j < From; ++j) {
#pragma GCC unroll 6
    for (int i = 0; i < From; ++i) given[i] = get(i, j);
    Line(given, found);
#pragma GCC unroll 6
    for (int i = 0; i < To; ++i) rows[i][j] = found[i];
  }
#pragma GCC unroll 6
  for (int i = 0; i < To; ++i) {
    Line(rows[i], found);
#pragma GCC unroll 6
    for (int j = 0; j < To; ++j) put(i, j, found[j]);
  }
}

// In a picture whose pixels are doubled, every product at the point -1 is zero.
inline bool vanishes(const Convolve& a, int i, int j) { return a.enlarge && (i == 2 || j == 2); }

struct Patch {
  Index picture, top, left;

  Patch(const Convolve& a, Index number) {
    const Index across = ceil_div(a.width, 4), down = ceil_div(a.height, 4);
    picture = number / across / down, top = number / across % down * 4, left = number % across * 4;
  }
};

// inputs[runs of channels, kPoints, kPatches, kChannels], from the patch's place on
inline void gather_patch(const Convolve& a, Patch patch, const float* zeros, float* inputs) {
  const float* pixels[kSide][kSide];
  for (int i = 0; i < kPoints; ++i) {
    const Index y = patch.top + i / kSide - 1, x = patch.left + i % kSide - 1;
    const Index pixel = ((patch.picture * a.height + y) >> a.enlarge) * (a.width >> a.enlarge) + (x >> a.enlarge);
    pixels[i / kSide][i % kSide] = y < 0 || y >= a.height || x < 0 || x >= a.width ? zeros : a.x + pixel * a.channels;
  }
  for_each_vector(a.channels, [&](Index c, auto lanes) {
    float* place = inputs + c / kChannels * kPoints * kInputPoint + c % kChannels;
    transform<6, 6, transform_inputs>(
        [&](int i, int j) {
          if (j >= 2) __builtin_prefetch(pixels[i][j] + c + (4 >> a.enlarge) * a.channels);
          return load(pixels[i][j] + c, lanes);
        },
        [&](int i, int j, Vec value) { store(place + (i * kSide + j) * kInputPoint, value); });
  });
}

// sums[kPoints, kPatches, kGroup] = inputs @ the group's transformed filters
inline void multiply_patches(const Convolve& a, const float* inputs, Index patches, Index group, Index vecs,
                             float* filters, float* sums) {
  constexpr Index kTaps = 9 * kGroup;
  for (Index at = 0; at < a.channels; at += kChannels, inputs += kPoints * kInputPoint) {
    const Index depth = std::min(kChannels, a.channels - at);
    const float* taps = static_cast<const float*>(a.weight.data) + (group * a.channels + at) * kTaps;
    for (Index k = 0; k < depth; ++k) {
      for (Index v = 0; v < vecs * kLanes; v += kLanes) {
        transform<3, 6, transform_filter>(
            [&](int i, int j) { return load(taps + k * kTaps + (i * 3 + j) * kGroup + v); },
            [&](int i, int j, Vec value) { store(filters + (i * kSide + j) * kFilterPoint + k * kGroup + v, value); });
      }
    }
    for (int point = 0; point < kPoints; ++point) {
      if (vanishes(a, point / kSide, point % kSide)) continue;
      const Matrix<float> w{filters + point * kFilterPoint, kGroup,
                            taps + depth * kTaps + point * kChannels * kTaps / kPoints};
      multiply(inputs + point * kInputPoint, kChannels, patches, w, vecs, depth, sums + point * kSumPoint, kGroup,
               at > 0);
    }
  }
}

inline void scatter_patch(const Convolve& a, Patch patch, const float* sums, Index first, Index count) {
  const Index outputs = a.weight.outputs, rows = a.height - patch.top, columns = a.width - patch.left;
  float* out = a.out + ((patch.picture * a.height + patch.top) * a.width + patch.left) * outputs + first;
  const Index row_stride = a.width * outputs;
  for_each_vector(count, [&](Index c, auto lanes) {
    const Vec bias = a.bias ? load(a.bias + first + c, lanes) : Vec{};
    transform<6, 4, transform_sums>(
        [&](int i, int j) { return vanishes(a, i, j) ? Vec{} : load(sums + (i * kSide + j) * kSumPoint + c); },
        [&](int i, int j, Vec value) {
          if (i < rows && j < columns) store(out + i * row_stride + j * outputs + c, value + bias, lanes);
        });
  });
}

inline Step convolve(const Convolve& a) {
  const Index patches = a.batch * ceil_div(a.height, 4) * ceil_div(a.width, 4), blocks = ceil_div(patches, kPatches);
  // A small picture has too few patches for the threads, so its outputs are shared out as well.
  const Index groups = a.weight.groups, parts = std::min(groups, ceil_div(2 * a.threads, blocks));
  const Index input_size = ceil_div(a.channels, kChannels) * kPoints * kInputPoint;
  const auto run = [=](Index task, float* inputs) {
    float *filters = inputs + input_size, *sums = filters + kPoints * kFilterPoint, *zeros = sums + kPoints * kSumPoint;
    const Index block = task / parts, first = block * patches / blocks, count = (block + 1) * patches / blocks - first;
    std::fill_n(zeros, a.channels, 0.0f);
    for (Index p = 0; p < count; ++p) gather_patch(a, {a, first + p}, zeros, inputs + p * kChannels);
    for (Index part = task % parts, group = part * groups / parts; group < (part + 1) * groups / parts; ++group) {
      const Index outputs = std::min(kGroup, a.weight.outputs - group * kGroup);
      multiply_patches(a, inputs, count, group, ceil_div(outputs, kLanes), filters, sums);
      for (Index p = 0; p < count; ++p) scatter_patch(a, {a, first + p}, sums + p * kGroup, group * kGroup, outputs);
    }
  };
  return {blocks * parts, input_size + kPoints * (kFilterPoint + kSumPoint) + a.channels, run};
}
