// Scattering whole rows within each slice. ATen sorts the indices first, to share the work among
// threads. Here each slice is a task.
#include "call.h"
#include "simd.h"

namespace batchrules {
namespace {

// As `REDUCTIONS` in rows.py.
enum class Reduction : int64_t { kSum, kMax, kMin };

template <class V>
V combine(Reduction reduction, V a, V b) {
  if (reduction == Reduction::kSum) return a + b;
  const auto b_wins = reduction == Reduction::kMax ? b > a : b < a;
  return (b_wins | (b != b)) ? b : a;
}

// index [..., N], source [..., N, W] with dense rows -> into a contiguous out [..., R, W].
// A row number that is out of range is skipped.
template <class T>
int scatter_rows(ThreadPool pool, View<T> out, View<const int64_t> index, View<const T> source,
                 Reduction reduction, bool includes_self) {
  const Batch batch = out.batch(2);
  const int64_t rows = out.size(-2), width = out.size(-1), count = index.size(-1);
  auto run = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    for (int64_t slice = begin; slice < end; ++slice) {
      T* results = out.at(batch, slice);
      const T* values = source.at(batch, slice);
      const Strided<const int64_t> numbers{index.at(batch, slice), index.stride(-1)};
      auto for_each_row = [&](auto update) {
        for (int64_t i = 0; i < count; ++i) {
          if (numbers[i] < 0 || numbers[i] >= rows) continue;
          T* to = results + numbers[i] * width;
          const T* from = values + i * source.stride(-2);
          int64_t j = 0;
          for (; j + kLanes<T> <= width; j += kLanes<T>) {
            store(to + j, update(load(to + j), load(from + j)));
          }
          for (; j < width; ++j) to[j] = update(splat(to[j]), splat(from[j]))[0];
        }
      };
      if (!includes_self) {
        constexpr T kInfinity = std::numeric_limits<T>::infinity();
        const T least = reduction == Reduction::kMax ? -kInfinity : kInfinity;
        const Vec<T> neutral = splat(reduction == Reduction::kSum ? 0 : least);
        for_each_row([&](Vec<T>, Vec<T>) { return neutral; });
      }
      for_each_row([&](Vec<T> a, Vec<T> b) { return combine(reduction, a, b); });
    }
  };
  return parallel_for(pool, batch.count(), 1 + count * width / 2, run);
}

}  // namespace

EXPORT int batchrules_scatter_rows(ThreadPool pool, Tensor out, Tensor index, Tensor source,
                                   Reduction reduction, int64_t includes_self) {
  return with_dtype(out, [&](auto t) {
    return scatter_rows<decltype(t)>(pool, out, index, source, reduction, includes_self);
  });
}

}  // namespace batchrules
