constexpr int kTrials = 8;  // Scales tried for each block of weights.

// Rounds the weights values[kBlock, kGroup] of kLanes outputs, from `column` on.
//
// The largest weight goes to about the lowest code, whatever its sign, and of the scales near that the one with the
// least squared error, each weight's times its input's gain, is kept. In int8 they differ only in luck, which is worth
// a sixth of that error; in int4 they also trade finer steps against clipping. Nothing is fused, so every instruction
// set gives the same codes.
template <int Bits>
void round_weights(const float* values, const float* gains, Index column, WeightBlock<Bits>& out) {
  constexpr int kFields = 32 / Bits;
  constexpr float kOffset = 1 << (Bits - 1), kFirst = Bits == 8 ? 128.4f : 7.3f, kNext = Bits == 8 ? -0.7f : 0.27f;
  const auto value = [&](int k) { return load(values + k * kGroup + column); };
  const auto code = [&](Vec ratio) {
    const Vec low = splat(-kOffset), high = splat(kOffset - 1), above = ratio > low ? ratio : low;
    return (above < high ? above : high) + kRounder - kRounder;
  };
  Vec top = splat(1e-30f);
  for (int k = 0; k < kBlock; ++k) top = magnitude(value(k)) > magnitude(top) ? value(k) : top;

  Vec best = top, least = splat(kInfinity);  // Kept where a weight is not finite, so that the outputs are not either.
  for (int trial = 0; trial < kTrials; ++trial) {
    const Vec scale = (Vec)(((Words)(top / -(kFirst + kNext * trial)) + 0x8000) & 0xffff0000), inverse = 1.0f / scale;
    Vec error{};
    for (int k = 0; k < kBlock; ++k) {
      const Vec ratio = value(k) * inverse, miss = (code(ratio) - ratio) * gains[k];
      error += miss * miss;
    }
    error *= (scale / top) * (scale / top);
    best = error < least ? scale : best;
    least = error < least ? error : least;
  }

  const Vec inverse = 1.0f / best;
  for (int lane = 0; lane < kLanes; ++lane) out.scales[column + lane].bits = std::uint16_t(((Words)best)[lane] >> 16);
  for (int word = 0; word < Bits; ++word) {
    Ints fields{};
    for (int k = 0; k < kFields; ++k) {
      const Ints codes = __builtin_convertvector(code(value(word * kFields + k) * inverse) + kOffset, Ints);
      fields |= (Ints)((Words)codes << Bits * (2 * k % kFields + 2 * k / kFields));
    }
    std::memcpy(out.words[word] + column, &fields, sizeof fields);
  }
}

template <class T, int Bits>
void pack_integers(const Pack& a, Index group, float* values) {
  WeightBlock<Bits>* out = static_cast<WeightBlock<Bits>*>(a.out) + group * ceil_div(a.inputs, kBlock);
  for (Index at = 0; at < a.inputs; at += kBlock, ++out) {
    float gains[kBlock];
    for (Index k = 0; k < kBlock; ++k) gains[k] = a.gains && at + k < a.inputs ? a.gains[at + k] : 1;
    for (Index column = 0; column < kGroup; ++column) {
      const T* row = static_cast<const T*>(a.rows[group * kGroup + column]);
      const Index count = row ? std::min<Index>(kBlock, a.inputs - at) : 0;
      if (row) __builtin_prefetch(row + at + 2 * kBlock);
      for (Index k = 0; k < count; ++k) values[k * kGroup + column] = widen(row[at + k]);
      for (Index k = count; k < kBlock; ++k) values[k * kGroup + column] = 0;
    }
    for (Index column = 0; column < kGroup; column += kLanes) round_weights<Bits>(values, gains, column, *out);
  }
}

template <class T>
void pack_floats(const Pack& a, Index group) {
  constexpr Index kRun = 64;  // Inputs at a time, so that the lines being filled stay in the L1 cache.
  T* out = static_cast<T*>(a.out) + group * kGroup * a.inputs;
  for (Index at = 0; at < a.inputs; at += kRun) {
    for (Index column = 0; column < kGroup; ++column) {
      const T* row = static_cast<const T*>(a.rows[group * kGroup + column]);
      if (row) __builtin_prefetch(row + at + 2 * kRun);
      for (Index k = at, end = std::min(at + kRun, a.inputs); k < end; ++k)
        out[k * kGroup + column] = row ? row[k] : T{};
    }
  }
}

inline Step pack(const Pack& a) {
  const auto run = [=](Index group, float* scratch) {
    with_format(a.from, [&](auto element) {
      using T = decltype(element);
      if (!is_integer(a.to)) return pack_floats<T>(a, group);
      with_bits(a.to, [&](auto bits) { pack_integers<T, bits()>(a, group, scratch); });
    });
  };
  return {Index(a.rows.size()) / kGroup, kBlock * kGroup, run, true};
}
