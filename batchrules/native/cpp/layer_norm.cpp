// The three gradients of layer_norm, for each slice, in one pass over its rows.
#include "product.h"

namespace batchrules {
namespace {

// grad and x [..., rows, width], with dense rows; mean and rstd [..., rows]; weight [..., width].
// `results` are the gradients of x, the weight and the bias. The first is empty if not wanted.
template <class T>
int backward(ThreadPool pool, const Tensor* results, View<const T> grad, View<const T> x,
             View<const T> mean, View<const T> rstd, View<const T> weight) {
  using V = Vec<T>;
  const View<T> of_x = results[0], of_weight = results[1], of_bias = results[2];
  const Batch batch = of_weight.batch(1);
  const int64_t rows = x.size(-2), width = x.size(-1);
  auto run = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    for (int64_t slice = begin; slice < end; ++slice) {
      const auto grads = matrix_of(grad, batch, slice), inputs = matrix_of(x, batch, slice);
      const Strided<const T> means{mean.at(batch, slice), mean.stride(-1)};
      const Strided<const T> scales{rstd.at(batch, slice), rstd.stride(-1)};
      const T* weights = weight.at(batch, slice);
      T *weight_sums = of_weight.at(batch, slice), *bias_sums = of_bias.at(batch, slice);
      T* out = of_x.size(-1) ? of_x.at(batch, slice) : nullptr;
      std::fill_n(weight_sums, width, 0), std::fill_n(bias_sums, width, 0);
      for (int64_t i = 0; i < rows; ++i) {
        const T *given = grads.row(i).data, *input = inputs.row(i).data;
        const T centre = means[i], scale = scales[i];
        auto standard = [=](int64_t j) {
          const V value = (load(input + j, width - j) - centre) * scale;
          return width - j >= kLanes<T> ? value : lane_numbers<V>() < T(width - j) ? value : V{};
        };
        V total{}, moment{};
        for (int64_t j = 0; j < width; j += kLanes<T>) {
          const int64_t n = width - j;
          const V slope = load(given + j, n), normal = standard(j);
          const V weighted = slope * load(weights + j, n);
          total += weighted, moment = muladd(weighted, normal, moment);
          store(weight_sums + j, muladd(slope, normal, load(weight_sums + j, n)), n);
          store(bias_sums + j, slope + load(bias_sums + j, n), n);
        }
        if (!out) continue;
        const T shift = reduce(total, plus) / width, tilt = reduce(moment, plus) / width;
        for (int64_t j = 0; j < width; j += kLanes<T>) {
          const int64_t n = width - j;
          const V weighted = load(given + j, n) * load(weights + j, n);
          store(out + i * width + j, (weighted - shift - standard(j) * tilt) * scale, n);
        }
      }
    }
  };
  return parallel_for(pool, batch.count(), rows * width, run);
}

}  // namespace

EXPORT int batchrules_layer_norm_backward(ThreadPool pool, const Tensor* results, Tensor grad,
                                          Tensor x, Tensor mean, Tensor rstd, Tensor weight) {
  return with_dtype(
      x, [&](auto t) { return backward<decltype(t)>(pool, results, grad, x, mean, rstd, weight); });
}

}  // namespace batchrules
