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

// Queries that read one key head: `each` from each of some sequences. A sequence's are numbered by position, then by
// query head.
struct Queries {
  Index head, sequence, sequences, first, each;
};

// A page of the cache, and the queries of a task that read it.
struct Visit {
  Index offset, position, depth, query, queries;
};

// In each sequence's order of positions. The full pages that all the sequences begin with are read once.
inline std::vector<Visit> plan_visits(const Attention& a, const Queries& task) {
  const Index last_row = (task.first + task.each - 1) / (a.query_heads / a.cache.heads);
  const auto length = [&](Index s) { return a.window.positions[task.sequence + s] + last_row + 1; };
  const auto offset = [&](Index s, Index at) { return a.cache.offset(task.sequence + s, task.head, at); };
  const auto is_common = [&](Index at) {
    for (Index s = 0; s < task.sequences; ++s) {
      if (at + kPage > length(s) || offset(s, at) != offset(0, at)) return false;
    }
    return true;
  };
  std::vector<Visit> visits;
  visits.reserve(task.sequences * a.cache.row_pages);
  Index common = 0;
  for (; is_common(common); common += kPage) {
    visits.push_back({offset(0, common), common, kPage, 0, task.sequences * task.each});
  }
  for (Index s = 0; s < task.sequences; ++s) {
    if (a.window.positions[task.sequence + s] < 0) throw std::invalid_argument("a position is negative");
    for (Index at = common; at < length(s); at += kPage) {
      visits.push_back({offset(s, at), at, std::min(kPage, length(s) - at), s * task.each, task.each});
    }
  }
  return visits;
}

template <class T>
void attend(const Attention& a, const Queries& task, float* scratch) {
  const Cache& cache = a.cache;
  const Index size = cache.head_size, sharing = a.query_heads / cache.heads, count = task.sequences * task.each;
  const auto row = [&](Index q) {
    return (task.sequence + q / task.each) * a.window.width + (task.first + q % task.each) / sharing;
  };
  const auto column = [&](Index q) { return (task.head * sharing + (task.first + q % task.each) % sharing) * size; };
  const std::vector<Visit> visits = plan_visits(a, task);
  Index padded = 0;
  for (const Visit& visit : visits) padded = std::max(padded, visit.position + kPage);
  const Index stride = padded + kLine;
  float *scores = scratch, *queries = scores + count * stride, *sums = queries + count * size;

  // The hardware cannot guess the next page. After the keys come the values, then the next head's keys.
  const T *keys = static_cast<const T*>(cache.keys), *values = static_cast<const T*>(cache.values);
  const auto page = [&](const T* data, const Visit& visit, Index k_stride, const T* after) {
    return Matrix<T>{data + visit.offset, k_stride,
                     &visit == &visits.back() ? after + visits[0].offset : data + (&visit)[1].offset};
  };

  constexpr float kFactor = std::is_same_v<T, Byte> ? kByteFactor : 1;
  const float scale = kFactor / std::sqrt(float(size));
  for (Index q = 0; q < count; ++q) {
    const float* query = a.qkv + row(q) * (a.query_heads + 2 * cache.heads) * size + column(q);
    for (Index d = 0; d < size; ++d) queries[q * size + d] = query[d] * scale;
  }
  for (const Visit& v : visits) {
    multiply(queries + v.query * size, size, v.queries, page(keys, v, kPage, values), kPage / kLanes, size,
             scores + v.query * stride + v.position, stride);
  }
  float totals[kQueries];
  for (Index q = 0; q < count; ++q)
    totals[q] = exponentiate(scores + q * stride, a.window.position(row(q)) + 1, padded);

  std::fill(sums, sums + count * size, 0.0f);
  for (const Visit& v : visits) {
    multiply(scores + v.query * stride + v.position, stride, v.queries, page(values, v, size, keys + cache.head_stride),
             size / kLanes, v.depth, sums + v.query * size, size, true);
    for (Index d = size / kLanes * kLanes; d < size; ++d) {
      for (Index q = v.query; q < v.query + v.queries; ++q) {
        for (Index k = 0; k < v.depth; ++k) {
          sums[q * size + d] += scores[q * stride + v.position + k] * widen(values[v.offset + k * size + d]);
        }
      }
    }
  }
  for (Index q = 0; q < count; ++q) {
    float* out = a.out + row(q) * a.query_heads * size + column(q);
    for (Index d = 0; d < size; ++d) out[d] = sums[q * size + d] * kFactor / totals[q];
  }
}

inline Step attention(const Attention& a) {
  const Cache& cache = a.cache;
  const Index queries = a.window.width * a.query_heads / cache.heads, blocks = ceil_div(queries, kQueries);
  // As many sequences in a task as fit it, while every thread still gets one.
  const Index together = std::max<Index>(1, std::min(kQueries / queries, cache.heads * a.window.batch / a.threads));
  const Index parties = ceil_div(a.window.batch, together);
  // Head by head, so that pages which the sequences share are still cached when the next task wants them.
  const auto queries_of = [=](Index task) {
    const Index sequence = task / blocks % parties * together, first = task % blocks * kQueries;
    return Queries{task / blocks / parties, sequence, std::min(together, a.window.batch - sequence), first,
                   std::min(kQueries, queries - first)};
  };
  const auto run = [=](Index task, float* scratch) {
    with_cache_format(cache.format, [&](auto element) { attend<decltype(element)>(a, queries_of(task), scratch); });
  };
  const Index bytes = with_cache_format(cache.format, [](auto element) { return sizeof element; });
  Step step{cache.heads * parties * blocks, kQueries * (cache.row_pages * kPage + kLine + 2 * cache.head_size), run};
  step.streams = blocks == 1;
  step.source = [=](Index task) {
    const Queries q = queries_of(task);
    const Index page = a.cache.table[q.sequence * a.cache.row_pages];
    const Index offset = page * a.cache.page_stride + q.head * a.cache.head_stride;
    return reinterpret_cast<std::uintptr_t>(a.cache.keys) + offset * bytes;
  };
  return step;
}
