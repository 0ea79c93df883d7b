// What both kernels need beyond attention's vectors, matrices and functions.
#pragma once

#include "cpu/functions.h"
#include "cpu/linear/linear.h"
#include "cpu/matrix.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace packattn::cpu::PACKATTN_ISA {

// Calls visit(T{}) with the type of a dtype's elements.
template <class Visit>
inline void with_type(Dtype dtype, Visit visit) {
  dtype == Dtype::kFloat32 ? visit(float{}) : dtype == Dtype::kFloat16 ? visit(Float16{}) : visit(BFloat16{});
}

inline Matrix rows_from(Matrix matrix, int row) {
  matrix.data = matrix[row];
  return matrix;
}

// `exp` for any x. A result over 1.6e38 is infinite.
inline Floats exp_or_infinity(Floats x) { return x > 88 ? splat(kInfinity) : exp(x); }

// Decays take products through the subnormal numbers, each of which costs an x86 processor up to a hundred cycles.
// While this lives, the thread's subnormal results are zero.
class FlushSubnormals {
#ifdef __SSE__
 public:
  FlushSubnormals() { _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _MM_SET_FLUSH_ZERO_MODE(before_); }

 private:
  const unsigned before_ = _MM_GET_FLUSH_ZERO_MODE();
#endif
};

}  // namespace packattn::cpu::PACKATTN_ISA
