// cdist and pdist. Features are adjacent in memory, and outputs are contiguous.
#include "call.h"
#include "panel.h"

namespace batchrules {
namespace {

// x1 [..., P, M], x2 [..., R, M] -> out [..., P, R]
template <class T>
int cdist(ThreadPool pool, View<T> out, View<const T> x1, View<const T> x2, double p) {
  int64_t row_stride = out.stride(-2), column_stride = 1;
  if (x2.size(-2) < std::min<int64_t>(x1.size(-2), kLanes<T>)) {  // Too few to fill a vector.
    std::swap(x1, x2);
    std::swap(row_stride, column_stride);
  }
  const Batch batch = out.batch(2);
  const int64_t slices = batch.count(), rows = x1.size(-2), features = x1.size(-1);
  const int64_t uses = slices * rows / x2.batch(2).count();
  const PanelPlan<T> plan(Result::kDistances, x2.size(-2), features, uses);

  // The panel changes slowest, so a shared x2 is laid out once for all slices.
  const int64_t tasks = plan.panels() * slices * rows;
  return parallel_for(pool, tasks, plan.count(0) * features, [&](int64_t begin, int64_t end) {
    plan.with_panel(p, /*max_skips_nan=*/true, [&](Panel<T>& panel) {
      for_each_group(begin, end, rows, [&](int64_t group, int64_t first_row, int64_t end_row) {
        const int64_t slice = group % slices;
        const int64_t column = plan.begin(group / slices), count = plan.count(group / slices);
        panel.take(x2.at(batch, slice) + column * x2.stride(-2), x2.stride(-2), count);
        const T* points = x1.at(batch, slice);
        T* dists = out.at(batch, slice) + column * column_stride;
        for (int64_t i = first_row; i < end_row; ++i) {
          panel.distances(points + i * x1.stride(-2), 0, count,
                          {dists + i * row_stride, column_stride});
        }
      });
    });
  });
}

// grad and dist [..., P, R] -> out [..., P, M], the gradient of x1
template <class T>
int cdist_backward(ThreadPool pool, View<T> out, View<const T> grad, View<const T> x1,
                   View<const T> x2, View<const T> dist, double p) {
  const Batch batch = out.batch(2);
  const int64_t rows = x1.size(-2), features = x1.size(-1), tasks = batch.count() * rows;
  const PanelPlan<T> plan(Result::kGradient, x2.size(-2), features, tasks / x2.batch(2).count());

  return parallel_for(pool, tasks, x2.size(-2) * features, [&](int64_t begin, int64_t end) {
    T* const results = out.at(batch, 0);
    std::fill(results + begin * features, results + end * features, 0);
    plan.with_panel(p, /*max_skips_nan=*/true, [&](Panel<T>& panel) {
      for (int64_t index = 0; index < plan.panels(); ++index) {
        const int64_t column = plan.begin(index), count = plan.count(index);
        for_each_group(begin, end, rows, [&](int64_t slice, int64_t first_row, int64_t end_row) {
          panel.take(x2.at(batch, slice) + column * x2.stride(-2), x2.stride(-2), count);
          const T* points = x1.at(batch, slice);
          const T* grads = grad.at(batch, slice) + column * grad.stride(-1);
          const T* dists = dist.at(batch, slice) + column * dist.stride(-1);
          for (int64_t i = first_row; i < end_row; ++i) {
            panel.add_gradient(points + i * x1.stride(-2), 0, count,
                               {grads + i * grad.stride(-2), grad.stride(-1)},
                               {dists + i * dist.stride(-2), dist.stride(-1)},
                               results + (slice * rows + i) * features);
          }
        });
      }
    });
  });
}

// Where pdist keeps the pair i < j of n points.
int64_t pair_index(int64_t n, int64_t i, int64_t j) { return i * n - i * (i + 1) / 2 + j - i - 1; }

// x [..., N, M] -> out [..., N (N - 1) / 2]
template <class T>
int pdist(ThreadPool pool, View<T> out, View<const T> x, double p) {
  const Batch batch = out.batch(1);
  const int64_t n = x.size(-2), features = x.size(-1), stride = x.stride(-2);
  const PanelPlan<T> plan(Result::kDistances, n, features, n / 2);

  return parallel_for(pool, batch.count() * n, n * features, [&](int64_t begin, int64_t end) {
    plan.with_panel(p, /*max_skips_nan=*/false, [&](Panel<T>& panel) {
      for_each_group(begin, end, n, [&](int64_t slice, int64_t first_row, int64_t end_row) {
        const T* points = x.at(batch, slice);
        T* dists = out.at(batch, slice);
        for (int64_t index = 0; index < plan.panels(); ++index) {
          const int64_t low = plan.begin(index), high = low + plan.count(index);
          panel.take(points + low * stride, stride, high - low);
          for (int64_t task = first_row; task < end_row; ++task) {
            // Long and short rows of the triangle take turns, so that the threads get equal shares.
            const int64_t i = task % 2 ? n - 1 - task / 2 : task / 2, j = std::max(low, i + 1);
            if (j >= high) continue;
            panel.distances(points + i * stride, j - low, high - j,
                            {dists + pair_index(n, i, j), 1});
          }
        }
      });
    });
  });
}

// The values of the pairs (j, i), for `count` points j < i from `first` on.
template <class T>
Strided<const T> gather_column(Strided<const T> pairs, int64_t n, int64_t i, int64_t first,
                               int64_t count, T* buffer) {
  int64_t index = pair_index(n, first, i);
  for (int64_t j = 0; j < count; index += n - 2 - first - j++) buffer[j] = pairs[index];
  return {buffer, 1};
}

// Each pair is visited from both of its points, so that no two tasks write to one row.
template <class T>
int pdist_backward(ThreadPool pool, View<T> out, View<const T> grad, View<const T> x,
                   View<const T> dist, double p) {
  const Batch batch = out.batch(2);
  const int64_t n = x.size(-2), features = x.size(-1), stride = x.stride(-2);
  const PanelPlan<T> plan(Result::kGradient, n, features, n);

  return parallel_for(pool, batch.count() * n, n * features, [&](int64_t begin, int64_t end) {
    T* const results = out.at(batch, 0);
    std::fill(results + begin * features, results + end * features, 0);
    T grad_buffer[kMaxPanelPoints], dist_buffer[kMaxPanelPoints];
    plan.with_panel(p, /*max_skips_nan=*/false, [&](Panel<T>& panel) {
      for_each_group(begin, end, n, [&](int64_t slice, int64_t first_row, int64_t end_row) {
        const T* points = x.at(batch, slice);
        const Strided<const T> grads{grad.at(batch, slice), grad.stride(-1)};
        const Strided<const T> dists{dist.at(batch, slice), dist.stride(-1)};
        for (int64_t index = 0; index < plan.panels(); ++index) {
          const int64_t low = plan.begin(index), high = low + plan.count(index);
          panel.take(points + low * stride, stride, high - low);
          for (int64_t i = first_row; i < end_row; ++i) {
            T* result = results + (slice * n + i) * features;
            if (const int64_t before = std::min(i, high) - low; before > 0) {
              panel.add_gradient(points + i * stride, 0, before,
                                 gather_column(grads, n, i, low, before, grad_buffer),
                                 gather_column(dists, n, i, low, before, dist_buffer), result);
            }
            if (const int64_t j = std::max(low, i + 1); j < high) {
              panel.add_gradient(points + i * stride, j - low, high - j,
                                 grads + pair_index(n, i, j), dists + pair_index(n, i, j), result);
            }
          }
        }
      });
    });
  });
}

}  // namespace

EXPORT int batchrules_cdist(ThreadPool pool, Tensor out, Tensor x1, Tensor x2, double p) {
  return with_dtype(out, [&](auto t) { return cdist<decltype(t)>(pool, out, x1, x2, p); });
}

EXPORT int batchrules_cdist_backward(ThreadPool pool, Tensor out, Tensor grad, Tensor x1, Tensor x2,
                                     Tensor dist, double p) {
  return with_dtype(
      out, [&](auto t) { return cdist_backward<decltype(t)>(pool, out, grad, x1, x2, dist, p); });
}

EXPORT int batchrules_pdist(ThreadPool pool, Tensor out, Tensor x, double p) {
  return with_dtype(out, [&](auto t) { return pdist<decltype(t)>(pool, out, x, p); });
}

EXPORT int batchrules_pdist_backward(ThreadPool pool, Tensor out, Tensor grad, Tensor x,
                                     Tensor dist, double p) {
  return with_dtype(
      out, [&](auto t) { return pdist_backward<decltype(t)>(pool, out, grad, x, dist, p); });
}

}  // namespace batchrules
