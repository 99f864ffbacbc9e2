// Average pooling over blocks that do not overlap, and its transpose. Both images are contiguous,
// [planes, rows, columns], and the large one is made of whole blocks.
#include "call.h"
#include "simd.h"

namespace batchrules {
namespace {

// Calls `run(row of the small image, first row of its blocks)`.
template <class Small, class Large, class Run>
int for_each_row(ThreadPool pool, View<Small> small, View<Large> large, Run run) {
  const int64_t columns = small.size(-1), step = large.size(-2) / small.size(-2) * large.size(-1);
  Small* const pixels = small.at(small.batch(2), 0);
  Large* const blocks = large.at(large.batch(2), 0);
  auto run_rows = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    for (int64_t i = begin; i < end; ++i) run(pixels + i * columns, blocks + i * step);
  };
  return parallel_for(pool, small.size(-3) * small.size(-2), step, run_rows);
}

// Each block is summed in ATen's order.
template <class T>
int average(ThreadPool pool, View<T> out, View<const T> image, T divisor) {
  const int64_t columns = out.size(-1), pitch = image.size(-1);
  const int64_t height = image.size(-2) / out.size(-2), width = pitch / columns;
  if (width != 2) {
    return for_each_row(pool, out, image, [=](T* to, const T* from) {
      for (int64_t j = 0; j < columns; ++j, from += width) {
        T sum = 0;
        for (int64_t i = 0; i < height; ++i) {
          sum = std::accumulate(from + i * pitch, from + i * pitch + width, sum);
        }
        to[j] = sum / divisor;
      }
    });
  }
  return for_each_row(pool, out, image, [=](T* to, const T* from) {
    for (int64_t j = 0; j < columns; j += kLanes<T>) {
      Vec<T> sum{};
      for (int64_t i = 0; i < height; ++i) {
        const auto [even, odd] = load_pairs(from + i * pitch + 2 * j, pitch - 2 * j);
        sum = sum + even + odd;
      }
      store(to + j, sum / divisor, columns - j);
    }
  });
}

constexpr int each_twice(int lane) { return lane / 2; }

template <class T>
int spread(ThreadPool pool, View<T> out, View<const T> grad, T divisor) {
  const int64_t columns = grad.size(-1), pitch = out.size(-1);
  const int64_t height = out.size(-2) / grad.size(-2), width = pitch / columns;
  auto fill = [=](T* to, Vec<T> shares, int64_t left) {
    for (int64_t i = 0; i < height; ++i) store(to + i * pitch, shares, left);
  };
  return for_each_row(pool, grad, out, [=](const T* from, T* to) {
    if (width == 2) {
      for (int64_t j = 0; j < pitch; j += kLanes<T>) {
        const Vec<T> shares = load(from + j / 2, columns - j / 2) / divisor;
        fill(to + j, shuffle<each_twice>(shares, shares), pitch - j);
      }
      return;
    }
    for (int64_t j = 0; j < columns; ++j) {
      const Vec<T> share = splat(from[j] / divisor);
      for (int64_t k = 0; k < width; k += kLanes<T>) fill(to + j * width + k, share, width - k);
    }
  });
}

}  // namespace

EXPORT int batchrules_average_blocks(ThreadPool pool, Tensor out, Tensor image, int64_t divisor) {
  return with_dtype(out, [&](auto t) { return average<decltype(t)>(pool, out, image, divisor); });
}

EXPORT int batchrules_spread_blocks(ThreadPool pool, Tensor out, Tensor grad, int64_t divisor) {
  return with_dtype(out, [&](auto t) { return spread<decltype(t)>(pool, out, grad, divisor); });
}

}  // namespace batchrules
