// Euclidean distances by a matrix product, |x|^2 - 2 x.y + |y|^2, as ATen has them for many points.
// Features are adjacent in memory, and outputs are contiguous.
#include "blocks.h"

namespace batchrules {
namespace {

// Kept in step with distance.py.
constexpr int64_t kMostFeatures = 256;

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
    for (int i = 0; i < block.count; ++i) norms[i] = dot(points[i], points[i], features);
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

// In the gradient each point is pushed away from each other one, by this much.
template <class V>
V weight_of(V grad, V dist) {
  return dist == 0 ? V{} : grad / dist;
}

// Between two rows of weights. A power of two would put them all into few sets of the cache.
template <class T>
constexpr int kPitch = kDepth + kLanes<T>;

// Zeros fill the last vector, here and below.
template <class T>
void weigh_row(T* weights, Strided<const T> grad, Strided<const T> dist, int64_t count) {
  using V = Vec<T>;
  int64_t j = 0;
  if (grad.stride == 1 && dist.stride == 1) {
    for (; j + kLanes<T> <= count; j += kLanes<T>) {
      store(weights + j, weight_of(load(grad.data + j), load(dist.data + j)));
    }
  }
  for (; j < count; j += kLanes<T>) {
    const V weight = weight_of(load(grad + j, count - j), load(dist + j, count - j));
    store(weights + j, lane_numbers<V>() < T(count - j) ? weight : V{});
  }
}

// Whether a vector of rows start side by side, as they do in a transpose.
template <class T>
bool are_adjacent(const T* const* rows, int64_t left) {
  if (left < kLanes<T>) return false;
  for (int i = 1; i < kLanes<T>; ++i) {
    if (rows[i] != rows[i - 1] + 1) return false;
  }
  return true;
}

template <class T>
void weigh_adjacent_rows(T* weights, Matrix<const T> grad, Matrix<const T> dist, int64_t count) {
  for (int64_t j = 0; j < count; j += kLanes<T>) {
    Vec<T> square[kLanes<T>];
#pragma GCC unroll 16
    for (int k = 0; k < kLanes<T>; ++k) {
      square[k] = j + k < count ? weight_of(load(&grad.row(0)[j + k]), load(&dist.row(0)[j + k]))
                                : Vec<T>{};
    }
    transpose(square);
    for (int i = 0; i < kLanes<T>; ++i) store(weights + i * kPitch<T> + j, square[i]);
  }
}

// grad and dist [..., P, R] -> out [..., P, M], the gradient of x1
template <class T>
int euclidean_backward(ThreadPool pool, View<T> out, View<const T> grad, View<const T> x1,
                       View<const T> x2, View<const T> dist) {
  using V = Vec<T>;
  const Batch batch = out.batch(2);
  const int64_t count = x2.size(-2), features = x1.size(-1);
  return for_each_block(pool, batch, x1.size(-2), x2, 1, [&](const Block<T>& block) {
    const T *points[kBlockRows], *grads[kBlockRows], *dists[kBlockRows];
    find_rows(block, batch, x1, points);
    find_rows(block, batch, grad, grads);
    find_rows(block, batch, dist, dists);
    const Matrix<const T> others{block.right, x2.stride(-2), 1};
    alignas(kVectorBytes) T weights[kBlockRows * kPitch<T>], strip[kDepth * kStripColumns<T>];
    T* results[kBlockRows];
    const T* weight_rows[kBlockRows];
    find_rows(block, batch, out, results);
    for (int i = 0; i < block.count; ++i) weight_rows[i] = weights + i * kPitch<T>;
    V totals[kBlockRows] = {};
    for (int64_t first = 0; first < count; first += kDepth) {
      const int64_t depth = std::min(kDepth, count - first);
      auto part_of = [&](const T* row, View<const T> tensor) {
        return Matrix<const T>{row, 1, tensor.stride(-1)}.from(0, first);
      };
      for (int i = 0; i < block.count;) {
        const auto own_grads = part_of(grads[i], grad), own_dists = part_of(dists[i], dist);
        if (are_adjacent(grads + i, block.count - i) && are_adjacent(dists + i, block.count - i)) {
          weigh_adjacent_rows(weights + i * kPitch<T>, own_grads, own_dists, depth);
          i += kLanes<T>;
        } else {
          weigh_row(weights + i++ * kPitch<T>, own_grads.row(0), own_dists.row(0), depth);
        }
      }
      for (int i = 0; i < block.count; ++i) {
        auto add = [&](V total, int64_t v) { return total + load(weight_rows[i] + v * kLanes<T>); };
        totals[i] += fold<V>(ceil_div(depth, kLanes<T>), add, plus);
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
