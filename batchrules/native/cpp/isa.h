// The vector types, and the few operations that each instruction set spells in its own way.
// The library is built once per instruction set, and the compiler's flags select a branch here.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace batchrules {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

// Arithmetic, comparisons and `?:` work lane by lane, and a scalar operand is broadcast.
template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;

// The type of a lane.
template <class V>
using Scalar = std::decay_t<decltype(V{}[0])>;

// What a comparison gives: integer lanes of the same width, all ones where it holds.
template <class V>
using Mask = decltype(V{} < V{});

// muladd(a, b, c) is a * b + c, rounded once where the hardware can. Nothing else is fused.
// load_few and store_few touch the first n < kLanes elements only; the other lanes load as zero.

#if defined(__AVX512F__)

inline Vec<float> muladd(Vec<float> a, Vec<float> b, Vec<float> c) {
  return _mm512_fmadd_ps(a, b, c);
}
inline Vec<double> muladd(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm512_fmadd_pd(a, b, c);
}

inline Vec<float> floor(Vec<float> x) {
  return _mm512_maskz_roundscale_ps(-1, x, _MM_FROUND_FLOOR);
}
inline Vec<double> floor(Vec<double> x) {
  return _mm512_maskz_roundscale_pd(-1, x, _MM_FROUND_FLOOR);
}

inline Vec<float> times_two_to(Vec<float> x, Vec<float> n) {
  return _mm512_maskz_scalef_ps(-1, x, n);
}
inline Vec<double> times_two_to(Vec<double> x, Vec<double> n) {
  return _mm512_maskz_scalef_pd(-1, x, n);
}

inline unsigned first_lanes(int n) { return (1u << n) - 1; }
inline Vec<float> load_few(const float* p, int n) {
  return _mm512_maskz_loadu_ps(first_lanes(n), p);
}
inline Vec<double> load_few(const double* p, int n) {
  return _mm512_maskz_loadu_pd(first_lanes(n), p);
}
inline void store_few(float* p, Vec<float> v, int n) {
  _mm512_mask_storeu_ps(p, first_lanes(n), v);
}
inline void store_few(double* p, Vec<double> v, int n) {
  _mm512_mask_storeu_pd(p, first_lanes(n), v);
}

#elif defined(__AVX2__)

inline Vec<float> muladd(Vec<float> a, Vec<float> b, Vec<float> c) {
  return _mm256_fmadd_ps(a, b, c);
}
inline Vec<double> muladd(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm256_fmadd_pd(a, b, c);
}

inline Vec<float> floor(Vec<float> x) { return _mm256_floor_ps(x); }
inline Vec<double> floor(Vec<double> x) { return _mm256_floor_pd(x); }

inline __m256i first_words(int n) { return __m256i(Vec<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < n); }
inline Vec<float> load_few(const float* p, int n) { return _mm256_maskload_ps(p, first_words(n)); }
inline Vec<double> load_few(const double* p, int n) {
  return _mm256_maskload_pd(p, first_words(2 * n));
}
inline void store_few(float* p, Vec<float> v, int n) { _mm256_maskstore_ps(p, first_words(n), v); }
inline void store_few(double* p, Vec<double> v, int n) {
  _mm256_maskstore_pd(p, first_words(2 * n), v);
}

#else

template <class V>
V muladd(V a, V b, V c) {
#if defined(__aarch64__)
  for (int i = 0; i < kLanes<Scalar<V>>; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

template <class T>
Vec<T> load_few(const T* p, int n) {
  Vec<T> v{};
  for (int i = 0; i < kLanes<T> - 1; ++i) v[i] = i < n ? p[i] : 0;
  return v;
}

template <class T>
void store_few(T* p, Vec<T> v, int n) {
  for (int i = 0; i < kLanes<T> - 1; ++i) {
    if (i < n) p[i] = v[i];
  }
}

#endif

}  // namespace batchrules
