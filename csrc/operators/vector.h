// Vector arithmetic and task helpers that every instruction set shares.

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kRounder = 0x1.8p23f;  // Adding it rounds to a whole number, which is then the sum's low bits.

using Words = std::uint32_t __attribute__((vector_size(sizeof(Vec))));

inline Vec splat(float value) { return value - Vec{}; }

template <class T>
T read(const void* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}

inline Vec load(const float* p) { return read<Vec>(p); }
inline void store(float* p, Vec value) { std::memcpy(p, &value, sizeof value); }
inline float widen(float value) { return value; }

inline float widen(Brain value) {
  const std::uint32_t bits = std::uint32_t(value.bits) << 16;
  return read<float>(&bits);
}

inline float widen(Byte value) { return widen(Half{std::uint16_t(value.bits * 128 & kByteMask)}); }

inline float sum(Vec value) {
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += value[lane];
  return total;
}

inline Vec root(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

// Ordered as the absolute values are, with NaN above all.
inline Ints magnitude(Vec x) { return (Ints)x & 0x7fffffff; }

// To the nearest, with ties to even, and at most 448 in size.
inline void store(Byte* p, Vec value) {
  const Ints top = (Ints)splat(448.0f), size = magnitude(value) < top ? magnitude(value) : top;
  const Ints normal = ((size + 0x7ffff + (size >> 20 & 1)) >> 20) - (120 << 3);
  const Ints small = (Ints)((Vec)size * 512 + kRounder);
  const Ints codes = ((Vec)size < 0x1p-6f ? small : normal) | ((Ints)value >> 24 & 0x80);
  for (int lane = 0; lane < kLanes; ++lane) p[lane].bits = std::int8_t(codes[lane]);
}

// Within two units in the last place. Exactly 0 below -80, which keeps slow subnormals out of later sums.
inline Vec exp(Vec x) {
  const Vec low = splat(-80.0f), high = splat(88.0f), rounder = splat(kRounder);
  const Vec clamped = x < low ? low : (x > high ? high : x);
  const Vec shifted = fma(clamped, splat(1.44269504f), rounder), n = shifted - rounder;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));
  Vec series = splat(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  const Vec power = (Vec)((((Ints)shifted + 127) & 0xff) << 23);
  return x < low ? Vec{} : series * power;
}

inline Vec silu(Vec x) { return x / (1.0f + exp(-x)); }

// The largest of `count` values, ignoring NaN.
inline float largest(const float* values, Index count) {
  Vec tops = splat(-kInfinity);
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Vec next = load(values + i);
    tops = next > tops ? next : tops;
  }
  float top = -kInfinity;
  for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, tops[lane]);
  for (; i < count; ++i) top = std::max(top, values[i]);
  return top;
}

// Calls `body` with a value of the format's element type.
template <class Body>
auto with_format(Format format, Body body) {
  if (format == Format::f16) return body(Half{});
  if (format == Format::bf16) return body(Brain{});
  return body(float{});
}

// Likewise for a cache.
template <class Body>
auto with_cache_format(Format format, Body body) {
  if (format == Format::f16) return body(Half{});
  if (format == Format::fp8) return body(Byte{});
  return body(float{});
}

template <int Value>
using Constant = std::integral_constant<int, Value>;

// The first `lanes` floats only; the others are loaded as zeros.
inline Vec load(const float* p, Index lanes) {
  Vec value{};
  std::memcpy(&value, p, lanes * sizeof(float));
  return value;
}
inline void store(float* p, Vec value, Index lanes) { std::memcpy(p, &value, lanes * sizeof(float)); }
inline Vec load(const float* p, Constant<kLanes>) { return load(p); }
inline void store(float* p, Vec value, Constant<kLanes>) { store(p, value); }

// Calls `body(first, lanes)` for each vector of `count` floats. Only for the last can `lanes` be less than a constant.
template <class Body>
void for_each_vector(Index count, Body body) {
  Index first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, Constant<kLanes>{});
  if (first < count) body(first, count - first);
}

// Calls `body` with the width of an integer format's codes.
template <class Body>
auto with_bits(Format format, Body body) {
  return format == Format::int8 ? body(Constant<8>{}) : body(Constant<4>{});
}

// Runs `body(row, scratch)` for each row, in tasks large enough to be worth handing to another thread.
template <class Body>
Step for_each_row(Index rows, Index row_size, Index scratch_size, Body body) {
  const Index batch = std::max<Index>(1, 4096 / std::max<Index>(1, row_size));
  return {ceil_div(rows, batch), scratch_size, [=](Index task, float* scratch) {
            for (Index row = task * batch; row < std::min(rows, (task + 1) * batch); ++row) body(row, scratch);
          }};
}
