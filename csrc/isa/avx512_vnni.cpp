#include "target.h"

COV_BEGIN_TARGET("avx512vnni,avx512f,avx512bw,avx2,fma,f16c,prfchw")

namespace cov::avx512_vnni {

#include "zmm.h"

constexpr bool kShortSums = false;

inline Ints dot_shorts(Ints sums, Ints w, Ints x) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);
}
inline Ints dot_bytes(Ints sums, Ints w, Ints x) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);
}

#include "../operators/all.h"

}  // namespace cov::avx512_vnni

COV_END_TARGET
