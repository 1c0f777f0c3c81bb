template <class T>
void rotate_and_store(const RopeCache& a, Index row, Index head) {
  const Cache& cache = a.cache;
  const Index size = cache.head_size, half = size / 2, position = a.window.position(row);
  const Index page = cache.offset(row / a.window.width, head, position), slot = position % kPage;
  if (position >= a.rotations) throw std::invalid_argument("a position is past the rotation table");
  const float *cosine = a.rotation + position * size, *sine = cosine + half;
  const auto rotate = [&](float* x) {
    for (Index d = 0; d < half; ++d) {
      const float low = x[d], high = x[half + d];
      x[d] = low * cosine[d] - high * sine[d];
      x[half + d] = high * cosine[d] + low * sine[d];
    }
  };
  float* heads = a.qkv + row * (a.query_heads + 2 * cache.heads) * size;
  const Index sharing = a.query_heads / cache.heads;
  for (Index q = 0; q < sharing; ++q) rotate(heads + (head * sharing + q) * size);
  float* key = heads + (a.query_heads + head) * size;
  const float* value = key + cache.heads * size;
  rotate(key);
  T *keys = static_cast<T*>(cache.keys) + page + slot, *values = static_cast<T*>(cache.values) + page + slot * size;
  // Each element of a key has a cache line of its own. Stores would wait for them one by one.
  if (row % a.window.width == 0 || slot * sizeof(T) % kLineBytes == 0) {
    for (Index d = 0; d < size; ++d) __builtin_prefetch(keys + d * kPage, 1);
  }
  Vec spoilt{};
  for_each_vector(size, [&](Index d, auto lanes) {
    spoilt += 0 * (load(key + d, lanes) + load(value + d, lanes));
    T narrow[kLanes];
    store(narrow, load(value + d, lanes));
    std::copy_n(narrow, Index(lanes), values + d);
    store(narrow, load(key + d, lanes));
    for (Index lane = 0; lane < lanes; ++lane) keys[(d + lane) * kPage] = narrow[lane];
  });
  // An 8-bit cache holds only numbers, so a key or value that is none spoils the row's query instead.
  if (std::is_same_v<T, Byte>) heads[head * sharing * size] += sum(spoilt);
}

inline Step rope_cache(const RopeCache& a) {
  // Head by head: neighbouring positions' keys share cache lines, so one thread should write them.
  const auto run = [=](Index head, float*) {
    with_cache_format(a.cache.format, [&](auto element) {
      for (Index row = 0; row < a.window.rows(); ++row) rotate_and_store<decltype(element)>(a, row, head);
    });
  };
  return {a.cache.heads, 0, run, true};
}
