#include "target.h"

COV_BEGIN_TARGET("avxvnni,avx2,fma,f16c,prfchw")

namespace cov::avx_vnni {

#include "ymm.h"

constexpr bool kShortSums = false;

inline Ints dot_shorts(Ints sums, Ints w, Ints x) {
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)w, (__m256i)x);
}
inline Ints dot_bytes(Ints sums, Ints w, Ints x) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)w, (__m256i)x);
}

#include "../operators/all.h"

}  // namespace cov::avx_vnni

COV_END_TARGET
