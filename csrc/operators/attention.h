constexpr Index kQueries = 4 * kTileRows;  // Queries in a task. They read each page while it is in the L1 cache.

// Replaces the `seen` scores by exp(score - largest), zeroes the rest of `length`, and returns the sum.
inline float exponentiate(float* scores, Index seen, Index length) {
  std::fill(scores + seen, scores + length, -kInfinity);
  const float top = largest(scores, length);
  Vec total{};
  for (Index i = 0; i < length; i += kLanes) {
    const Vec weights = exp(load(scores + i) - top);
    store(scores + i, weights);
    total += weights;
  }
  return sum(total);
}

// The queries of one sequence that share a key head are numbered by position, then by query head.
template <class T>
void attend(const Attention& a, Index sequence, Index head, Index first, Index count, float* scratch) {
  const Cache& cache = a.cache;
  const Index size = cache.head_size, sharing = a.query_heads / cache.heads;
  const auto row = [&](Index q) { return sequence * a.window.width + (first + q) / sharing; };
  const auto column = [&](Index q) { return (head * sharing + (first + q) % sharing) * size; };
  if (a.window.positions[sequence] < 0) throw std::invalid_argument("a position is negative");
  const Index length = a.window.position(row(count - 1)) + 1;
  cache.offset(sequence, head, length - 1);  // Throws unless the scores fit the scratch space.
  const Index padded = ceil_div(length, kPage) * kPage, stride = padded + kLine;
  float *scores = scratch, *queries = scores + count * stride, *sums = queries + count * size;

  // Pages lie apart, where the hardware cannot guess them. After the keys come the values, then the next head's keys.
  const auto page = [&](const void* data, Index position, Index k_stride, const T* after) {
    const auto at = [&](Index p) { return static_cast<const T*>(data) + cache.offset(sequence, head, p); };
    return Matrix<T>{at(position), k_stride, position + kPage < length ? at(position + kPage) : after};
  };
  const Index first_page = cache.offset(sequence, head, 0);
  const T* first_values = static_cast<const T*>(cache.values) + first_page;
  const T* next_keys = static_cast<const T*>(cache.keys) + first_page + cache.head_stride;

  const float scale = 1 / std::sqrt(float(size));
  for (Index q = 0; q < count; ++q) {
    const float* query = a.qkv + row(q) * (a.query_heads + 2 * cache.heads) * size + column(q);
    for (Index d = 0; d < size; ++d) queries[q * size + d] = query[d] * scale;
  }
  for (Index at = 0; at < length; at += kPage) {
    multiply(queries, size, count, page(cache.keys, at, kPage, first_values), kPage / kLanes, size, scores + at,
             stride);
  }
  float totals[kQueries];
  for (Index q = 0; q < count; ++q)
    totals[q] = exponentiate(scores + q * stride, a.window.position(row(q)) + 1, padded);

  std::fill(sums, sums + count * size, 0.0f);
  for (Index at = 0; at < length; at += kPage) {
    const Matrix<T> values = page(cache.values, at, size, next_keys);
    const Index depth = std::min(kPage, length - at);
    multiply(scores + at, stride, count, values, size / kLanes, depth, sums, size, true);
    for (Index d = size / kLanes * kLanes; d < size; ++d) {
      for (Index q = 0; q < count; ++q) {
        for (Index k = 0; k < depth; ++k) {
          sums[q * size + d] += scores[q * stride + at + k] * widen(values.data[k * size + d]);
        }
      }
    }
  }
  for (Index q = 0; q < count; ++q) {
    float* out = a.out + row(q) * a.query_heads * size + column(q);
    for (Index d = 0; d < size; ++d) out[d] = sums[q * size + d] / totals[q];
  }
}

inline Step attention(const Attention& a) {
  const Index queries = a.window.width * a.query_heads / a.cache.heads, blocks = ceil_div(queries, kQueries);
  const Index scratch_size = kQueries * (a.cache.row_pages * kPage + kLine + 2 * a.cache.head_size);
  // Head by head, so that pages which the sequences share are still cached when the next sequence wants them.
  return {a.cache.heads * a.window.batch * blocks, scratch_size,
          [=](Index task, float* scratch) {
            const Index head = task / blocks / a.window.batch, sequence = task / blocks % a.window.batch;
            const Index first = task % blocks * kQueries, count = std::min(kQueries, queries - first);
            (a.cache.format == Format::f16 ? attend<Half> : attend<float>)(a, sequence, head, first, count, scratch);
          },
          blocks == 1};
}
