// Float arithmetic on 512-bit registers.
constexpr int kLanes = 16;
constexpr int kSums = 24;       // Registers that a tile may fill with running sums.
constexpr bool kPanels = true;  // Whether 16-bit dot products outrun float multiply-adds.
using Vec = float __attribute__((vector_size(64)));
using Ints = std::int32_t __attribute__((vector_size(64)));

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec load(const Half* p) { return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p))); }
inline Vec load(const Brain* p) {
  return (Vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p))), 16);
}
inline Vec load(const Byte* p) {
  const __m256i bits = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
  return _mm512_cvtph_ps(_mm256_slli_epi16(bits, 7) & _mm256_set1_epi16(kByteMask));
}
inline void store(Half* p, Vec value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
inline float widen(Half value) { return _cvtsh_ss(value.bits); }
