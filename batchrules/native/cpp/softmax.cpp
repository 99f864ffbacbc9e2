// softmax, log_softmax and their gradients, on rows that are shorter than a vector. Each lane
// takes a row. All tensors are [rows, width], and contiguous.
#include "call.h"
#include "exponential.h"

namespace batchrules {
namespace {

// A vector for each column of as many rows as there are lanes.
template <class T>
class Columns {
 public:
  // Spare lanes repeat the last row.
  Columns(View<const T> rows, int64_t first)
      : width_(rows.size(-1)), start_(first * width_), count_(rows.size(-2) - first) {
    const T* values = rows.at({}, 0) + start_;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<T>; ++i) {
      columns_[i] = load_few(values + std::min<int64_t>(i, count_ - 1) * width_, width_);
    }
    transpose(columns_);
  }

  Vec<T>& operator[](int i) { return columns_[i]; }

  template <class Run>
  void each(Run run) {
    for (int i = 0; i < width_; ++i) run(i);
  }

  void write(View<T> out) {
    transpose(columns_);
    T* results = out.at({}, 0) + start_;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<T>; ++i) {
      if (i < count_) store_few(results + i * width_, columns_[i], width_);
    }
  }

 private:
  int64_t width_, start_, count_;
  Vec<T> columns_[kLanes<T>];
};

// Masked scores are common, and a CPU is slow to find that their exponential rounds to zero.
template <class V>
V exp_of_score(V x) {
  using Limits = std::numeric_limits<Scalar<V>>;
  constexpr Scalar<V> kVanishes = (Limits::min_exponent - Limits::digits - 1) * 0.6932;
  const Mask<V> counts = ~(x < kVanishes);
  return V(Mask<V>(exp(V(Mask<V>(x) & counts))) & counts);
}

// Calls `run(first row)` for each vector of rows.
template <class T, class Run>
int over_rows(ThreadPool pool, View<T> out, Run run) {
  auto run_all = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    for (int64_t i = begin; i < end; ++i) run(i * kLanes<T>);
  };
  return parallel_for(pool, ceil_div(out.size(-2), kLanes<T>), kLanes<T> * kLanes<T>, run_all);
}

template <class T>
int forward(ThreadPool pool, View<T> out, View<const T> scores, bool is_log) {
  return over_rows(pool, out, [=](int64_t first) {
    Columns<T> x(scores, first);
    Vec<T> peak = x[0], total{};
    // A NaN that the peak misses still reaches the total.
    x.each([&](int i) { peak = x[i] > peak ? x[i] : peak; });
    if (is_log) {
      x.each([&](int i) { total += probability(x[i] -= peak); });
      for (int lane = 0; lane < kLanes<T>; ++lane) total[lane] = std::log(total[lane]);
      x.each([&](int i) { x[i] -= total; });
    } else {
      x.each([&](int i) { total += x[i] = exp_of_score(x[i] - peak); });
      x.each([&, scale = 1 / total](int i) { x[i] *= scale; });
    }
    x.write(out);
  });
}

template <class T>
int backward(ThreadPool pool, View<T> out, View<const T> grads, View<const T> results,
             bool is_log) {
  return over_rows(pool, out, [=](int64_t first) {
    Columns<T> grad(grads, first), y(results, first);
    Vec<T> total{};
    if (is_log) {
      grad.each([&](int i) { total += grad[i]; });
      grad.each([&](int i) { grad[i] -= exp_of_score(y[i]) * total; });
    } else {
      grad.each([&](int i) { total += grad[i] * y[i]; });
      grad.each([&](int i) { grad[i] = (grad[i] - total) * y[i]; });
    }
    grad.write(out);
  });
}

}  // namespace

EXPORT int batchrules_softmax(ThreadPool pool, Tensor out, Tensor x, int64_t is_log) {
  return with_dtype(x, [&](auto t) { return forward<decltype(t)>(pool, out, x, is_log); });
}

EXPORT int batchrules_softmax_backward(ThreadPool pool, Tensor out, Tensor grad, Tensor result,
                                       int64_t is_log) {
  return with_dtype(
      out, [&](auto t) { return backward<decltype(t)>(pool, out, grad, result, is_log); });
}

}  // namespace batchrules
