// The gradient of affine_grid: the cotangent, summed over the pixels with their positions.
#include "call.h"
#include "simd.h"

namespace batchrules {
namespace {

// Where the pixels along one axis lie between -1 and 1.
template <class T>
struct Positions {
  Positions(int64_t size, bool align_corners)
      : middle(T(size - 1) / 2), step(size > 1 ? T(2) / (size - align_corners) : 0) {}

  template <class V>
  V operator()(V pixel) const {
    return (pixel - middle) * step;
  }

  T middle, step;
};

// grad [..., (depth,) height, width, D], dense in its last two dims -> out [..., D, D + 1]
template <class T, int D>
int theta_gradient(ThreadPool pool, View<T> out, View<const T> grad, bool align_corners) {
  using V = Vec<T>;
  const Batch batch = out.batch(2);
  const int64_t width = grad.size(-2), height = grad.size(-3), depth = D == 3 ? grad.size(-4) : 1;
  const int64_t row_stride = grad.stride(-3), plane_stride = D == 3 ? grad.stride(-4) : 0;
  const Positions<T> x(width, align_corners), y(height, align_corners), z(depth, align_corners);
  // D vectors hold the coordinates of a vector of pixels. These say which each lane has.
  V pixels[D], axes[D];
  for (int i = 0; i < D * kLanes<T>; ++i) {
    pixels[i / kLanes<T>][i % kLanes<T>] = i / D;
    axes[i / kLanes<T>][i % kLanes<T>] = i % D;
  }
  auto run = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    for (int64_t slice = begin; slice < end; ++slice) {
      const T* grads = grad.at(batch, slice);
      V totals[D + 1][D] = {};
      for (int64_t first = 0; first < width; first += kLanes<T>) {
        for (int v = 0; v < D; ++v) {
          const int64_t column = first * D + v * kLanes<T>, left = width * D - column;
          for (int64_t k = 0; k < depth && left > 0; ++k) {
            V plain{}, by_y{};
            T row = 0;
            for (int64_t i = 0; i < height; ++i, ++row) {
              const V g = load(grads + k * plane_stride + i * row_stride + column, left);
              plain += g;
              by_y = muladd(g, splat(y(row)), by_y);
            }
            totals[0][v] += plain * x(pixels[v] + T(first));
            totals[1][v] += by_y;
            if (D == 3) totals[2][v] += plain * z(T(k));
            totals[D][v] += plain;
          }
        }
      }
      T* result = out.at(batch, 0) + slice * D * (D + 1);
      for (int axis = 0; axis < D; ++axis) {
        for (const auto& total : totals) {
          V own{};
          for (int v = 0; v < D; ++v) own += axes[v] == T(axis) ? total[v] : V{};
          *result++ = reduce(own, plus);
        }
      }
    }
  };
  return parallel_for(pool, batch.count(), depth * height * width, run);
}

}  // namespace

EXPORT int batchrules_affine_grid_backward(ThreadPool pool, Tensor out, Tensor grad,
                                           int64_t align_corners) {
  return with_dtype(out, [&](auto t) {
    using T = decltype(t);
    return View<T>(grad).size(-1) == 2 ? theta_gradient<T, 2>(pool, out, grad, align_corners)
                                       : theta_gradient<T, 3>(pool, out, grad, align_corners);
  });
}

}  // namespace batchrules
