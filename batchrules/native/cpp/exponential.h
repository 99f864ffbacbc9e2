// The exponential and the functions made of it, to a few ulps. NaN stays NaN.
#pragma once

#include <array>

#include "simd.h"

namespace batchrules {

// x = whole * ln(2) + rest, with e^rest - 1 in `excess`.
template <class V>
struct Reduced {
  using T = Scalar<V>;
  using Limits = std::numeric_limits<T>;
  // Adding it rounds to a whole number, which is then in the low bits.
  static constexpr T kRounder = T(1.5) / Limits::epsilon();

  explicit Reduced(V x) {
    // The head has few bits, so its multiples are exact.
    constexpr T kHead = 0.693145751953125, kTail = 1.42860682030941723212e-6;
    static constexpr auto series = [] {
      std::array<T, sizeof(T) == 4 ? 6 : 12> terms{};
      double term = 1;
      for (size_t k = 0; k < terms.size(); ++k) terms[k] = term /= k + 2;
      return terms;
    }();
    whole = muladd(x, splat(T(1.44269504088896340736)), splat(kRounder)) - kRounder;
    const V rest = muladd(whole, splat(-kTail), muladd(whole, splat(-kHead), x));
    V sum = splat(series.back());
#pragma GCC unroll 16
    for (size_t k = 2; k <= series.size(); ++k) {
      sum = muladd(sum, rest, splat(series[series.size() - k]));
    }
    excess = muladd(sum * rest, rest, rest);
  }

  // For the exponent of a normal number.
  static V two_to(V n) {
    using Bits = Vec<std::make_unsigned_t<Scalar<Mask<V>>>>;
    return V(Bits(n + (kRounder + (Limits::max_exponent - 1))) << (Limits::digits - 1));
  }

  V whole, excess;
};

template <class V>
V exp(V x) {
  using R = Reduced<V>;
  constexpr Scalar<V> kFar = R::Limits::max_exponent;  // Beyond it lie only zero and infinity.
  x = splat(-kFar) > x ? splat(-kFar) : x;
  const R reduced(splat(kFar) < x ? splat(kFar) : x);
#if defined(__AVX512F__)
  return times_two_to(reduced.excess + 1, reduced.whole);
#else
  // Two factors reach both infinity and the subnormal numbers.
  const V half = muladd(reduced.whole, V{} + 0.5f, splat(R::kRounder)) - R::kRounder;
  const V scale = R::two_to(half);
  return muladd(reduced.excess, scale, scale) * R::two_to(reduced.whole - half);
#endif
}

// Exactly zero where the result would be subnormal, which is slow to compute.
template <class V>
V probability(V logarithm) {
  constexpr Scalar<V> kLeast = (std::numeric_limits<Scalar<V>>::min_exponent + 1) * 0.693;
  const Mask<V> counts = ~(logarithm < kLeast);
  return V(Mask<V>(exp(V(Mask<V>(logarithm) & counts))) & counts);
}

template <class V>
V sigmoid(V x) {
  return 1 / (1 + exp(-x));
}

// By e^(2 |x|) - 1, which keeps the digits of a small x.
template <class V>
V tanh(V x) {
  const V saturated = V{} + 40, twice = 2 * abs(x);
  const Reduced<V> reduced(saturated < twice ? saturated : twice);
  const V scale = Reduced<V>::two_to(reduced.whole);
  const V excess = muladd(reduced.excess, scale, scale - 1);
  return times_sign(excess / (excess + 2), x);
}

}  // namespace batchrules
