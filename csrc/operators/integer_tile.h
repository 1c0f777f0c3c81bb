// The matrix kernel for int8 and int4 weights.
//
// A block's dot product is exact, and blocks are scaled and added in order. So here too a row's result does not
// depend on the tile's shape.
//
// An instruction set gives `dot_shorts`, which adds each lane's two 16-bit products to it, and `dot_bytes`, which adds
// its four products of an unsigned and a signed byte. With `kShortSums`, `dot_bytes` keeps a lane as two 16-bit sums
// that wrap. That saves a multiplication, and a block's true sums fit: 16 x 8 x 127 < 2 ^ 15.

constexpr int kGroupVecs = std::min<int>(kTileVecs, kGroup / kLanes);

// sums[Rows, Vecs * kLanes] += x[Rows, blocks] @ the outputs of w[blocks] from `column` on
template <int Bits, int Rows, int Vecs>
Lookahead integer_tile(const InputBlock<Bits>* x, Index x_stride, const WeightBlock<Bits>* w, Index column,
                       Index blocks, float* sums, Lookahead next) {
  constexpr std::uint32_t kEvenFields = Bits == 8 ? 0x00ff00ff : 0x0f0f0f0f;
  for (const WeightBlock<Bits>* end = w + blocks; w < end; ++w, ++x) {
    Ints total[Rows][Vecs];
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Vecs; ++i) total[i / Vecs][i % Vecs] = Ints{} + x[i / Vecs * x_stride].start;
#pragma GCC unroll 1
    for (int word = 0; word < Bits; ++word) {
#pragma GCC unroll 2
      for (int odd = 0; odd < 2; ++odd) {
        // Hides that odd steps read the same words as even ones: there are no registers to keep them in.
        const std::uint32_t* words = w->words[word] + column;
        asm("" : "+r"(words) : "r"(odd));
        Ints columns[Vecs];
#pragma GCC unroll 32
        for (int v = 0; v < Vecs; ++v) {
          if ((odd * Vecs + v) * kLanes % (2 * kLine) == 0) next.advance();
          columns[v] = (Ints)(read<Words>(words + v * kLanes) >> odd * Bits & kEvenFields);
        }
#pragma GCC unroll 32
        for (int r = 0; r < Rows; ++r) {
          const Ints factor = Ints{} + x[r * x_stride].words[2 * word + odd];
#pragma GCC unroll 32
          for (int v = 0; v < Vecs; ++v)
            total[r][v] = (Bits == 8 ? dot_shorts : dot_bytes)(total[r][v], columns[v], factor);
        }
      }
    }
    asm("" : "+r"(sums));  // Or the compiler keeps a second copy of the sums on the stack.
#pragma GCC unroll 32
    for (int v = 0; v < Vecs; ++v) {
      if (v * kLanes % (2 * kLine) == 0) next.advance();
      const Vec scales = load(w->scales + column + v * kLanes);
#pragma GCC unroll 32
      for (int r = 0; r < Rows; ++r) {
        const Ints whole = Bits == 4 && kShortSums ? dot_shorts(Ints{}, total[r][v], Ints{} + 0x10001) : total[r][v];
        float* place = sums + r * kGroup + v * kLanes;
        store(place, fma(__builtin_convertvector(whole, Vec), scales * x[r * x_stride].scale, load(place)));
      }
    }
  }
  return next;
}

inline void start_from_bias(const Weight& weight, Index group, Index rows, float* sums) {
  for (Index r = 0; r < rows; ++r) {
    for (Index i = 0; i < kGroup; i += kLanes) {
      store(sums + r * kGroup + i, weight.bias ? load(weight.bias + group * kGroup + i) : Vec{});
    }
  }
}

// sums[rows, kGroup] = x @ one group of a weight + its bias
template <int Bits>
void multiply_group(const InputBlock<Bits>* x, Index rows, const Weight& weight, Index group, float* sums) {
  const Index blocks = ceil_div(weight.inputs, kBlock);
  const auto* data = weight.group<WeightBlock<Bits>>(group);
  start_from_bias(weight, group, rows, sums);
  constexpr Index kRun = kRunBytes / sizeof *data;
  for (Index at = 0; at < blocks; at += kRun) {
    Lookahead next(ahead_of(data + at, rows), rows);
    cover<kTileRows, kGroupVecs>(rows, kGroup / kLanes, [&](auto height, auto width, Index row, Index vec) {
      next =
          integer_tile<Bits, height(), width()>(x + row * blocks + at, blocks, data + at, vec * kLanes,
                                                std::min(kRun, blocks - at), sums + row * kGroup + vec * kLanes, next);
    });
  }
}
