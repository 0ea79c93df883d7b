// Compiles if this compiler, its standard library and its assembler are new enough for the CPU kernels.
#include <bit>
#include <memory>

auto words = std::make_unique_for_overwrite<int[]>(std::bit_cast<int>(1u));

#ifdef __x86_64__
#include <immintrin.h>

__attribute__((target("avx512bf16"))) __m512 dot(__m512 sum, __m512bh pairs) {
  return _mm512_dpbf16_ps(sum, pairs, pairs);
}
#endif
