// Adding into a view whose elements overlap, such as the windows that `unfold` makes.
#include "call.h"
#include "simd.h"

namespace batchrules {
namespace {

// ATen's loops start anew at the end of the last dim, which in a window is a few elements long.
// Here a table of offsets spans as many of the last dims as fit, the outermost of them in part.
template <class T>
class Walk {
 public:
  Walk(View<T> to, View<const T> from, int ndim) : to_(to), from_(from) {
    if (to.size(-1) >= kLongRun) return;
    do {
      const int dim = -++tabled_;
      inner_ *= part_;
      part_ = std::min(to.size(dim), kTable / inner_);
      for (int64_t i = inner_; i < inner_ * part_; ++i) {
        to_offsets_[i] = to_offsets_[i - inner_] + to.stride(dim);
        from_offsets_[i] = from_offsets_[i - inner_] + from.stride(dim);
      }
    } while (tabled_ < ndim && part_ == to.size(-tabled_));
  }

  // Adds the dims from `dim` on, which is negative.
  [[gnu::noinline]] void add(T* to, const T* from, int dim) const {
    const int64_t size = to_.size(dim), to_step = to_.stride(dim), from_step = from_.stride(dim);
    if (dim == -tabled_) {
      for (int64_t first = 0; first < size; first += part_) {
        T* sums = to + first * to_step;
        const T* terms = from + first * from_step;
        const int64_t count = std::min(part_, size - first) * inner_;
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; ++i) sums[to_offsets_[i]] += terms[from_offsets_[i]];
      }
      return;
    }
    if (dim < -1) {
      for (int64_t i = 0; i < size; ++i) add(to + i * to_step, from + i * from_step, dim + 1);
      return;
    }
    int64_t i = 0;
    if (to_step == 1 && from_step == 1) {
      for (; i + kLanes<T> <= size; i += kLanes<T>) store(to + i, load(to + i) + load(from + i));
    }
    for (; i < size; ++i) to[i * to_step] += from[i * from_step];
  }

 private:
  static constexpr int64_t kTable = 512, kLongRun = 24;

  View<T> to_;
  View<const T> from_;
  int tabled_ = 0;
  // The table has `part_` entries of its outermost dim, with `inner_` elements each.
  int64_t part_ = 1, inner_ = 1, to_offsets_[kTable] = {}, from_offsets_[kTable] = {};
};

// Both have one shape. The slices along its first dim do not overlap, and each is a task.
template <class T>
int add_windows(ThreadPool pool, View<T> to, View<const T> from) {
  const int ndim = to.batch(0).ndim - 1;
  const Batch batch = to.batch(ndim);
  const Walk<T> walk(to, from, ndim);
  const int64_t cost = to.batch(0).count() / batch.count();
  return parallel_for(pool, batch.count(), cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) walk.add(to.at(batch, i), from.at(batch, i), -ndim);
  });
}

}  // namespace

EXPORT int batchrules_add_windows(ThreadPool pool, Tensor to, Tensor from) {
  return with_dtype(to, [&](auto t) { return add_windows<decltype(t)>(pool, to, from); });
}

}  // namespace batchrules
