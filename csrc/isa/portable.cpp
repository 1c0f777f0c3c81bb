// Four lanes: NEON on 64-bit Arm, and the compiler's generic vectors everywhere else.
#ifdef __aarch64__
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "../arguments.h"

namespace cov::portable {

constexpr int kLanes = 4;
using Vec = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));
using Words = std::uint32_t __attribute__((vector_size(16)));
using Shorts = std::uint16_t __attribute__((vector_size(8)));

inline Words load_bits(const void* p) {
  Shorts bits;
  std::memcpy(&bits, p, sizeof bits);
  return __builtin_convertvector(bits, Words);
}

inline Vec load(const Brain* p) { return (Vec)(load_bits(p) << 16); }

#ifdef __aarch64__
constexpr int kSums = 24;

inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec load(const Half* p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&p->bits))); }
inline void store(Half* p, Vec value) { vst1_u16(&p->bits, vreinterpret_u16_f16(vcvt_f16_f32(value))); }
#else
constexpr int kSums = 12;

inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

inline Vec load(const Half* p) {
  const Words bits = load_bits(p), magnitude = bits & 0x7fff;
  // The multiplication moves the exponent's bias from 15 to 127 and normalises subnormals.
  const Words finite = (Words)((Vec)(magnitude << 13) * 0x1p112f);
  return (Vec)(finite | ((Words)(magnitude >= 0x7c00) & 0x7f800000) | (bits & 0x8000) << 16);
}

inline void store(Half* p, Vec value) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const float magnitude = std::fabs(value[lane]);
    int bits = std::isnan(magnitude) ? 0x7e00 : 0x7c00;
    if (magnitude < 65520.0f) {
      const int exponent = std::ilogb(std::max(magnitude, 0x1p-14f));
      bits = ((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
    }
    p[lane].bits = std::uint16_t(bits | (std::signbit(value[lane]) ? 0x8000 : 0));
  }
}
#endif

inline Vec load(const Byte* p) {
  Half lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane].bits = std::uint16_t(p[lane].bits * 128 & kByteMask);
  return load(lanes);
}

inline float widen(Half value) {
  const Half lanes[kLanes] = {value};
  return load(lanes)[0];
}

#ifdef __SSE2__
constexpr bool kPanels = true;
#else
constexpr bool kPanels = false;
#endif

inline Ints dot_shorts(Ints sums, Ints w, Ints x) {
#if defined(__aarch64__)
  const int16x8_t a = (int16x8_t)w, b = (int16x8_t)x;
  return sums + (Ints)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#elif defined(__SSE2__)
  return sums + (Ints)_mm_madd_epi16((__m128i)w, (__m128i)x);
#else
  const auto low = [](Ints pairs) { return (Ints)((Words)pairs << 16) >> 16; };
  return sums + low(w) * low(x) + (w >> 16) * (x >> 16);
#endif
}

#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
constexpr bool kShortSums = false;

inline Ints dot_bytes(Ints sums, Ints w, Ints x) {
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)w, (int8x16_t)x);
}
#else
constexpr bool kShortSums = true;

inline Ints dot_bytes(Ints sums, Ints w, Ints x) {
  using Pairs = std::uint16_t __attribute__((vector_size(16)));
  using SignedPairs = std::int16_t __attribute__((vector_size(16)));
  const auto high = [](Pairs bytes) { return (Pairs)((SignedPairs)bytes >> 8); };
  return (Ints)((Pairs)sums + ((Pairs)w & 0xff) * high((Pairs)x << 8) + ((Pairs)w >> 8) * high((Pairs)x));
}
#endif

#include "../operators/all.h"

}  // namespace cov::portable
