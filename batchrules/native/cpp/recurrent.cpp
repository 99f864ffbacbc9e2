// A recurrent layer's two passes over all its steps.
//
// Tensors are [..., rows, features] with adjacent features, and each slice is a model. The rows are
// those of a packed sequence. Sequences do not meet, so a task takes its own through every step.
#include <array>

#include "call.h"
#include "cells.h"
#include "product.h"

namespace batchrules {
namespace {

// The gates of this many sequences stay in the cache from one step to the next.
constexpr int64_t kSequences = 8 * kTileRows;

// `sizes[t]` sequences reach step t.
struct Steps {
  const int64_t* sizes;
  int64_t count;
};

// One model's rows of several tensors.
template <class T, int Count>
class Rows {
 public:
  Rows(const Tensor* tensors, Batch batch, int64_t model, int count = Count) {
    for (int i = 0; i < count; ++i) {
      const View<T> view(tensors[i]);
      data_[i] = view.at(batch, model);
      pitches_[i] = view.stride(-2);
    }
  }

  T* at(int64_t row, int i = 0) const { return data_[i] + row * pitches_[i]; }
  int64_t pitch() const { return pitches_[0]; }
  Matrix<const T> matrix(int64_t row) const { return {at(row), pitch(), 1}; }

 private:
  std::array<T*, Count> data_{};
  std::array<int64_t, Count> pitches_{};
};

// Calls `run(model, first sequence, end sequence)` for ranges of sequences, in parallel.
template <class Run>
int for_each_range(ThreadPool pool, Batch batch, Steps steps, int64_t weights, Run run) {
  const int64_t sequences = steps.sizes[0], cost = 1 + steps.count * weights / 8;
  return parallel_for(pool, batch.count() * sequences, cost, [&](int64_t begin, int64_t end) {
    for_each_group(begin, end, sequences, [&](int64_t model, int64_t low, int64_t high) {
      for (; low < high; low += kSequences) run(model, low, std::min(low + kSequences, high));
    });
  });
}

// `out` gets, or gains, the product of `a` and a matrix that is laid out in `strips`.
template <class T>
void multiply(T* out, int64_t pitch, Matrix<const T> a, int64_t rows, int64_t depth,
              const T* strips, int64_t columns, bool overwrites) {
  for (int64_t j = 0; j < columns; j += kStripColumns<T>) {
    for (int64_t k = 0; k < depth; k += kDepth) {
      add_strip_product<T>({out + j, pitch, columns - j, overwrites && !k}, a.from(0, k), rows,
                           std::min(kDepth, depth - k), strips + j * depth + k * kStripColumns<T>);
    }
  }
}

// Calls `run(first unit, units left)` for each vector of `units`.
template <class T, class Run>
[[gnu::always_inline]] inline void for_each_vector(int64_t units, Run run) {
  for (int64_t j = 0; j < units; j += kLanes<T>) run(j, units - j);
}

// b [..., depth, columns] -> out [..., room for all its strips]
template <class T>
int strips(ThreadPool pool, View<T> out, View<const T> b) {
  const Batch batch = out.batch(1);
  const int64_t depth = b.size(-2), columns = b.size(-1);
  const int64_t count = ceil_div(columns, kStripColumns<T>), size = depth * kStripColumns<T>;
  return parallel_for(pool, batch.count() * count, size, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t slice = task / count, j = task % count * kStripColumns<T>;
      const Matrix<const T> matrix{b.at(batch, slice), b.stride(-2), b.stride(-1)};
      lay_strip(matrix.from(0, j), depth, columns - j, out.at(batch, slice) + j * depth);
    }
  });
}

struct Forward {
  // The state's parts after every step, then the trace's if `keeps_trace`.
  const Tensor* results;
  // Room for the hidden state's share of the gates, one row for each sequence.
  Tensor from_hidden;
  Tensor from_input, weight_strips, bias;
  const Tensor* initial;
  bool keeps_trace;
};

template <class T, class Cell>
int forward(ThreadPool pool, Forward given, Steps steps) {
  using V = Vec<T>;
  constexpr int kGates = Cell::kGates, kParts = Cell::kParts, kTraces = Cell::kTraces;
  const Batch batch = View<T>(given.results[0]).batch(2);
  const int64_t units = View<T>(given.results[0]).size(-1), gates = kGates * units;
  const int traces = given.keeps_trace ? kTraces : 0;

  auto run = [&](int64_t model, int64_t low, int64_t high) __attribute__((flatten)) {
    const Rows<T, kParts> states(given.results, batch, model), initial(given.initial, batch, model);
    const Rows<T, kTraces> trace(given.results + kParts, batch, model, traces);
    const Rows<T, 1> inputs(&given.from_input, batch, model);
    const Rows<T, 1> hiddens(&given.from_hidden, batch, model);
    const T* weight = View<T>(given.weight_strips).at(batch, model);
    const T* bias = View<T>(given.bias).at(batch, model);
    int64_t start = 0, previous = 0;
    for (int64_t t = 0; t < steps.count && low < steps.sizes[t]; ++t) {
      const Rows<T, kParts>& before = t ? states : initial;
      const int64_t end = std::min(high, steps.sizes[t]);
      multiply(hiddens.at(low), hiddens.pitch(), before.matrix(previous + low), end - low, units,
               weight, gates, true);
      for (int64_t i = low; i < end; ++i) {
        for_each_vector<T>(units, [&](int64_t j, int64_t n) {
          V from_input[kGates], from_hidden[kGates], state[kParts], kept[kTraces];
          for (int g = 0; g < kGates; ++g) {
            const int64_t place = g * units + j;
            from_input[g] = load(inputs.at(start + i) + place, n);
            from_hidden[g] = load(hiddens.at(i) + place, n) + load(bias + place, n);
          }
          for (int p = 0; p < kParts; ++p) state[p] = load(before.at(previous + i, p) + j, n);
          Cell::step(from_input, from_hidden, state, kept);
          for (int p = 0; p < kParts; ++p) store(states.at(start + i, p) + j, state[p], n);
          if (!traces) return;
          for (int p = 0; p < kTraces; ++p) store(trace.at(start + i, p) + j, kept[p], n);
        });
      }
      previous = start;
      start += steps.sizes[t];
    }
  };
  return for_each_range(pool, batch, steps, gates * units, run);
}

