// Four lanes: NEON on 64-bit Arm, and the compiler's generic vectors everywhere else.
#ifdef __aarch64__
#include <arm_neon.h>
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
inline void narrow(Half* p, float value) {
  p->bits = vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(value))), 0);
}
#else
constexpr int kSums = 12;

inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

inline Vec load(const Half* p) {
  const Words bits = load_bits(p), magnitude = bits & 0x7fff;
  // The multiplication moves the exponent's bias from 15 to 127 and normalises subnormals.
  const Words finite = (Words)((Vec)(magnitude << 13) * 0x1p112f);
  return (Vec)(finite | ((Words)(magnitude >= 0x7c00) & 0x7f800000) | (bits & 0x8000) << 16);
}

inline void narrow(Half* p, float value) {
  const float magnitude = std::fabs(value);
  int bits = std::isnan(value) ? 0x7e00 : 0x7c00;
  if (magnitude < 65520.0f) {
    const int exponent = std::ilogb(std::max(magnitude, 0x1p-14f));
    bits = ((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  }
  p->bits = std::uint16_t(bits | (std::signbit(value) ? 0x8000 : 0));
}
#endif

inline float widen(Half value) {
  const Half lanes[kLanes] = {value};
  return load(lanes)[0];
}

#include "../operators/all.h"

}  // namespace cov::portable
