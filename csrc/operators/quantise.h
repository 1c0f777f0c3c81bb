// Rounds a block of activations to codes of 2 * Bits bits. A value that is not finite makes the scale so too.
template <int Bits>
void quantise_block(const float* x, InputBlock<Bits>& out) {
  using Code = std::conditional_t<Bits == 8, std::int16_t, std::int8_t>;
  constexpr int kOffset = 1 << (Bits - 1);
  std::int32_t top = 0x0c000000;  // About 1e-31, which can still be divided by. As integers, NaN is the largest.
  for (int i = 0; i < kBlock; ++i) top = std::max(top, read<std::int32_t>(x + i) & 0x7fffffff);
  out.scale = read<float>(&top) / std::numeric_limits<Code>::max();

  const float inverse = 1 / out.scale;
  Code codes[kBlock];
  std::int32_t total = 0, upper = 0;
  for (int i = 0; i < kBlock; ++i) {
    const float shifted = x[i] * inverse + kRounder;
    codes[i] = Code(read<std::int32_t>(&shifted));
    total += codes[i];
    upper += i & 2 ? codes[i] : 0;
  }
  std::memcpy(out.words, codes, sizeof codes);
  const auto start = [](std::int32_t sum) { return std::uint32_t(-kOffset * sum); };
  out.start = Bits == 4 && kShortSums ? (start(total - upper) & 0xffff) | start(upper) << 16 : start(total);
}

inline Step quantise(const Linear& a) {
  const Index inputs = a.weight.inputs;
  return with_bits(a.weight.format, [&](auto bits) {
    constexpr int kBits = bits();
    return for_each_row(a.rows, inputs, 0, [=](Index row, float*) {
      const float* x = a.x + row * inputs;
      InputBlock<kBits>* out = a.row_codes<kBits>(row);
      for (Index at = 0; at + kBlock <= inputs; at += kBlock) quantise_block<kBits>(x + at, *out++);
      if (const Index rest = inputs % kBlock) {
        float padded[kBlock] = {};
        std::copy_n(x + inputs - rest, rest, padded);
        quantise_block<kBits>(padded, *out);
      }
    });
  });
}
