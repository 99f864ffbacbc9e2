// Where the least or the greatest value is. As in ATen, that is the first NaN, or else the first
// of equal values.
#include "call.h"
#include "simd.h"

namespace batchrules {
namespace {

// Negating the values turns the search for the greatest into one for the least.
template <class T, class V = Vec<T>>
struct Least {
  void meet(V x, Mask<V> place) {
    const Mask<V> wins = ~(x >= value) & (value == value);
    value = wins ? x : value;
    index = wins ? place : index;
  }

  V value;
  Mask<V> index{};
};

// The lanes take turns along a dense row of at least one vector.
template <class T>
int64_t in_row(const T* row, int64_t size, Vec<T> sign) {
  using V = Vec<T>;
  auto at = [&](int64_t i) { return times_sign(load(row + std::min(i, size - kLanes<T>)), sign); };
  V least = at(0);
  Mask<V> has_nan{};
  for (int64_t i = 0; i < size; i += kLanes<T>) {
    const V x = at(i);
    least = x < least ? x : least;
    has_nan |= x != x;
  }
  constexpr auto lesser = [](auto a, auto b) { return a < b ? a : b; };
  if (reduce(has_nan, plus)) return std::find_if(row, row + size, [](T x) { return x != x; }) - row;
  const T value = reduce(least, lesser);
  const Mask<V> lanes = lane_numbers<Mask<V>>();
  Mask<V> first{};
  first += Scalar<Mask<V>>(size);
  for (int64_t i = (size - 1) / kLanes<T> * kLanes<T>; i >= 0; i -= kLanes<T>) {
    first = at(i) == value ? lanes + Scalar<Mask<V>>(std::min(i, size - kLanes<T>)) : first;
  }
  return reduce(first, lesser);
}

// Each lane has a column, of which `left` remain.
template <class T, int Vectors>
void in_columns(int64_t* out, const T* x, int64_t size, int64_t stride, int64_t left, Vec<T> sign) {
  Least<T> least[Vectors];
  auto at = [&](int64_t i, int v) {
    return times_sign(load(x + i * stride + v * kLanes<T>, Vectors > 1 ? kLanes<T> : left), sign);
  };
  for (int v = 0; v < Vectors; ++v) least[v].value = at(0, v);
  Mask<Vec<T>> place{};
  for (int64_t i = 1; i < size; ++i) {
    place += 1;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) least[v].meet(at(i, v), place);
  }
  for (int j = 0; j < std::min<int64_t>(left, Vectors * kLanes<T>); ++j) {
    out[j] = least[j / kLanes<T>].index[j % kLanes<T>];
  }
}

// A contiguous x [outer, size, inner] -> out [outer, inner]
template <class T>
int extreme_index(ThreadPool pool, View<int64_t> out, View<const T> x, bool is_max) {
  constexpr int64_t kWidth = 4 * kLanes<T>;
  const Batch batch = x.batch(2);
  const int64_t size = x.size(-2), inner = x.size(-1), strips = ceil_div(inner, kWidth);
  const Vec<T> sign = splat(T(is_max ? -1 : 1));
  auto run = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    for_each_group(begin, end, strips, [&](int64_t slice, int64_t low, int64_t high) {
      const T* values = x.at(batch, 0) + slice * size * inner;
      int64_t* results = out.at(batch, 0) + slice * inner;
      if (inner == 1 && size >= kLanes<T>) return void(*results = in_row(values, size, sign));
      int64_t j = low * kWidth;
      const int64_t last = std::min(high * kWidth, inner);
      for (; j + kWidth <= last; j += kWidth) {
        in_columns<T, 4>(results + j, values + j, size, inner, kWidth, sign);
      }
      for (; j < last; j += kLanes<T>) {
        in_columns<T, 1>(results + j, values + j, size, inner, last - j, sign);
      }
    });
  };
  return parallel_for(pool, batch.count() * strips, 1 + size * std::min(inner, kWidth) / 4, run);
}

}  // namespace

EXPORT int batchrules_extreme_index(ThreadPool pool, Tensor out, Tensor x, int64_t is_max) {
  return with_dtype(x, [&](auto t) { return extreme_index<decltype(t)>(pool, out, x, is_max); });
}

}  // namespace batchrules
