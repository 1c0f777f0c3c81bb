#include "target.h"

COV_BEGIN_TARGET("avx2,fma,f16c,prfchw")

namespace cov::avx2 {

#include "ymm.h"

constexpr bool kShortSums = true;

inline Ints dot_shorts(Ints sums, Ints w, Ints x) { return sums + (Ints)_mm256_madd_epi16((__m256i)w, (__m256i)x); }
inline Ints dot_bytes(Ints sums, Ints w, Ints x) {
  return (Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
}

#include "../operators/all.h"

}  // namespace cov::avx2

COV_END_TARGET
