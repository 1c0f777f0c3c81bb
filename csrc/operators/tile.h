// The one matrix kernel, under linear, both halves of attention and nearest_code.
//
// Each output is a single chain of multiply-adds in the order of k, whatever the tile's shape. So a row's result has
// the same bits alone, in a window, in a batch and in prefill.

constexpr int kTileRows = 6;
constexpr int kPanelVecs = kPanel / kLanes;

// A right-hand matrix: element (k, column) is at data[column / kPanel * panel_stride + k * k_stride + column % kPanel].
template <class T>
struct Panels {
  const T* data;
  Index panel_stride, k_stride;
  Index ahead;  // How far ahead of each load to prefetch, in elements.
};

// sums[Rows, Count * kPanel] = (resume ? sums : 0) + x[Rows, depth] @ w
template <int Rows, int Count, class T>
void tile(const float* x, Index x_stride, Panels<T> w, Index depth, float* sums, Index sums_stride, bool resume) {
  constexpr int kVecs = Count * kPanelVecs;
  Vec total[Rows][kVecs];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * kVecs; ++i) {
    total[i / kVecs][i % kVecs] = resume ? load(sums + i / kVecs * sums_stride + i % kVecs * kLanes) : Vec{};
  }
  const T* row = w.data;
  for (Index k = 0; k < depth; ++k, row += w.k_stride) {
    Vec columns[kVecs];
#pragma GCC unroll 32
    for (int v = 0; v < kVecs; ++v) {
      const T* panel = row + v / kPanelVecs * w.panel_stride;
      if (v % kPanelVecs == 0) __builtin_prefetch(panel + w.ahead);
      columns[v] = load(panel + v % kPanelVecs * kLanes);
    }
#pragma GCC unroll 32
    for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(x[r * x_stride + k]);
#pragma GCC unroll 32
      for (int v = 0; v < kVecs; ++v) total[r][v] = fma(factor, columns[v], total[r][v]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < Rows * kVecs; ++i) {
    store(sums + i / kVecs * sums_stride + i % kVecs * kLanes, total[i / kVecs][i % kVecs]);
  }
}

// The same for any number of rows and panels, in the largest tiles that fit the registers.
template <int Rows = kTileRows, int Count = 4, class T>
void multiply(const float* x, Index x_stride, Index rows, Panels<T> w, Index panels, Index depth, float* sums,
              Index sums_stride, bool resume = false) {
  if constexpr (Rows * Count * kPanelVecs > kSums) {
    multiply<(Count > 1 ? Rows : Rows - 1), (Count > 1 ? Count - 1 : 4)>(x, x_stride, rows, w, panels, depth, sums,
                                                                         sums_stride, resume);
  } else {
    const Index whole_rows = rows / Rows * Rows, whole_panels = panels / Count * Count;
    for (Index r = 0; r < whole_rows; r += Rows) {
      for (Index p = 0; p < whole_panels; p += Count) {
        Panels<T> part = w;
        part.data += p * w.panel_stride;
        tile<Rows, Count>(x + r * x_stride, x_stride, part, depth, sums + r * sums_stride + p * kPanel, sums_stride,
                          resume);
      }
    }
    if constexpr (Count > 1) {
      if (whole_rows && whole_panels < panels) {
        Panels<T> rest = w;
        rest.data += whole_panels * w.panel_stride;
        multiply<Rows, Count - 1>(x, x_stride, whole_rows, rest, panels - whole_panels, depth,
                                  sums + whole_panels * kPanel, sums_stride, resume);
      }
    }
    if constexpr (Rows > 1) {
      if (whole_rows < rows) {
        multiply<Rows - 1, 4>(x + whole_rows * x_stride, x_stride, rows - whole_rows, w, panels, depth,
                              sums + whole_rows * sums_stride, sums_stride, resume);
      }
    }
  }
}

// sums[rows, kGroup] = x @ one group of a weight + its bias
inline void multiply_group(const float* x, Index rows, const Weight& weight, Index group, float* sums,
                           Index sums_stride) {
  with_format(weight.format, [&](auto element) {
    using T = decltype(element);
    const Panels<T> w{static_cast<const T*>(weight.data) + group * kGroup * weight.inputs, kPanel * weight.inputs,
                      kPanel, 1024 / sizeof(T)};
    multiply(x, weight.inputs, rows, w, kGroup / kPanel, weight.inputs, sums, sums_stride);
  });
  if (!weight.bias) return;
  for (Index r = 0; r < rows; ++r) {
    float* row = sums + r * sums_stride;
    for (Index i = 0; i < kGroup; i += kLanes) store(row + i, load(row + i) + load(weight.bias + group * kGroup + i));
  }
}
