// Dense copies of the layouts that ATen copies one element, or one short run, at a time.
#include "call.h"
#include "simd.h"

namespace batchrules {
namespace {

// From `x` [..., rows, columns] to a contiguous `out` [..., columns, rows].
template <class T>
int transposed(ThreadPool pool, View<T> out, View<const T> x) {
  constexpr int kSide = kLanes<T>;
  const Batch batch = out.batch(2);
  const int64_t rows = x.size(-2), columns = x.size(-1), strips = ceil_div(columns, kSide);
  return parallel_for(pool, batch.count() * strips, rows * kSide, [&](int64_t begin, int64_t end) {
    for_each_group(begin, end, strips, [&](int64_t slice, int64_t low, int64_t high) {
      const T* from = x.at(batch, slice);
      T* to = out.at(batch, slice);
      for (int64_t column = low * kSide; column < high * kSide; column += kSide) {
        for (int64_t row = 0; row < rows; row += kSide) {
          Vec<T> square[kSide];
          for (int i = 0; i < kSide; ++i) {  // Spare rows repeat the last.
            const T* start = from + std::min(row + i, rows - 1) * x.stride(-2);
            square[i] = load(Strided<const T>{start, x.stride(-1)} + column, columns - column);
          }
          transpose(square);
          for (int i = 0; i < kSide && column + i < columns; ++i) {
            store(to + (column + i) * rows + row, square[i], rows - row);
          }
        }
      }
    });
  });
}

// Keep in step with layout.py.
constexpr int64_t kLargestBlock = 1024;

// From `x` [..., rows, block] to a contiguous `out`. The block is the last `block_ndim` dims, whose
// offsets are worked out once.
template <class T>
int gathered(ThreadPool pool, View<T> out, View<const T> x, int block_ndim) {
  int64_t offsets[kLargestBlock] = {0}, size = 1;
  for (int dim = -1; dim >= -block_ndim; size *= x.size(dim--)) {
    for (int64_t i = size; i < size * x.size(dim); ++i) {
      offsets[i] = offsets[i - size] + x.stride(dim);
    }
  }
  const Batch batch = out.batch(block_ndim + 1);
  const int64_t rows = x.size(-block_ndim - 1), pitch = x.stride(-block_ndim - 1);
  return parallel_for(pool, batch.count() * rows, size, [&](int64_t begin, int64_t end) {
    for_each_group(begin, end, rows, [&](int64_t slice, int64_t low, int64_t high) {
      const T* from = x.at(batch, slice) + low * pitch;
      T* to = out.at(batch, slice) + low * size;
      for (int64_t row = low; row < high; ++row, from += pitch, to += size) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < size; ++i) to[i] = from[offsets[i]];
      }
    });
  });
}

}  // namespace

EXPORT int batchrules_gathered(ThreadPool pool, Tensor out, Tensor x, int64_t block_ndim) {
  return with_dtype(x, [&](auto t) { return gathered<decltype(t)>(pool, out, x, block_ndim); });
}

EXPORT int batchrules_transposed(ThreadPool pool, Tensor out, Tensor x) {
  return with_dtype(x, [&](auto t) { return transposed<decltype(t)>(pool, out, x); });
}

}  // namespace batchrules
