// What Python hands to a kernel: tensors, and PyTorch's thread pool.
//
// Kernels trust their arguments, which the Python side has checked. They allocate nothing and
// throw nothing. Each output element is computed by one task, in an order that depends on the
// shapes alone, so the bits do not depend on the number of threads.
#pragma once

#include <algorithm>
#include <cstdint>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace batchrules {

// An array of: the address, the bytes per element, the rank, the sizes, the strides.
using Tensor = const int64_t*;

// The leading dims of a kernel's tensors. Their entries, in row-major order, are the slices.
struct Batch {
  int64_t ndim;
  const int64_t* sizes;

  int64_t count() const {
    int64_t product = 1;
    for (int64_t dim = 0; dim < ndim; ++dim) product *= sizes[dim];
    return product;
  }
};

template <class T>
class View {
 public:
  View(Tensor tensor)
      : data_(reinterpret_cast<T*>(tensor[0])),
        ndim_(tensor[2]),
        sizes_(tensor + 3),
        strides_(sizes_ + ndim_) {}

  // `dim` is negative: it counts from the end.
  int64_t size(int dim) const { return sizes_[ndim_ + dim]; }
  int64_t stride(int dim) const { return strides_[ndim_ + dim]; }

  Batch batch(int slice_ndim) const { return {ndim_ - slice_ndim, sizes_}; }

  // A dim of size 1 is broadcast: that is how slices share an operand.
  int64_t offset(Batch batch, int64_t slice) const {
    int64_t total = 0;
    for (int64_t dim = batch.ndim - 1; slice > 0; --dim) {
      const int64_t size = batch.sizes[dim];
      if (size == 1) continue;
      const int64_t outer = slice < size ? 0 : slice / size;  // Dividing is slow.
      if (sizes_[dim] > 1) total += (slice - outer * size) * strides_[dim];
      slice = outer;
    }
    return total;
  }

  T* at(Batch batch, int64_t slice) const { return data_ + offset(batch, slice); }

  // The slices come in runs of this length that all share one of this tensor's.
  int64_t sharing(Batch batch) const {
    int64_t run = 1;
    for (int64_t dim = batch.ndim - 1; dim >= 0 && sizes_[dim] == 1; --dim) run *= batch.sizes[dim];
    return run;
  }

 private:
  T* data_;
  int64_t ndim_;
  const int64_t *sizes_, *strides_;
};

// Calls `kernel` with a float or a double, whichever `tensor` holds.
template <class Kernel>
int with_dtype(Tensor tensor, Kernel kernel) {
  return tensor[1] == sizeof(float) ? kernel(float{}) : kernel(double{});
}

// The signature of torch_parallel_for, which returns zero on success.
using ThreadPool = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                               void (*run)(int64_t begin, int64_t end, void* context),
                               void* context);

// Shares `tasks` among the threads as ranges, `run(begin, end)`. `cost` is the rough number of
// elements that one task touches.
template <class Run>
int parallel_for(ThreadPool pool, int64_t tasks, int64_t cost, Run run) {
  constexpr int64_t kWorthAThread = 1 << 15;
  auto trampoline = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Run*>(context))(begin, end);
  };
  return pool(0, tasks, 1 + kWorthAThread / cost, trampoline, &run);
}

// Where task `group * size + i` is item i of a group, cuts a range of tasks at the ends of
// groups: `run(group, first item, end item)`.
template <class Run>
void for_each_group(int64_t begin, int64_t end, int64_t size, Run run) {
  for (int64_t group = begin / size; group * size < end; ++group) {
    run(group, std::max<int64_t>(begin - group * size, 0), std::min(end - group * size, size));
  }
}

}  // namespace batchrules
