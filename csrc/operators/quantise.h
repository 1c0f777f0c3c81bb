template <int Count>
float largest_magnitude(const float* x) {
  std::int32_t top = 0x0c000000;  // About 1e-31, which can still be divided by. As integers, NaN is the largest.
  for (int i = 0; i < Count; ++i) top = std::max(top, read<std::int32_t>(x + i) & 0x7fffffff);
  return read<float>(&top);
}

template <class Code, int Count>
void round_codes(const float* x, float scale, Code (&codes)[Count]) {
  const float inverse = 1 / scale;
  for (int i = 0; i < Count; ++i) {
    const float shifted = x[i] * inverse + kRounder;
    codes[i] = Code(read<std::int32_t>(&shifted));
  }
}

// Rounds a block of activations to codes of 2 * Bits bits. A value that is not finite makes the scale so too.
template <int Bits>
void quantise_block(const float* x, InputBlock<Bits>& out) {
  using Code = std::conditional_t<Bits == 8, std::int16_t, std::int8_t>;
  constexpr int kOffset = 1 << (Bits - 1);
  out.scale = largest_magnitude<kBlock>(x) / std::numeric_limits<Code>::max();
  Code codes[kBlock];
  round_codes(x, out.scale, codes);
  std::int32_t total = 0, upper = 0;
  for (int i = 0; i < kBlock; ++i) {
    total += codes[i];
    upper += i & 2 ? codes[i] : 0;
  }
  std::memcpy(out.words, codes, sizeof codes);
  const auto start = [](std::int32_t sum) { return std::uint32_t(-kOffset * sum); };
  out.start = Bits == 4 && kShortSums ? (start(total - upper) & 0xffff) | start(upper) << 16 : start(total);
}
