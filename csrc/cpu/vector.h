// Vectors as wide as this build's instruction set has, and conversions between them and the tensors' dtypes.
// This is the only file that differs from one instruction set to the next.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace packattn::cpu::PACKATTN_ISA {

#if defined(__AVX512BW__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class Vector = Floats>
inline Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
inline void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Reads no more than `bytes`, and fills the rest of the vector with zeros.
template <class Vector>
inline Vector load(const void* from, int bytes) {
  if (bytes >= int(sizeof(Vector))) [[likely]]
    return load<Vector>(from);
#ifdef __AVX512BW__
  const __m512i part = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
#else
  Vector part{};
  std::memcpy(&part, from, bytes);
#endif
  return load<Vector>(&part);
}

// Writes no more than `bytes`.
template <class Vector>
inline void store(void* to, Vector vector, int bytes) {
  if (bytes >= int(sizeof vector)) [[likely]]
    return store(to, vector);
  const Vector part = vector;
  std::memcpy(to, &part, bytes);
}

// The vector whose lane i is lane(i). Compilers make one broadcast or shuffle of it.
template <class Lane>
inline Floats from_lanes(Lane lane) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return Floats{lane(kIndex)...};
  }(std::make_integer_sequence<int, kLanes>{});
}

inline Floats splat(float value) {
  return from_lanes([=](int) { return value; });
}

// Returns `value` if either is NaN.
inline Floats at_least(Floats floor, Floats value) {
#if defined(__AVX512BW__)
  return _mm512_max_ps(floor, value);
#elif defined(__AVX2__)
  return _mm256_max_ps(floor, value);
#else
  return floor > value ? floor : value;
#endif
}

// Keeps the compiler from fusing the multiplication that gave `values` with a later addition.
inline Floats unfused(Floats values) {
#if defined(__x86_64__)
  asm("" : "+v"(values));
#elif defined(__aarch64__)
  asm("" : "+w"(values));
#else
  asm("" : "+m"(values));
#endif
  return values;
}

// Alternates the lanes of the lower (0) or upper (1) halves of two vectors.
template <int kHalf>
inline Floats zip(Floats even, Floats odd) {
  return from_lanes([=](int lane) {
    const int from = kHalf * kLanes / 2 + lane / 2;
    return lane % 2 ? odd[from] : even[from];
  });
}

[[gnu::always_inline]] inline void transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Floats zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

inline float sum_lanes(Floats values) {
  float lanes[kLanes];
  store(lanes, values);
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2)
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  return lanes[0];
}

// The vector whose lane i is the sum of the lanes of rows[i].
[[gnu::always_inline]] inline Floats sum_each(Floats (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) rows[i] = zip<0>(rows[i], rows[i + half]) + zip<1>(rows[i], rows[i + half]);
  }
  return rows[0];
}

// Conversions

inline Bits extend(Shorts shorts) {
#if defined(__AVX512BW__)
  return Bits(_mm512_cvtepu16_epi32(__m256i(shorts)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(__m128i(shorts)));
#else
  return __builtin_convertvector(shorts, Bits);
#endif
}

inline Floats from_float16(Shorts halves) {
#if defined(__AVX512BW__)
  return _mm512_cvtph_ps(__m256i(halves));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(halves));
#else
  const Bits bits = extend(halves);
  const Ints size = Ints(bits & 0x7fff);
  const Ints normal = (size << 13) + (112 << 23), subnormal = Ints(__builtin_convertvector(size, Floats) * 0x1p-24f);
  return Floats(Bits(size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000) | (bits & 0x8000) << 16);
#endif
}

inline Shorts to_float16(Floats values) {
#if defined(__AVX512BW__)
  return Shorts(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  const Ints size = Ints(values) & 0x7fffffff;
  const Ints normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // The last place of 0.5 is that of a subnormal half, so the addition does the rounding.
  const Ints subnormal = Ints(Floats(size) + 0.5f) & 0x7ff;
  const Ints special = 0x7c00 | ((size > 0x7f800000) & 0x200);
  const Ints half = size < (113 << 23) ? subnormal : size < (143 << 23) ? normal : special;
  return __builtin_convertvector(half | (Ints(values) >> 16 & 0x8000), Shorts);
#endif
}

inline Shorts to_bfloat16(Floats values) {
#ifdef PACKATTN_BF16_DOT
  return Shorts(_mm512_cvtneps_pbh(values));
#else
  const Bits bits = Bits(values), rounded = bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector((values == values ? rounded : bits | 0x400000) >> 16, Shorts);
#endif
}

// Each reads or writes a vector's worth of elements, or `count` if that is fewer.
inline Floats read(const float* from, int count) { return load<Floats>(from, 4 * count); }
inline Floats read(const Float16* from, int count) { return from_float16(load<Shorts>(from, 2 * count)); }
inline Floats read(const BFloat16* from, int count) { return Floats(extend(load<Shorts>(from, 2 * count)) << 16); }
inline void write(float* to, Floats values, int count) { store(to, values, 4 * count); }
inline void write(Float16* to, Floats values, int count) { store(to, to_float16(values), 2 * count); }
inline void write(BFloat16* to, Floats values, int count) { store(to, to_bfloat16(values), 2 * count); }

// Operands. Matrix products take 32-bit words, each of which holds kPack neighbours along the summed axis: one float,
// or two bfloat16s where the processor multiplies those. Words are kept in floats either way.
//
//   multiply_add(sum, a, b)     adds the products of two vectors of words
//   read_words(row, count)      the words of neighbouring elements of one row
//   read_words(rows, at, count) the words of the same elements of kPack rows
//   to_words(rows)              the same, from kPack vectors
//   store_words(to, values)     writes a vector as the kLanes / kPack words of one row

#ifdef PACKATTN_BF16_DOT

constexpr int kPack = 2;

inline Floats multiply_add(Floats sum, Floats a, Floats b) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }

inline Floats read_words(const BFloat16* row, int count) { return load<Floats>(row, 2 * count); }

inline Floats read_words(const BFloat16* const* rows, int at, int count) {
  return Floats(extend(load<Shorts>(rows[0] + at, 2 * count)) | Bits(read(rows[1] + at, count)));
}

inline Floats to_words(const Floats* rows) {
  const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, order = lanes | (lanes + 16) << 16;
  return Floats(_mm512_permutexvar_epi16(__m512i(order), __m512i(_mm512_cvtne2ps_pbh(rows[1], rows[0]))));
}

inline void store_words(float* to, Floats values) { store(to, to_bfloat16(values)); }

#else

constexpr int kPack = 1;

inline Floats multiply_add(Floats sum, Floats a, Floats b) { return a * b + sum; }

template <class T>
inline Floats read_words(const T* row, int count) {
  return read(row, count);
}

template <class T>
inline Floats read_words(const T* const* rows, int at, int count) {
  return read(rows[0] + at, count);
}

inline Floats to_words(const Floats* rows) { return rows[0]; }

inline void store_words(float* to, Floats values) { store(to, values); }

#endif

}  // namespace packattn::cpu::PACKATTN_ISA
