// searchsorted among few edges, where ATen spends its time on branches that it cannot foresee.
#include "call.h"
#include "simd.h"

namespace batchrules {
namespace {

// Counts the edges that each value lies beyond. As in ATen, NaN lies beyond them all.
template <class T, bool Right>
void count_edges(int64_t* out, const T* x, int64_t size, Strided<const T> edges, int64_t count) {
  using V = Vec<T>;
  for (int64_t i = 0; i < size; i += kLanes<T>) {
    const V values = load(x + i, size - i);
    V places = splat(T(count));
    for (int64_t e = 0; e < count; ++e) {
      const V edge = splat(edges[e]);
      places = (Right ? edge > values : edge >= values) ? places - 1 : places;
    }
    const auto whole = __builtin_convertvector(places, Vec<int32_t, kLanes<T>>);
    if (size - i >= kLanes<T>) {
      for (int lane = 0; lane < kLanes<T>; ++lane) out[i + lane] = whole[lane];
    } else {
      for (int lane = 0; lane < size - i; ++lane) out[i + lane] = whole[lane];
    }
  }
}

}  // namespace

// Sorted edges [..., E] and dense rows x [..., N] -> out [..., N]
EXPORT int batchrules_searchsorted(ThreadPool pool, Tensor out, Tensor edges, Tensor x,
                                   int64_t right) {
  return with_dtype(x, [&](auto t) {
    using T = decltype(t);
    constexpr int64_t kPart = 1 << 12;
    const View<int64_t> places(out);
    const View<const T> sorted(edges), values(x);
    const Batch batch = places.batch(1);
    const int64_t size = places.size(-1), parts = ceil_div(size, kPart);
    const auto count = right ? count_edges<T, true> : count_edges<T, false>;
    auto run = [&](int64_t begin, int64_t end) {
      for_each_group(begin, end, parts, [&](int64_t slice, int64_t low, int64_t high) {
        const int64_t first = low * kPart;
        count(places.at(batch, slice) + first, values.at(batch, slice) + first,
              std::min(high * kPart, size) - first, {sorted.at(batch, slice), sorted.stride(-1)},
              sorted.size(-1));
      });
    };
    return parallel_for(pool, batch.count() * parts, std::min(size, kPart), run);
  });
}

}  // namespace batchrules
