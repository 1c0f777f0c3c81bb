inline std::uint32_t mix(std::uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

inline bool all_finite(const float* values, Index count) {
  Vec zeros{};  // x - x is NaN unless x is finite.
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) zeros += load(values + i) - load(values + i);
  float zero = sum(zeros);
  for (; i < count; ++i) zero += values[i] - values[i];
  return zero == 0;
}

// The smallest logit that top-k, then top-p, lets through.
inline float cutoff(const float* logits, Index count, float top, const float* settings, float* sorted) {
  const float temperature = settings[0], top_p = settings[2];
  const Index top_k = settings[1] >= 1 && settings[1] < count ? Index(settings[1]) : count;
  float lowest = -kInfinity;
  if (top_k < count) {
    lowest = *(std::partial_sort_copy(logits, logits + count, sorted, sorted + top_k, std::greater<float>()) - 1);
  }
  if (!(top_p < 1)) return lowest;

  Index kept = 0;
  double total = 0;
  for (Index i = 0; i < count; ++i) {
    if (logits[i] < lowest) continue;
    sorted[kept++] = logits[i];
    total += std::exp((logits[i] - top) / temperature);
  }
  // A heap yields the few largest without sorting the rest.
  std::make_heap(sorted, sorted + kept);
  double mass = 0;
  do {
    lowest = sorted[0];
    mass += std::exp((lowest - top) / temperature);
    std::pop_heap(sorted, sorted + kept--);
  } while (kept && mass < top_p * total);
  return lowest;
}

inline Index draw(const Sample& a, Index row, float* scratch) {
  const float *logits = a.logits + row * a.vocabulary, *settings = a.settings + row / a.window.width * 3;
  if (!all_finite(logits, a.codes)) return -1;
  const float top = largest(logits, a.codes), temperature = settings[0];
  if (!(temperature > 0)) return std::find(logits, logits + a.codes, top) - logits;

  const float lowest = cutoff(logits, a.codes, top, settings, scratch);
  const std::uint64_t seed = a.seeds[row / a.window.width];
  const std::uint32_t position = std::uint32_t(a.window.position(row) + 1);
  const std::uint32_t key = mix(mix(mix(std::uint32_t(seed) + 0x3c6ef372u) ^ std::uint32_t(seed >> 32)) + position);
  Index best = 0;
  float best_score = -kInfinity;
  for (Index code = 0; code < a.codes; ++code) {
    if (logits[code] < lowest) continue;
    const std::uint32_t bits = mix(mix(std::uint32_t(code) + 0x3c6ef372u) ^ key);
    const float scaled = (logits[code] - top) / temperature;
    // The noise is below -log(1 - u), which the leading ones of `bits` bound. Most codes stop here, with no logarithm.
    if (scaled + 0.6932f * float(__builtin_clz(~bits | 1) + 1) < best_score) continue;
    const float score = scaled - std::log(-std::log((float(bits >> 9) + 0.5f) * 0x1p-23f));
    if (score > best_score) best_score = score, best = code;
  }
  return best;
}

inline Step sample(const Sample& a) {
  return for_each_row(a.window.rows(), 2 * a.codes, a.codes,
                      [=](Index row, float* scratch) { a.out[row] = std::int32_t(draw(a, row, scratch)); });
}
