// Attention over few keys, where ATen spends its time on entering BLAS and on the ends of rows.
//
// A task is one head, and takes a strip of queries at a time. Its scores are held transposed, a row
// per key, so that the softmax runs down the lanes. Features are adjacent in memory.
//
//   query [..., L, E]   key and value [..., S, E]   mask [..., L, S]   logsumexp [..., L]
#include "call.h"
#include "exponential.h"
#include "product.h"

namespace batchrules {
namespace {

// Keys, and features. Kept in step with attention.py.
constexpr int kMost = 256;

struct Options {
  double scale;
  bool has_mask, is_causal;
};

// A strip of one head's queries, and the keys that any of them sees.
template <class T>
struct Strip {
  using V = Vec<T>;
  static constexpr int kPitch = kStripColumns<T>;

  // Calls `use(key, lane, products)` with the products of each key's row and the queries' rows.
  template <class Use>
  void pair_up(Matrix<const T> of_keys, Matrix<const T> of_queries, Use use) {
    lay_strip(of_queries.from(first, 0).transposed(), features, count, laid);
    auto key = [=](int64_t j) { return of_keys.row(j).data; };
    multiply_strip(key, keys, features, laid, count, use);
  }

  // Fills `scores` with `finish(lane, scaled and masked scores)`.
  template <class Finish>
  void score(Matrix<const T> query, Matrix<const T> key, Matrix<const T> mask, Options options,
             Finish finish) {
    if (options.has_mask) lay_strip(mask.from(first, 0).transposed(), keys, count, scores);
    const T scale = options.scale;
    pair_up(key, query, [=, scores = scores, first = first](int64_t j, int lane, V products) {
      T* at = scores + j * kPitch + lane;
      V values = products * scale;
      if (options.is_causal && j > first + lane) {
        values = lane_numbers<V>() < T(j - first - lane) ? splat(-kInfinity) : values;
      }
      store(at, finish(lane, options.has_mask ? values + load(at) : values));
    });
  }

  // Sets each query's row of `out` to the keys' rows, summed by its column of `weights`.
  template <class Finish>
  void sum_over_keys(Matrix<T> out, const T* weights, Matrix<const T> of_keys, Finish finish) {
    auto column = [=](int64_t i) { return Strided<const T>{weights + i, kPitch}; };
    for (int64_t e = 0; e < features; e += kPitch) {
      lay_strip(of_keys.from(0, e), keys, features - e, laid);
      const int64_t left = features - e;
      multiply_strip(column, count, keys, laid, left,
                     [=, to = out.from(first, e)](int64_t i, int lane, V sum) {
                       store(to.row(i).data + lane, finish(i, sum), left - lane);
                     });
    }
  }

  // Adds to each key's row of `out` the queries' rows, summed by its row of `weights`.
  // The first strip sets them.
  void add_over_queries(Matrix<T> out, const T* weights, Matrix<const T> of_queries) {
    auto row = [=](int64_t j) { return weights + j * kPitch; };
    for (int64_t e = 0; e < features; e += kPitch) {
      lay_strip(of_queries.from(first, e), count, features - e, laid);
      const int64_t left = features - e;
      multiply_strip(row, keys, count, laid, left,
                     [=, to = out.from(0, e), adds = first > 0](int64_t j, int lane, V sum) {
                       T* at = to.row(j).data + lane;
                       store(at, adds ? sum + load(at, left - lane) : sum, left - lane);
                     });
    }
  }

