// Vector operations that read the same on every instruction set.
#pragma once

#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "isa.h"

namespace batchrules {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
Vec<T> splat(T x) {
  return x - Vec<T>{};
}

// Elements a fixed distance apart.
template <class T>
struct Strided {
  T* data;
  int64_t stride;

  T& operator[](int64_t i) const { return data[i * stride]; }
  Strided operator+(int64_t i) const { return {data + i * stride, stride}; }
};

// Loads and stores touch a whole vector, or the `n` elements that are left if those are fewer.

template <class T>
Vec<T> load(const T* p, int64_t n = kLanes<T>) {
  if (n < kLanes<T>) return load_few(p, n);
  Vec<T> v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

template <class T>
void store(T* p, Vec<T> v, int64_t n = kLanes<T>) {
  if (n < kLanes<T>) return store_few(p, v, n);
  std::memcpy(p, &v, sizeof v);
}

template <class T>
[[gnu::noinline]] Vec<T> load_apart(Strided<const T> from, int64_t n) {
  Vec<T> v{};
  for (int i = 0; i < kLanes<T>; ++i) v[i] = from[i < n ? i : 0];
  return v;
}

template <class T>
[[gnu::noinline]] void store_apart(Strided<T> to, Vec<T> v, int64_t n) {
  for (int i = 0; i < n && i < kLanes<T>; ++i) to[i] = v[i];
}

template <class T>
Vec<T> load(Strided<const T> from, int64_t n) {
  if (from.stride == 0) return splat(from[0]);
  return from.stride == 1 ? load(from.data, n) : load_apart(from, n);
}

template <class T>
void store(Strided<T> to, Vec<T> v, int64_t n) {
  to.stride == 1 ? store(to.data, v, n) : store_apart(to, v, n);
}

// A partial vector goes lane by lane: a masked load stalls on a masked store next to it.
template <class T>
void add_to(T* p, Vec<T> v, int64_t n) {
  if (n >= kLanes<T>) return store(p, load(p) + v);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<T> - 1; ++i) {
    if (i == n) break;
    p[i] += v[i];
  }
}

// Starts to bring `count` elements into the cache. They need not exist.
template <class T>
void prefetch(const T* first, int64_t count) {
  constexpr uintptr_t kLineBytes = 64;
  for (uintptr_t at = 0; at < count * sizeof(T); at += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(first) + at));
  }
}

template <class V>
V lane_numbers() {
  V v{};
  for (int i = 0; i < kLanes<Scalar<V>>; ++i) v[i] = i;
  return v;
}

template <class V>
Mask<V> sign_bits(V x) {
  return Mask<V>(x) & Mask<V>(-V{});
}

template <class V>
V abs(V x) {
  return V(Mask<V>(x) & ~Mask<V>(-V{}));
}

// `x`, negated in the lanes where `sign` is negative.
template <class V>
V times_sign(V x, V sign) {
  return V(Mask<V>(x) ^ sign_bits(sign));
}

// -1, 0 or 1; NaN stays NaN.
template <class V>
V sign(V x) {
  return abs(x) > 0 ? times_sign(V{} + 1, x) : x;
}

// NaN gives `low`.
template <class V>
V clamp(V x, Scalar<V> low, Scalar<V> high) {
  x = x > low ? x : splat(low);
  return x < high ? x : splat(high);
}

template <class V>
V sqrt(V x) {
  for (int i = 0; i < kLanes<Scalar<V>>; ++i) x[i] = std::sqrt(x[i]);
  return x;
}

// For the instruction sets that have none in isa.h.
template <class V>
V floor(V x) {
  // Numbers this large have no fraction, so adding it and taking it away rounds.
  constexpr auto whole = 1 / std::numeric_limits<Scalar<V>>::epsilon();
  V nearest = abs(x) < whole ? times_sign((abs(x) + whole) - whole, x) : x;
  return nearest > x ? nearest - 1 : nearest;
}

// Combines the lanes of `v` into one, half against half.
template <class V, class Combine>
Scalar<V> reduce(V v, Combine combine) {
  constexpr int lanes = sizeof(V) / sizeof(Scalar<V>);
  if constexpr (lanes == 2) {
    return combine(v[0], v[1]);
  } else {
    Vec<Scalar<V>, lanes / 2> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return reduce(combine(halves[0], halves[1]), combine);
  }
}

