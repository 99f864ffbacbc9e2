// Elementwise functions that ATen computes slowly, or one element at a time.
#include "call.h"
#include "exponential.h"

namespace batchrules {
namespace {

// mish(x) = x tanh(log(1 + e^x)). With n = (1 + e^x)^2 - 1, the tanh is n / (n + 2). Each side of
// zero has the form of it that keeps its digits, and that survives an infinite n.
template <class V>
struct Damping {
  explicit Damping(V x) : grown(exp(x)) {
    const V n = grown * (grown + 2);
    shortfall = 2 / (n + 2);
    value = x > 0 ? 1 - shortfall : n * shortfall / 2;
  }

  V slope(V x) const {
    const V share = 1 / (1 + grown);
    return (x > 0 ? 1 - share : grown * share) * shortfall * (1 + value);
  }

  V grown, shortfall, value;
};

// Calls `vector(first element, elements left)` for each vector of a flat `out`, and stores that.
template <class T, class Vector>
int fill(ThreadPool pool, View<T> out, Vector vector) {
  const int64_t size = out.size(-1);
  T* results = out.at(out.batch(1), 0);
  auto run = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    for (int64_t i = begin * kLanes<T>; i < end * kLanes<T>; i += kLanes<T>) {
      store(results + i, vector(i, size - i), size - i);
    }
  };
  return parallel_for(pool, ceil_div(size, kLanes<T>), kLanes<T>, run);
}

template <class T>
const T* start_of(View<const T> flat) {
  return flat.at(flat.batch(1), 0);
}

template <class Function>
int map(ThreadPool pool, Tensor out, Tensor x, Function function) {
  return with_dtype(x, [&](auto t) {
    using T = decltype(t);
    return fill<T>(pool, out, [=, values = start_of<T>(x)](int64_t i, int64_t left) {
      return function(load(values + i, left));
    });
  });
}

// All are [..., length], and contiguous but for the weight, whose leading dims broadcast.
template <class T>
int prelu_backward(ThreadPool pool, View<T> of_x, View<T> of_weight, View<const T> grad,
                   View<const T> x, View<const T> weight) {
  const Batch batch = x.batch(1);
  const int64_t length = x.size(-1);
  return parallel_for(pool, batch.count(), length, [&](int64_t begin, int64_t end) {
    const T *grads = start_of(grad), *values = start_of(x);
    T *x_grads = of_x.at(batch, 0), *weight_grads = of_weight.at(batch, 0);
    for (int64_t row = begin; row < end; ++row) {
      const Strided<const T> slopes{weight.at(batch, row), weight.stride(-1)};
      for (int64_t j = 0; j < length; j += kLanes<T>) {
        const int64_t i = row * length + j, n = length - j;
        const Vec<T> given = load(grads + i, n), value = load(values + i, n);
        store(x_grads + i, value > 0 ? given : load(slopes + j, n) * given, n);
        store(weight_grads + i, value > 0 ? Vec<T>{} : value * given, n);
      }
    }
  });
}

}  // namespace

EXPORT int batchrules_prelu_backward(ThreadPool pool, Tensor of_x, Tensor of_weight, Tensor grad,
                                     Tensor x, Tensor weight) {
  return with_dtype(x, [&](auto t) {
    return prelu_backward<decltype(t)>(pool, of_x, of_weight, grad, x, weight);
  });
}

EXPORT int batchrules_exp(ThreadPool pool, Tensor out, Tensor x) {
  return map(pool, out, x, [](auto value) { return exp(value); });
}

EXPORT int batchrules_tanh(ThreadPool pool, Tensor out, Tensor x) {
  return map(pool, out, x, [](auto value) { return tanh(value); });
}

EXPORT int batchrules_mish(ThreadPool pool, Tensor out, Tensor x) {
  return map(pool, out, x, [](auto value) { return value * Damping(value).value; });
}

EXPORT int batchrules_mish_backward(ThreadPool pool, Tensor out, Tensor grad, Tensor x) {
  return with_dtype(x, [&](auto t) {
    using T = decltype(t);
    const T *grads = start_of<T>(grad), *values = start_of<T>(x);
    return fill<T>(pool, out, [=](int64_t i, int64_t left) {
      const Vec<T> value = load(values + i, left);
      const Damping damping(value);
      return load(grads + i, left) * muladd(value, damping.slope(value), damping.value);
    });
  });
}

}  // namespace batchrules
