inline double dot(const float* a, const float* b, Index size) {
  constexpr int kChains = 32;  // Independent sums, which the compiler turns into vectors.
  double parts[kChains] = {}, total = 0;
  Index i = 0;
  for (; i + kChains <= size; i += kChains) {
    for (int j = 0; j < kChains; ++j) parts[j] += double(a[i + j]) * b[i + j];
  }
  for (; i < size; ++i) total += double(a[i]) * b[i];
  for (const double part : parts) total += part;
  return total;
}

inline Step slerp(const Slerp& a) {
  return for_each_row(a.pairs, a.size, 0, [=](Index pair, float*) {
    const float *start = a.start + pair * a.size, *end = a.end + pair * a.size;
    const double cosine = dot(start, end, a.size) / std::sqrt(dot(start, start, a.size) * dot(end, end, a.size));
    const bool curved = 1 - cosine * cosine > 1e-10;
    const double angle = curved ? std::acos(cosine) : 0;
    const auto weight = [&](double share) { return curved ? std::sin(share * angle) / std::sin(angle) : share; };
    for (Index k = 0; k < a.count; ++k) {
      const double from = weight(1.0 - a.fractions[k]), to = weight(a.fractions[k]);
      float* out = a.out + (pair * a.count + k) * a.size;
      for (Index i = 0; i < a.size; ++i) out[i] = float(from * start[i] + to * end[i]);
    }
  });
}