struct Backward {
  // The gradients of the gates' shares, which are one tensor unless the cell's differ.
  Tensor from_input, from_hidden;
  // Zeros, which become the gradients of the initial state.
  const Tensor* carried;
  Tensor weight_strips;
  const Tensor *before, *trace, *grads;
};

template <class T, class Cell>
int backward(ThreadPool pool, Backward given, Steps steps) {
  using V = Vec<T>;
  constexpr int kGates = Cell::kGates, kParts = Cell::kParts, kTraces = Cell::kTraces;
  const View<T> result(given.from_input);
  const Batch batch = result.batch(2);
  const int64_t gates = result.size(-1), units = gates / kGates;

  auto run = [&](int64_t model, int64_t low, int64_t high) __attribute__((flatten)) {
    const Rows<T, kParts> carried(given.carried, batch, model), before(given.before, batch, model);
    const Rows<T, kParts> own(given.grads, batch, model);
    const Rows<T, kTraces> trace(given.trace, batch, model);
    const Rows<T, 1> inputs(&given.from_input, batch, model);
    const Rows<T, 1> hiddens(&given.from_hidden, batch, model);
    const T* weight = View<T>(given.weight_strips).at(batch, model);
    int64_t start = result.size(-2);
    for (int64_t t = steps.count - 1; t >= 0; --t) {
      start -= steps.sizes[t];
      const int64_t end = std::min(high, steps.sizes[t]);
      if (end <= low) continue;
      for (int64_t i = low; i < end; ++i) {
        for_each_vector<T>(units, [&](int64_t j, int64_t n) {
          V state[kParts], kept[kTraces], grads[kParts], from_input[kGates], from_hidden[kGates];
          for (int p = 0; p < kParts; ++p) {
            state[p] = load(before.at(start + i, p) + j, n);
            grads[p] = load(own.at(start + i, p) + j, n) + load(carried.at(i, p) + j, n);
          }
          for (int p = 0; p < kTraces; ++p) kept[p] = load(trace.at(start + i, p) + j, n);
          Cell::step_back(state, kept, grads, from_input, from_hidden);
          for (int p = 0; p < kParts; ++p) store(carried.at(i, p) + j, grads[p], n);
          for (int g = 0; g < kGates; ++g) {
            const int64_t place = g * units + j;
            store(inputs.at(start + i) + place, from_input[g], n);
            if (Cell::kSharesDiffer) store(hiddens.at(start + i) + place, from_hidden[g], n);
          }
        });
      }
      multiply(carried.at(low), carried.pitch(), hiddens.matrix(start + low), end - low, gates,
               weight, units, false);
    }
  };
  return for_each_range(pool, batch, steps, gates * units, run);
}

}  // namespace

EXPORT int batchrules_strips(ThreadPool pool, Tensor out, Tensor b) {
  return with_dtype(b, [&](auto t) { return strips<decltype(t)>(pool, out, b); });
}

EXPORT int batchrules_recurrent(ThreadPool pool, int64_t kind, const int64_t* sizes, int64_t steps,
                                const Tensor* results, Tensor from_hidden, Tensor from_input,
                                Tensor weight_strips, Tensor bias, const Tensor* initial,
                                int64_t keeps_trace) {
  const Forward given{results, from_hidden, from_input,      weight_strips,
                      bias,    initial,     keeps_trace != 0};
  return with_dtype(from_input, [&](auto t) {
    return with_cell(kind, [&](auto cell) {
      return forward<decltype(t), decltype(cell)>(pool, given, {sizes, steps});
    });
  });
}

EXPORT int batchrules_recurrent_backward(ThreadPool pool, int64_t kind, const int64_t* sizes,
                                         int64_t steps, Tensor from_input, Tensor from_hidden,
                                         const Tensor* carried, Tensor weight_strips,
                                         const Tensor* before, const Tensor* trace,
                                         const Tensor* grads) {
  const Backward given{from_input, from_hidden, carried, weight_strips, before, trace, grads};
  return with_dtype(from_input, [&](auto t) {
    return with_cell(kind, [&](auto cell) {
      return backward<decltype(t), decltype(cell)>(pool, given, {sizes, steps});
    });
  });
}

}  // namespace batchrules
