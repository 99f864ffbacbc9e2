// The inner loop of a matrix product, for kernels that go on to work with it in registers.
//
// The right factor is cut into strips of columns, each of which is laid out row after row. Every
// element is summed in the order of depth, so its bits do not depend on the rows beside it.
#pragma once

#include <algorithm>

#include "call.h"
#include "simd.h"

namespace batchrules {

template <class T>
constexpr int kStripColumns = 2 * kLanes<T>;

// With two vectors each, the rows that fill the registers.
constexpr int kTileRows = 6;

// Long sums are taken in parts, which is more exact, and keeps the strip in the cache.
constexpr int64_t kDepth = 128;

template <class T>
struct Matrix {
  T* data;
  int64_t row_stride, column_stride;

  Strided<T> row(int64_t i) const { return {data + i * row_stride, column_stride}; }
  Matrix from(int64_t i, int64_t j) const { return {&row(i)[j], row_stride, column_stride}; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

template <class T>
Matrix<T> matrix_of(View<T> view, Batch batch, int64_t slice) {
  return {view.at(batch, slice), view.stride(-2), view.stride(-1)};
}

template <class T>
T dot(const T* a, const T* b, int64_t count) {
  Vec<T> total{};
  for (int64_t k = 0; k < count; k += kLanes<T>) {
    total = muladd(load(a + k, count - k), load(b + k, count - k), total);
  }
  return reduce(total, plus);
}

// Lays out the first strip of `b`, of which `columns` are left. Spare lanes hold any number.
template <class T>
[[gnu::noinline]] void lay_strip(Matrix<const T> b, int64_t depth, int64_t columns, T* strip) {
  constexpr int kSide = kLanes<T>;
  for (int j = 0; j < kStripColumns<T>; j += kSide) {
    if (j >= columns || b.row_stride != 1 || b.column_stride == 1) {
      for (int64_t k = 0; k < depth; ++k) {
        const Vec<T> values = j < columns ? load(b.row(k) + j, columns - j) : Vec<T>{};
        store(strip + k * kStripColumns<T> + j, values);
      }
      continue;
    }
    for (int64_t k = 0; k < depth; k += kSide) {
      Vec<T> square[kSide];
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) {
        square[i] = load(&b.row(k)[std::min<int64_t>(j + i, columns - 1)], depth - k);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) {
        if (k + i < depth) store(strip + (k + i) * kStripColumns<T> + j, square[i]);
      }
    }
  }
}

template <int Rows, int Vectors, class T, class Row, class Use>
[[gnu::always_inline]] inline void multiply_tile(Row row, int64_t first, int64_t depth,
                                                 const T* strip, Use use) {
  decltype(row(first)) left[Rows];
  Vec<T> sums[Rows][Vectors];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    left[i] = row(first + i);
    for (int v = 0; v < Vectors; ++v) sums[i][v] = Vec<T>{};
  }
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const Vec<T> factor = splat(left[i][k]);
#pragma GCC unroll 2
      for (int v = 0; v < Vectors; ++v) {
        sums[i][v] = muladd(factor, load(strip + k * kStripColumns<T> + v * kLanes<T>), sums[i][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) use(first + i, v * kLanes<T>, sums[i][v]);
  }
}

// Multiplies rows by a strip, of which `columns` matter. `row(i)` is a pointer or a `Strided`.
// Hands each vector of the product to `use(i, first column, vector)`.
template <class T, class Row, class Use>
[[gnu::noinline]] void multiply_strip(Row row, int64_t rows, int64_t depth, const T* strip,
                                      int64_t columns, Use use) {
  auto run = [&](auto vectors) __attribute__((always_inline)) {
    int64_t i = 0;
    for (; i + kTileRows <= rows; i += kTileRows) {
      multiply_tile<kTileRows, vectors>(row, i, depth, strip, use);
    }
    for (; i + 2 <= rows; i += 2) multiply_tile<2, vectors>(row, i, depth, strip, use);
    if (i < rows) multiply_tile<1, vectors>(row, i, depth, strip, use);
  };
  columns > kLanes<T> ? run(std::integral_constant<int, 2>{})
                      : run(std::integral_constant<int, 1>{});
}

// Dense rows, from the column `first` on.
template <class T>
struct Rows {
  T* const* starts;
  int64_t first;
  // Of a result: it is set and not added to, and so need hold nothing.
  bool overwrites = false;

  T* operator()(int64_t i) const { return starts[i] + first; }
};

template <class T>
void add_strip_product(Rows<T> out, Rows<const T> a, int64_t rows, int64_t depth, const T* strip,
                       int64_t columns) {
  multiply_strip(a, rows, depth, strip, columns, [=](int64_t i, int j, Vec<T> sum) {
    T* to = out(i) + j;
    store(to, out.overwrites ? sum : sum + load(to, columns - j), columns - j);
  });
}

// Sets the dense rows of `out` to `a` times `b`.
template <class T>
void multiply(Matrix<T> out, Matrix<const T> a, Matrix<const T> b, int64_t rows, int64_t depth,
              int64_t columns) {
  alignas(kVectorBytes) T strip[kDepth * kStripColumns<T>];
  for (int64_t j = 0; j < columns; j += kStripColumns<T>) {
    for (int64_t k = 0; k < depth; k += kDepth) {
      const int64_t part = std::min(kDepth, depth - k), left = columns - j;
      lay_strip(b.from(k, j), part, left, strip);
      multiply_strip([from = a.from(0, k)](int64_t i) { return from.row(i); }, rows, part, strip,
                     left, [=, to = out.from(0, j)](int64_t i, int lane, Vec<T> sum) {
                       T* at = to.row(i).data + lane;
                       store(at, k ? sum + load(at, left - lane) : sum, left - lane);
                     });
    }
  }
}

}  // namespace batchrules
