constexpr Index kLinearRows =
    288;  // Rows in a task: enough to pay for fetching the group's weights and filling panels.

// Turns a group's gate half and up half into outputs, in place of the gate.
inline void swiglu(float* sums) {
  for (Index i = 0; i < kGroup / 2; i += kLanes) {
    store(sums + i, silu(load(sums + i)) * load(sums + kGroup / 2 + i));
  }
}

// `multiply(first row, rows, group, sums)` gives sums[rows, kGroup], with the bias.
template <class Multiply>
Step for_each_group(const Linear& a, Multiply multiply) {
  const Weight& w = a.weight;
  const Index width = w.gated ? kGroup / 2 : kGroup;
  const auto run = [=](Index task, float* sums) {
    const Index top = task / w.groups * kLinearRows, rows = std::min(kLinearRows, a.rows - top);
    const Index group = task % w.groups, count = std::min(width, w.outputs - group * width);
    multiply(top, rows, group, sums);
    for (Index r = 0; r < rows; ++r) {
      if (w.gated) swiglu(sums + r * kGroup);
      float* out = a.out + (top + r) * w.outputs + group * width;
      // Another core may hold these lines, and stores would wait for them one by one.
      for (Index i = 0; r + 12 < rows && i < count; i += kLine) __builtin_prefetch(out + 12 * w.outputs + i, 1);
      for_each_vector(count, [&](Index i, auto lanes) { store(out + i, load(sums + r * kGroup + i), lanes); });
    }
  };
  const auto source = [=](Index task) { return reinterpret_cast<std::uintptr_t>(w.group<char>(task % w.groups)); };
  return {w.groups * ceil_div(a.rows, kLinearRows), kLinearRows * kGroup, run, a.rows <= 64, source};
}

// Calls `round(Count activations, piece)` for each piece of a row. The last is padded with zeros.
template <int Count, class Round>
void for_each_piece(const float* x, Index inputs, Round round) {
  for (Index piece = 0; piece < inputs / Count; ++piece) round(x + piece * Count, piece);
  if (const Index rest = inputs % Count) {
    float padded[Count] = {};
    std::copy_n(x + inputs - rest, rest, padded);
    round(padded, inputs / Count);
  }
}

template <int Bits>
std::vector<Step> integer_linear(const Linear& a) {
  const Index inputs = a.weight.inputs, blocks = ceil_div(inputs, kBlock);
  a.codes->reserve(a.rows * blocks * sizeof(InputBlock<Bits>));
  const auto codes = [=](Index row) { return a.codes->as<InputBlock<Bits>>() + row * blocks; };
  const auto round = [=](Index row, float*) {
    for_each_piece<kBlock>(a.x + row * inputs, inputs,
                           [&](const float* x, Index block) { quantise_block<Bits>(x, codes(row)[block]); });
  };
  const auto multiply = [=](Index top, Index rows, Index group, float* sums) {
    multiply_group(codes(top), rows, a.weight, group, sums);
  };
  return {for_each_row(a.rows, inputs, 0, round), for_each_group(a, multiply)};
}

// `T` is what a group of the weight is an array of.
//
// In a few rows of a trained model, such as the first token's, one activation dwarfs the rest and is cancelled later.
// Its neighbours' codes would be too coarse for float weights, so those rows are done again in floats.
template <int Bits, class T>
std::vector<Step> panel_linear(const Linear& a) {
  constexpr bool kFloats = sizeof(T) == 2;
  const Index inputs = a.weight.inputs, spans = ceil_div(inputs, kSpan);
  a.codes->reserve(a.rows * (spans * sizeof(Span<Bits>) + sizeof(std::int32_t)));
  const auto codes = [=](Index span, Index row) { return a.codes->as<Span<Bits>>() + span * a.rows + row; };
  const auto spiked = [=] { return reinterpret_cast<std::int32_t*>(codes(spans, 0)); };
  const auto round = [=](Index row, float*) {
    float peak = 0, squares = 0;
    for_each_piece<kSpan>(a.x + row * inputs, inputs, [&](const float* x, Index span) {
      round_span<Bits>(x, *codes(span, row));
      const float length = kLength * codes(span, row)->scale;
      if (kFloats) peak = std::max(peak, largest_magnitude<kSpan>(x)), squares += length * length;
    });
    spiked()[row] = peak * peak > 0.75f * squares;
  };
  const auto multiply = [=](Index top, Index rows, Index group, float* sums) {
    start_from_bias(a.weight, group, rows, sums);
    multiply_panels<Bits, T>(codes(0, top), a.rows, rows, a.weight, group, sums);
    const std::int32_t *first = spiked() + top, *last = first + rows;
    for (const std::int32_t* at = first; kFloats && (at = std::find(at, last, 1)) < last;) {
      const Index row = at - first;
      at = std::find(at, last, 0);
      multiply_group(a.x + (top + row) * inputs, at - first - row, a.weight, group, sums + row * kGroup, kGroup);
    }
  };
  return {for_each_row(a.rows, inputs, 0, round), for_each_group(a, multiply)};
}

inline std::vector<Step> linear(const Linear& a) {
  const Weight& w = a.weight;
  if constexpr (kPanels) {
    if (a.prefill && w.format == Format::f16) return panel_linear<16, Half>(a);
    if (a.prefill && w.format == Format::bf16) return panel_linear<16, Brain>(a);
    if (a.prefill && w.format == Format::int8) return panel_linear<16, WeightBlock<8>>(a);
    if constexpr (!kShortSums) {
      if (a.prefill && w.format == Format::int4) return panel_linear<8, WeightBlock<4>>(a);
    }
  }
  if (is_integer(w.format)) return with_bits(w.format, [&](auto bits) { return integer_linear<bits()>(a); });
  return {for_each_group(a, [=](Index top, Index rows, Index group, float* sums) {
    multiply_group(a.x + top * w.inputs, rows, w, group, sums, kGroup);
  })};
}
