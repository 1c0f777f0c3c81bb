// The float matrix kernel, under linear, both halves of attention and nearest_code.
//
// Each output is a single chain of multiply-adds in the order of k, whatever the tile's shape. So a row's result has
// the same bits alone, in a window, in a batch and in prefill.

constexpr int kTileRows = 6;
constexpr int kTileVecs = 8;
constexpr Index kRunBytes = 16384;  // Of a weight. All rows use them from the L1 cache before any goes on.

// What to prefetch while `rows` rows read a weight from `data` on. Several strips need the whole next run in time.
inline const void* ahead_of(const void* data, Index rows) {
  return static_cast<const char*>(data) + std::min<Index>(rows * 4096, kRunBytes);
}

// Fetches the next piece of a matrix, in order and at an even pace, while the tiles work on this one.
// Each strip of rows calls `advance` once for each line that it reads.
class Lookahead {
 public:
  Lookahead(const void* next, Index rows)
      : at_(reinterpret_cast<std::uintptr_t>(next)), pace_(ceil_div(kLineBytes, ceil_div(rows, kTileRows))) {}

  void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(at_));
    at_ += pace_;
  }

 private:
  std::uintptr_t at_, pace_;
};

// A right-hand matrix: element (k, column) is at data[k * stride + column].
template <class T>
struct Matrix {
  const T* data;
  Index stride;
  const void* next;  // What will be read after it.
};

// sums[Rows, Vecs * kLanes] = (resume ? sums : 0) + x[Rows, depth] @ w[depth, Vecs * kLanes]
template <int Rows, int Vecs, class T>
Lookahead tile(const float* x, Index x_stride, const T* w, Index w_stride, Index depth, float* sums, Index sums_stride,
               bool resume, Lookahead next) {
  Vec total[Rows][Vecs];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vecs; ++i) {
    total[i / Vecs][i % Vecs] = resume ? load(sums + i / Vecs * sums_stride + i % Vecs * kLanes) : Vec{};
  }
  for (Index k = 0; k < depth; ++k, w += w_stride) {
    Vec columns[Vecs];
#pragma GCC unroll 32
    for (int v = 0; v < Vecs; ++v) {
      if (v * kLanes * sizeof(T) % kLineBytes == 0) next.advance();
      columns[v] = load(w + v * kLanes);
    }
#pragma GCC unroll 32
    for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(x[r * x_stride + k]);
#pragma GCC unroll 32
      for (int v = 0; v < Vecs; ++v) total[r][v] = fma(factor, columns[v], total[r][v]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vecs; ++i) {
    store(sums + i / Vecs * sums_stride + i % Vecs * kLanes, total[i / Vecs][i % Vecs]);
  }
  return next;
}

// Covers `Rows` rows from `row` on, and the vectors from `vec` on, with the widest tiles that fit the registers.
template <int Rows, int Vecs, class Tile>
void cover_strip(Index row, Index vec, Index vecs, const Tile& run) {
  if constexpr (Rows * Vecs <= kSums) {
    for (; vec + Vecs <= vecs; vec += Vecs) run(Constant<Rows>{}, Constant<Vecs>{}, row, vec);
  }
  if constexpr (Vecs > 1) {
    if (vec < vecs) cover_strip<Rows, (Vecs > 4 ? 4 : Vecs - 1)>(row, vec, vecs, run);
  }
}

// Calls `run(tile's rows, tile's vectors, first row, first vector)` until [rows, vecs] is covered.
template <int Rows = kTileRows, int Vecs = kTileVecs, class Tile>
void cover(Index rows, Index vecs, const Tile& run, Index row = 0) {
  // The last seven or eight rows go as two even strips, since a thin one does too little with each weight.
  for (; row + Rows <= rows && (Rows <= 4 || (rows - row != 7 && rows - row != 8)); row += Rows) {
    cover_strip<Rows, Vecs>(row, 0, vecs, run);
  }
  if constexpr (Rows > 1) {
    if (row < rows) cover<Rows - 1, Vecs>(rows, vecs, run, row);
  }
}

// `tile` for any number of rows and vectors.
template <class T>
void multiply(const float* x, Index x_stride, Index rows, Matrix<T> w, Index vecs, Index depth, float* sums,
              Index sums_stride, bool resume = false) {
  Lookahead next(w.next, rows);
  cover(rows, vecs, [&](auto height, auto width, Index row, Index vec) {
    next = tile<height(), width()>(x + row * x_stride, x_stride, w.data + vec * kLanes, w.stride, depth,
                                   sums + row * sums_stride + vec * kLanes, sums_stride, resume, next);
  });
}

// sums[rows, kGroup] = x @ one group of a weight + its bias
inline void multiply_group(const float* x, Index rows, const Weight& weight, Index group, float* sums,
                           Index sums_stride) {
  with_format(weight.format, [&](auto element) {
    using T = decltype(element);
    const T* data = weight.group<T>(group);
    constexpr Index kRun = kRunBytes / (kGroup * sizeof(T));
    for (Index k = 0; k < weight.inputs; k += kRun) {
      multiply(x + k, weight.inputs, rows, Matrix<T>{data + k * kGroup, kGroup, ahead_of(data + k * kGroup, rows)},
               kGroup / kLanes, std::min(kRun, weight.inputs - k), sums, sums_stride, k > 0);
    }
  });
  if (!weight.bias) return;
  for (Index r = 0; r < rows; ++r) {
    float* row = sums + r * sums_stride;
    for (Index i = 0; i < kGroup; i += kLanes) store(row + i, load(row + i) + load(weight.bias + group * kGroup + i));
  }
}