constexpr auto plus = [](auto a, auto b) { return a + b; };

// `total = step(total, i)` for each i below `count`, from zero, in four chains that the CPU
// can overlap.
template <class V, class Step, class Combine>
V fold(int64_t count, Step step, Combine combine) {
  V a{};
  int64_t i = 0;
  if (count >= 4) {
    V b{}, c{}, d{};
    for (; i + 4 <= count; i += 4) {
      a = step(a, i);
      b = step(b, i + 1);
      c = step(c, i + 2);
      d = step(d, i + 3);
    }
    a = combine(combine(a, b), combine(c, d));
  }
  for (; i < count; ++i) a = step(a, i);
  return a;
}

// The lanes `Pick(0)`, `Pick(1)` and so on of the two vectors laid end to end.
template <int (*Pick)(int), class V, int... Lane>
V shuffle(V low, V high, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(low, high, Pick(Lane)...);
#else
  return __builtin_shuffle(low, high, Mask<V>{std::integral_constant<int, Pick(Lane)>::value...});
#endif
}

template <int (*Pick)(int), class V>
V shuffle(V low, V high) {
  return shuffle<Pick>(low, high, std::make_integer_sequence<int, kLanes<Scalar<V>>>{});
}

template <int First>
constexpr int every_other(int lane) {
  return First + 2 * lane;
}

// p[First], p[First + 2], p[First + 4] and so on.
template <int First, class T>
Vec<T> load_every_other(const T* p) {
  return shuffle<every_other<First>>(load(p), load(p + kLanes<T>));
}

// The even and the odd elements of two vectors, or of the `n` elements that are left.
template <class T>
std::pair<Vec<T>, Vec<T>> load_pairs(const T* p, int64_t n) {
  const Vec<T> low = load(p, n), high = n > kLanes<T> ? load(p + kLanes<T>, n - kLanes<T>) : low;
  return {shuffle<every_other<0>>(low, high), shuffle<every_other<1>>(low, high)};
}

// The columns of a dense matrix that has a row for each lane. Their count is a power of two.
template <class T, int Count>
void load_columns(const T* matrix, Vec<T> (&columns)[Count]) {
#pragma GCC unroll 16
  for (int i = 0; i < Count; ++i) columns[i] = load(matrix + i * kLanes<T>);
#pragma GCC unroll 4
  for (int sorted = 1; sorted < Count; sorted *= 2) {
    Vec<T> next[Count];
#pragma GCC unroll 8
    for (int i = 0; i < Count / 2; ++i) {
      next[i] = shuffle<every_other<0>>(columns[2 * i], columns[2 * i + 1]);
      next[Count / 2 + i] = shuffle<every_other<1>>(columns[2 * i], columns[2 * i + 1]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < Count; ++i) columns[i] = next[i];
  }
}

// Cuts both vectors into runs of `Width`, and takes every other run from each in turn.
template <int Lanes, int Width, int First>
constexpr int alternate_runs(int lane) {
  return First * Width + (lane & Width ? Lanes + lane - Width : lane);
}

// Transposes the square whose rows are the vectors, by swapping ever larger blocks.
template <int Width = 1, class V, int Lanes>
void transpose(V (&rows)[Lanes]) {
  if constexpr (Width < Lanes) {
#pragma GCC unroll 16
    for (int i = 0; i < Lanes; ++i) {
      if (i & Width) continue;
      const V upper = rows[i], lower = rows[i + Width];
      rows[i] = shuffle<alternate_runs<Lanes, Width, 0>>(upper, lower);
      rows[i + Width] = shuffle<alternate_runs<Lanes, Width, 1>>(upper, lower);
    }
    transpose<2 * Width>(rows);
  }
}

// Lane i of the result is the sum of the lanes of `rows[i]`. The rows are overwritten.
template <class V, int Lanes>
V sum_each(V (&rows)[Lanes]) {
  transpose(rows);
  return std::accumulate(rows + 1, rows + Lanes, rows[0]);
}

}  // namespace batchrules
