// The matrix kernel for a prompt's rows, which are bound by arithmetic.
//
// Integer dot products do two or four times the work of a float multiply-add. So a piece of the weight, a panel, is
// turned into plain integers once, and all the rows use it from the L1 cache. Its spans of inputs are long, so that
// scaling their sums costs next to nothing. The sums are exact, and a row's result does not depend on the other rows.
//
// 16-bit codes are scaled to a length just under 2 ^ 15. By Cauchy-Schwarz no dot product then overflows, and a code's
// error is half of what float16 would make. 8-bit codes, which only int4 uses, are scaled by their largest.

constexpr int kSpan = 128;  // Inputs that share a scale.

template <int Bits>
constexpr int kSpanWords = Bits / 8 * kSpan / 4;

template <int Bits>
struct Panel {
  std::int32_t words[kSpanWords<Bits>][kGroup];  // 8-bit codes have 128 added, to make them unsigned.
  float scales[kGroup];
};

// One row's activations for a panel.
template <int Bits>
struct Span {
  std::int32_t words[kSpanWords<Bits>];
  std::int32_t start;  // Cancels the panel's offset.
  float scale;
};

constexpr float kLength = 32760;  // Of a span of 16-bit codes, before rounding.
constexpr float kTiny = 1e-30f;   // Keeps a scale above zero.

