#include "target.h"

COV_BEGIN_TARGET("avx512f,avx512bw,avx2,fma,f16c,prfchw")

namespace cov::avx512 {

#include "zmm.h"

constexpr bool kShortSums = true;

inline Ints dot_shorts(Ints sums, Ints w, Ints x) { return sums + (Ints)_mm512_madd_epi16((__m512i)w, (__m512i)x); }
inline Ints dot_bytes(Ints sums, Ints w, Ints x) {
  return (Ints)_mm512_add_epi16((__m512i)sums, _mm512_maddubs_epi16((__m512i)w, (__m512i)x));
}

#include "../operators/all.h"

}  // namespace cov::avx512

COV_END_TARGET
