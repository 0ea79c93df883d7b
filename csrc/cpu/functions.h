// The elementary functions of the softmax, and the dropout hash, on vectors.
#pragma once

#include <limits>

#include "cpu/vector.h"

namespace packattn::cpu::PACKATTN_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// exp(x) = power * (1 + excess), for x below 88. The power of two is exactly 0 below -87.7, and NaN stays NaN.
struct Exponential {
  Floats power, excess;

  [[gnu::always_inline]] explicit Exponential(Floats x) {
    constexpr float kLog2E = 1.44269504f;
    // Adding this rounds to a whole number, and leaves that number's biased exponent in the lowest bits.
    constexpr float kRound = 0x1.8p23f + 127;
    x = at_least(splat(-88), x);
    const Floats rounded = x * kLog2E + kRound, r = x * kLog2E - (rounded - kRound);
    power = Floats(Bits(rounded) << 23);
    // A least-squares fit of (2^r - 1) / r at Chebyshev nodes of [-1/2, 1/2].
    const Floats tail = 0.00961826276f + r * (0.00133907003f + r * 0.000153952526f);
    excess = r * (0.693147182f + r * (0.240226492f + r * (0.055503577f + r * tail)));
  }
};

inline Floats exp(Floats x) {
  const Exponential parts(x);
  return parts.power * parts.excess + parts.power;
}

// For x of 2^-126 or more. NaN stays NaN, and the logarithm of 1 is exactly 0.
inline Floats log(Floats x) {
  // x = 2^power * m, with m between the roots of 1/2 and of 2. Then log(m) = 2 atanh(s), whose series is short.
  constexpr uint32_t kRootOfHalf = std::bit_cast<uint32_t>(0.70710678f);
  const Ints power = Ints(Bits(x) - kRootOfHalf) >> 23;
  const Floats m = Floats(Bits(x) - (Bits(power) << 23)), s = (m - 1) / (m + 1), square = s * s;
  const Floats rest = s * square * (2.f / 3 + square * (2.f / 5 + square * (2.f / 7 + square * (2.f / 9))));
  return x == x ? __builtin_convertvector(power, Floats) * 0.693147181f + (2 * s + rest) : x;
}

// Goes through exp(x) - 1, which keeps its relative accuracy near 0: a large softcap multiplies the error.
inline Floats tanh(Floats x) {
  const Bits sign = Bits(x) & 0x80000000;
  const Exponential parts(Floats(Bits(x) ^ sign) * -2);
  const Floats shortfall = (1 - parts.power) - parts.power * parts.excess;
  return Floats(Bits(shortfall / (2 - shortfall)) ^ sign);
}

// MurmurHash3's 32-bit finaliser, on a number or a vector.
template <class Word>
inline Word mix(Word bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  return bits ^ bits >> 16;
}

}  // namespace packattn::cpu::PACKATTN_ISA
