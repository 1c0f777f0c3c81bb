inline Step embed(const Embed& a) {
  const Index size = a.table.inputs;
  return for_each_row(a.window.rows(), size, 0, [=](Index row, float*) {
    const Index position = a.window.position(row);
    if (position < 0 || position >= a.capacity) throw std::invalid_argument("a position is outside the tokens");
    const Index id = std::clamp<Index>(a.tokens[row / a.window.width * a.capacity + position], 0, a.table.outputs - 1);
    with_format(a.table.format, [&](auto element) {
      const auto* column = static_cast<const decltype(element)*>(a.table.data) + id / kGroup * kGroup * size;
      for (Index i = 0; i < size; ++i) a.out[row * size + i] = widen(column[i * kGroup + id % kGroup]);
    });
  });
}