// A value that is not finite makes the scale so too, here and in a panel.
template <int Bits>
void round_span(const float* x, Span<Bits>& out) {
  std::conditional_t<Bits == 16, std::int16_t, std::int8_t> codes[kSpan];
  if constexpr (Bits == 16) {
    Vec squares = splat(kTiny);
    for (int i = 0; i < kSpan; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
    out.scale = std::sqrt(sum(squares)) / kLength;
  } else {
    out.scale = largest_magnitude<kSpan>(x) / 127;
  }
  round_codes(x, out.scale, codes);
  std::memcpy(out.words, codes, sizeof codes);
  out.start = Bits == 16 ? 0 : -128 * std::accumulate(codes, codes + kSpan, 0);
}

// Inputs `at` and `at + 1` of the kLanes outputs from `column` on. Past a float weight's `end` they are zero.
template <class T>
void read_pair(const T* group, Index at, Index end, Index column, Vec* pair) {
  pair[0] = load(group + at * kGroup + column);
  pair[1] = at + 1 < end ? load(group + (at + 1) * kGroup + column) : Vec{};
}

inline void read_pair(const WeightBlock<8>* group, Index at, Index, Index column, Vec* pair) {
  const WeightBlock<8>& block = group[std::size_t(at) / kBlock];
  const Words fields = read<Words>(block.words[at / 4 & 7] + column) >> (at & 2) * 4;
  const Vec scale = load(block.scales + column);
  for (int k = 0; k < 2; ++k) pair[k] = __builtin_convertvector((Ints)(fields >> 16 * k & 0xff) - 128, Vec) * scale;
}

// 16-bit codes for the inputs from `first` to `end`.
template <class T>
void fill_panel(const T* group, Index first, Index end, Panel<16>& panel) {
  const Index words = ceil_div(end - first, 2);
  for (Index column = 0; column < kGroup; column += kLanes) {
    Vec pairs[kSpan / 2][2], even = splat(kTiny), odd{};
#pragma GCC unroll 2
    for (Index word = 0; word < words; ++word) {
      Vec* pair = pairs[word];
      read_pair(group, first + 2 * word, end, column, pair);
      even = fma(pair[0], pair[0], even), odd = fma(pair[1], pair[1], odd);
    }
    const Vec scales = root(even + odd) / kLength, inverse = 1.0f / scales;
    store(panel.scales + column, scales);
    for (Index word = 0; word < words; ++word) {
      const auto code = [&](int k) { return (Words)fma(pairs[word][k], inverse, splat(kRounder)); };
      const Words fields = (code(0) & 0xffff) | code(1) << 16;
      std::memcpy(panel.words[word] + column, &fields, sizeof fields);
    }
  }
}

// 8-bit codes. Each is a 4-bit one times its block's share of the span's scale, in 8.8 fixed point.
inline void fill_panel(const WeightBlock<4>* group, Index first, Index end, Panel<8>& panel) {
  using Pairs = std::uint16_t __attribute__((vector_size(sizeof(Vec))));
  const auto twice = [&](Ints value) { return (Pairs)(((Words)value & 0xffff) | (Words)value << 16); };
  const WeightBlock<4>* blocks = group + first / kBlock;
  const Index count = ceil_div(end - first, kBlock);
  for (Index column = 0; column < kGroup; column += kLanes) {
    Ints top = (Ints)splat(kTiny);
    for (Index b = 0; b < count; ++b) {
      const Ints size = magnitude(load(blocks[b].scales + column));
      top = size > top ? size : top;
    }
    const Vec scales = (Vec)top * (8.0f / 127), inverse = 256.0f / scales;
    store(panel.scales + column, scales);
    for (Index b = 0; b < count; ++b) {
      const Ints share = (Ints)fma(load(blocks[b].scales + column), inverse, splat(kRounder)) & 0xffff;
      const Pairs factor = twice(share), offset = twice(0x8080 - 8 * share);
#pragma GCC unroll 8
      for (int word = 0; word < 8; ++word) {
        const Pairs codes = read<Pairs>(blocks[b].words[word / 2] + column) >> word % 2 * 4;
        const Pairs fields = ((codes & 15) * factor + offset) >> 8 | (((codes >> 8 & 15) * factor + offset) & 0xff00);
        std::memcpy(panel.words[8 * b + word] + column, &fields, sizeof fields);
      }
    }
  }
}

// sums[Rows, Vecs * kLanes] += x[Rows] @ the panel's outputs from `column` on
template <int Bits, int Rows, int Vecs>
void panel_tile(const Span<Bits>* x, const Panel<Bits>& panel, Index column, Index words, float* sums) {
  Ints total[Rows][Vecs];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vecs; ++i) total[i / Vecs][i % Vecs] = Ints{} + (Bits == 8 ? x[i / Vecs].start : 0);
#pragma GCC unroll 1
  for (Index word = 0; word < words; ++word) {
    // A whole panel has time to fetch this tile's sums and the next one's rows.
    __builtin_prefetch(reinterpret_cast<const char*>(sums) + word * (Rows * kGroup * sizeof *sums / kSpanWords<Bits>));
    __builtin_prefetch(reinterpret_cast<const char*>(x + Rows) + word * (Rows * sizeof *x / kSpanWords<Bits>));
    Ints columns[Vecs];
#pragma GCC unroll 32
    for (int v = 0; v < Vecs; ++v) columns[v] = read<Ints>(panel.words[word] + column + v * kLanes);
#pragma GCC unroll 32
    for (int r = 0; r < Rows; ++r) {
      const Ints factor = Ints{} + x[r].words[word];
#pragma GCC unroll 32
      for (int v = 0; v < Vecs; ++v)
        total[r][v] = (Bits == 16 ? dot_shorts : dot_bytes)(total[r][v], columns[v], factor);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vecs; ++i) {
    const int r = i / Vecs, v = i % Vecs;
    float* place = sums + r * kGroup + v * kLanes;
    const Vec scales = load(panel.scales + column + v * kLanes) * x[r].scale;
    store(place, fma(__builtin_convertvector(total[r][v], Vec), scales, load(place)));
  }
}

// sums[rows, kGroup] += x @ one group of a weight. A row's next span is `stride` further on.
template <int Bits, class T>
void multiply_panels(const Span<Bits>* x, Index stride, Index rows, const Weight& weight, Index group, float* sums) {
  const T* data = weight.group<T>(group);
  const Index spans = ceil_div(weight.inputs, kSpan), lines = ceil_div(weight.group_bytes, spans * kLineBytes);
  const Index pace = ceil_div(lines, ceil_div(rows, kTileRows));
  Panel<Bits> panel;
  for (Index span = 0; span < spans; ++span, x += stride) {
    const Index first = span * kSpan, count = std::min<Index>(kSpan, weight.inputs - first);
    fill_panel(data, first, first + count, panel);
    const char* next = reinterpret_cast<const char*>(data) + (span + 1) * lines * kLineBytes;
    cover<kTileRows, kGroupVecs>(rows, kGroup / kLanes, [&](auto height, auto width, Index row, Index vec) {
      for (Index line = 0; !vec && line < pace; ++line, next += kLineBytes) __builtin_prefetch(next, 0, 2);
      panel_tile<Bits, height(), width()>(x + row, panel, vec * kLanes, ceil_div(count * Bits, 32),
                                          sums + row * kGroup + vec * kLanes);
    });
  }
}