  static constexpr T kInfinity = std::numeric_limits<T>::infinity();
  int64_t first, count, keys, features;
  alignas(kVectorBytes) T scores[kMost * kPitch], laid[kMost * kPitch];
};

// Heads interleave in memory, so that the CPU does not foresee the rows that come next.
template <class T, class... Views>
void prefetch_rows(const Strip<T>& strip, Batch batch, int64_t head, Views... views) {
  auto fetch = [&](auto view) {
    const Matrix<const T> rows{view.at(batch, head), view.stride(-2), 1};
    const int64_t end = std::min(strip.first + strip.count, view.size(-2));
    for (int64_t i = strip.first; i < end; ++i) prefetch(rows.row(i).data, strip.features);
  };
  if (head < batch.count()) (fetch(views), ...);
}

// Calls `run(strip, head)` for each strip of each head, in the order of the queries.
template <class T, class Run>
int for_each_strip(ThreadPool pool, Batch batch, View<const T> query, View<const T> key,
                   Options options, Run run) {
  const int64_t queries = query.size(-2), keys = key.size(-2);
  const int64_t cost = queries * keys * (8 + query.size(-1)) / 8;
  return parallel_for(pool, batch.count(), cost, [&](int64_t begin, int64_t end) {
    Strip<T> strip;
    strip.features = query.size(-1);
    for (int64_t head = begin; head < end; ++head) {
      for (strip.first = 0; strip.first < queries; strip.first += strip.count) {
        strip.count = std::min<int64_t>(strip.kPitch, queries - strip.first);
        strip.keys = options.is_causal ? std::min(keys, strip.first + strip.count) : keys;
        run(strip, head);
      }
    }
  });
}

// As in ATen, a query that may see no key gets zeros, and a logsumexp of zero.
template <class T>
int attend(ThreadPool pool, View<T> out, View<T> logsumexp, View<const T> query, View<const T> key,
           View<const T> value, View<const T> mask, Options options) {
  using V = Vec<T>;
  const Batch batch = out.batch(2);
  return for_each_strip(pool, batch, query, key, options, [&](Strip<T>& strip, int64_t head) {
    auto of = [&](auto view) { return matrix_of(view, batch, head); };
    prefetch_rows(strip, batch, head + 1, query, key, value, out);
    strip.score(of(query), of(key), of(mask), options, [](int, V scores) { return scores; });
    alignas(kVectorBytes) T peaks[strip.kPitch], totals[strip.kPitch], shares[strip.kPitch];
    for (int lane = 0; lane < strip.count; lane += kLanes<T>) {
      T* scores = strip.scores + lane;
      V peak = splat(-strip.kInfinity);
      for (int64_t j = 0; j < strip.keys; ++j) {
        const V next = load(scores + j * strip.kPitch);
        peak = next > peak ? next : peak;
      }
      peak = peak == -strip.kInfinity ? V{} : peak;
      V total{};
      for (int64_t j = 0; j < strip.keys; ++j) {
        const V weight = probability(load(scores + j * strip.kPitch) - peak);
        store(scores + j * strip.kPitch, weight);
        total += weight;
      }
      total = total == 0 ? splat(T(1)) : total;
      store(peaks + lane, peak), store(totals + lane, total), store(shares + lane, 1 / total);
    }
    const Strided<T> logarithms{logsumexp.at(batch, head), logsumexp.stride(-1)};
    for (int i = 0; i < strip.count; ++i) {
      logarithms[strip.first + i] = peaks[i] + std::log(totals[i]);
    }
    strip.sum_over_keys(of(out), strip.scores, of(value),
                        [&](int64_t i, V sum) { return sum * shares[i]; });
  });
}

// The three `gradients` are those of the query, the key and the value.
template <class T>
int attend_backward(ThreadPool pool, const Tensor* gradients, View<const T> grad, View<const T> out,
                    View<const T> logsumexp, View<const T> query, View<const T> key,
                    View<const T> value, View<const T> mask, Options options) {
  using V = Vec<T>;
  const View<T> of_query = gradients[0], of_key = gradients[1], of_value = gradients[2];
  const Batch batch = of_query.batch(2);
  return for_each_strip(pool, batch, query, key, options, [&](Strip<T>& strip, int64_t head) {
    auto of = [&](auto view) { return matrix_of(view, batch, head); };
    prefetch_rows(strip, batch, head + 1, query, key, value, grad, out, of_query, of_key, of_value);
    const Matrix<T> keys = of(of_key), values = of(of_value);
    const Matrix<const T> grads = of(grad), outs = of(out);
    for (int64_t j = strip.keys; j < key.size(-2) && strip.first == 0; ++j) {
      for (int64_t e = 0; e < strip.features; e += kLanes<T>) {
        store(&keys.row(j)[e], V{}, strip.features - e);
        store(&values.row(j)[e], V{}, strip.features - e);
      }
    }
    const Strided<const T> given{logsumexp.at(batch, head), logsumexp.stride(-1)};
    alignas(kVectorBytes) T logarithms[strip.kPitch] = {}, means[strip.kPitch] = {};
    for (int64_t i = strip.first; i < strip.first + strip.count; ++i) {
      logarithms[i - strip.first] = given[i];
      means[i - strip.first] = dot(grads.row(i).data, outs.row(i).data, strip.features);
    }
    strip.score(of(query), of(key), of(mask), options,
                [&](int lane, V scores) { return probability(scores - load(logarithms + lane)); });
    strip.add_over_queries(values, strip.scores, grads);
    const T scale = options.scale;
    strip.pair_up(of(value), grads, [&, scale](int64_t j, int lane, V products) {
      T* at = strip.scores + j * strip.kPitch + lane;
      store(at, load(at) * (products - load(means + lane)) * scale);
    });
    strip.add_over_queries(keys, strip.scores, of(query));
    strip.sum_over_keys(of(of_query), strip.scores, of(key), [](int64_t, V sum) { return sum; });
  });
}

}  // namespace

// Without `has_mask`, the mask is any tensor with the same leading dims.
EXPORT int batchrules_attention(ThreadPool pool, Tensor out, Tensor logsumexp, Tensor query,
                                Tensor key, Tensor value, Tensor mask, int64_t has_mask,
                                int64_t is_causal, double scale) {
  return with_dtype(out, [&](auto t) {
    return attend<decltype(t)>(pool, out, logsumexp, query, key, value, mask,
                               {scale, has_mask != 0, is_causal != 0});
  });
}

EXPORT int batchrules_attention_backward(ThreadPool pool, const Tensor* gradients, Tensor grad,
                                         Tensor out, Tensor logsumexp, Tensor query, Tensor key,
                                         Tensor value, Tensor mask, int64_t has_mask,
                                         int64_t is_causal, double scale) {
  return with_dtype(out, [&](auto t) {
    return attend_backward<decltype(t)>(pool, gradients, grad, out, logsumexp, query, key, value,
                                        mask, {scale, has_mask != 0, is_causal != 0});
  });
}

}  // namespace batchrules
