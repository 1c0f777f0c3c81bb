inline Step rms_norm(const RmsNorm& a) {
  return for_each_row(a.rows, a.size, 0, [=](Index row, float*) {
    const Index size = a.size;
    float *x = a.residual + row * size, *out = a.out + row * size;
    if (a.update) {
      for (Index i = 0; i < size; ++i) x[i] += a.update[row * size + i];
    }
    Vec squares{};
    Index i = 0;
    for (; i + kLanes <= size; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
    float total = sum(squares);
    for (; i < size; ++i) total += x[i] * x[i];
    const float factor = 1 / std::sqrt(total / size + a.eps);
    for (i = 0; i < size; ++i) out[i] = x[i] * factor * a.scale[i];
  });
}
