// Euclidean distances by a matrix product, |x|^2 - 2 x.y + |y|^2, as ATen has them for many points.
// Features are adjacent in memory, and outputs are contiguous.
#include "blocks.h"

namespace batchrules {
namespace {

// Kept in step with distance.py.
constexpr int64_t kMostFeatures = 512;

// x1 [..., P, M], x2 [..., R, M] -> out [..., P, R]
template <class T>
int euclidean(ThreadPool pool, View<T> out, View<const T> x1, View<const T> x2) {
  using V = Vec<T>;
  const Batch batch = out.batch(2);
  const int64_t columns = x2.size(-2), features = x1.size(-1);
  return for_each_block(pool, batch, x1.size(-2), x2, 1, [&](const Block<T>& block) {
    const T* points[kBlockRows];
    T norms[kBlockRows];
    find_rows(block, batch, x1, points);
    for (int i = 0; i < block.count; ++i) {
      V total{};
      for (int64_t k = 0; k < features; k += kLanes<T>) {
        const V x = load(points[i] + k, features - k);
        total = muladd(x, x, total);
      }
      norms[i] = reduce(total, plus);
    }
    const Matrix<const T> others{block.right, 1, x2.stride(-2)};
    alignas(kVectorBytes) T strip[kMostFeatures * kStripColumns<T>], more_norms[kStripColumns<T>];
    for (int64_t j = 0; j < columns; j += kStripColumns<T>) {
      lay_strip(others.from(0, j), features, columns - j, strip);
      for (int lane = 0; lane < kStripColumns<T>; lane += kLanes<T>) {
        auto add = [&](V total, int64_t k) {
          const V y = load(strip + k * kStripColumns<T> + lane);
          return muladd(y, y, total);
        };
        store(more_norms + lane, fold<V>(features, add, plus));
      }
      T* results = out.at(batch, 0) + block.first * columns + j;
      auto finish = [&, results, columns, left = columns - j](int64_t i, int lane, V product) {
        const V square = muladd(product, splat(T(-2)), splat(norms[i])) + load(more_norms + lane);
        store(results + i * columns + lane, sqrt(square < 0 ? V{} : square), left - lane);
      };
      multiply_strip(Rows<const T>{points, 0}, block.count, features, strip, columns - j, finish);
    }
  });
}

// grad and dist [..., P, R] -> out [..., P, M], the gradient of x1. Each point is pushed away from
// each other one, by a weight of grad / dist.
template <class T>
int euclidean_backward(ThreadPool pool, View<T> out, View<const T> grad, View<const T> x1,
                       View<const T> x2, View<const T> dist) {
  using V = Vec<T>;
  constexpr int kPitch = kDepth + kLanes<T>;
  const Batch batch = out.batch(2);
  const int64_t count = x2.size(-2), features = x1.size(-1);
  return for_each_block(pool, batch, x1.size(-2), x2, 1, [&](const Block<T>& block) {
    const T *points[kBlockRows], *grads[kBlockRows], *dists[kBlockRows];
    find_rows(block, batch, x1, points);
    find_rows(block, batch, grad, grads);
    find_rows(block, batch, dist, dists);
    const Matrix<const T> others{block.right, x2.stride(-2), 1};
    alignas(kVectorBytes) T weights[kBlockRows * kPitch], strip[kDepth * kStripColumns<T>];
    T* results[kBlockRows];
    const T* weight_rows[kBlockRows];
    find_rows(block, batch, out, results);
    for (int i = 0; i < block.count; ++i) weight_rows[i] = weights + i * kPitch;
    V totals[kBlockRows] = {};
    for (int64_t first = 0; first < count; first += kDepth) {
      const int64_t depth = std::min(kDepth, count - first);
      for (int i = 0; i < block.count; ++i) {
        const auto own_grads = Strided<const T>{grads[i], grad.stride(-1)} + first;
        const auto own_dists = Strided<const T>{dists[i], dist.stride(-1)} + first;
        V total{};
        auto weigh = [&](int64_t j, V g, V d) {
          const V weight = d == 0 ? V{} : g / d;
          store(weights + i * kPitch + j, weight);
          total += weight;
        };
        int64_t j = 0;
        if (own_grads.stride == 1 && own_dists.stride == 1) {
          for (; j + kLanes<T> <= depth; j += kLanes<T>) {
            weigh(j, load(own_grads.data + j), load(own_dists.data + j));
          }
        }
        for (; j < depth; j += kLanes<T>) {
          const auto is_there = lane_numbers<V>() < T(depth - j);
          weigh(j, load(own_grads + j, depth - j), is_there ? load(own_dists + j, depth - j) : V{});
        }
        totals[i] += total;
      }
      for (int64_t k = 0; k < features; k += kStripColumns<T>) {
        lay_strip(others.from(first, k), depth, features - k, strip);
        add_strip_product<T>({results, k, first == 0}, {weight_rows, 0}, block.count, depth, strip,
                             features - k);
      }
    }
    for (int i = 0; i < block.count; ++i) {
      const V total = splat(reduce(totals[i], plus));
      for (int64_t k = 0; k < features; k += kLanes<T>) {
        T* result = results[i] + k;
        const int64_t n = features - k;
        store(result, load(points[i] + k, n) * total - load(result, n), n);
      }
    }
  });
}

}  // namespace

EXPORT int batchrules_euclidean(ThreadPool pool, Tensor out, Tensor x1, Tensor x2) {
  return with_dtype(out, [&](auto t) { return euclidean<decltype(t)>(pool, out, x1, x2); });
}

EXPORT int batchrules_euclidean_backward(ThreadPool pool, Tensor out, Tensor grad, Tensor x1,
                                         Tensor x2, Tensor dist) {
  return with_dtype(
      out, [&](auto t) { return euclidean_backward<decltype(t)>(pool, out, grad, x1, x2, dist); });
}

}  // namespace batchrules
