// A recurrent layer's two passes over all its steps.
//
// Tensors are [..., rows, features] with adjacent features, and a slice's rows are those of a
// packed sequence. Sequences do not meet, so a task takes its own through every step.
#include "blocks.h"
#include "cells.h"

namespace batchrules {
namespace {

// `sizes[t]` sequences of each slice reach step t.
struct Steps {
  const int64_t* sizes;
  int64_t count;
};

// Where a tensor holds the sequences of a block.
template <class T>
class Sequences {
 public:
  void find(const Block<T>& block, Batch batch, View<T> tensor) {
    find_rows(block, batch, tensor, starts_);
    pitch_ = tensor.stride(-2);
  }

  // The row of the block's i-th sequence, at the step whose rows begin with `start`.
  T* at(int i, int64_t start) const { return starts_[i] + start * pitch_; }

  // A block reads more streams than the CPU follows by itself. `rows` may lead out of the tensor.
  void prefetch(const T* now, int64_t rows) const {
    __builtin_prefetch((const void*)(uintptr_t(now) + rows * pitch_ * sizeof(T)), 0, 2);
  }

  // These two also fetch the same place, `ahead` rows on.
  Vec<T> read(int i, int64_t start, int64_t column, int64_t n, int64_t ahead) const {
    prefetch(at(i, start) + column, ahead);
    return load(at(i, start) + column, n);
  }

  void write(int i, int64_t start, int64_t column, int64_t n, int64_t ahead, Vec<T> v) const {
    prefetch(at(i, start) + column, ahead);
    store(at(i, start) + column, v, n);
  }

 private:
  T* starts_[kBlockRows];
  int64_t pitch_;
};

// The sequences of a block that reach a step, and their rows in a product with the weights.
template <class T>
struct Active {
  template <class Out, class In>
  Active(const Block<T>& block, int64_t size, Out out_of, In in_of) {
    for (int i = 0; i < block.count; ++i) {
      if (block.rows[i] >= size) continue;
      places[count] = i, outs[count] = out_of(i), ins[count] = in_of(i);
      ++count;
    }
  }

  // Each `out` gets, or gains, its `in` times the weights.
  void multiply(const T* strips, int64_t depth, int64_t columns, bool overwrites) const {
    for (int64_t j = 0; j < columns; j += kStripColumns<T>) {
      for (int64_t k = 0; k < depth; k += kDepth) {
        add_strip_product<T>({outs, j, overwrites && !k}, {ins, k}, count,
                             std::min(kDepth, depth - k), strips + j * depth + k * kStripColumns<T>,
                             columns - j);
      }
    }
  }

  // Calls `run(sequence, first unit, units left)` for each vector of each one's `units`.
  template <class Run>
  void for_each_vector(int64_t units, Run run) const {
    for (int i = 0; i < count; ++i) {
      for (int64_t j = 0; j < units; j += kLanes<T>) run(places[i], j, units - j);
    }
  }

  int count = 0, places[kBlockRows];
  T* outs[kBlockRows];
  const T* ins[kBlockRows];
};

// b [..., depth, columns] -> out [..., depth, room for the columns of whole strips]
template <class T>
int strips(ThreadPool pool, View<T> out, View<const T> b) {
  const Batch batch = out.batch(2);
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
  // The state's parts after every step. Then, if it is kept, the trace with its parts side by side.
  const Tensor* results;
  bool keeps_trace;
  // Room for the hidden state's share of the gates, one row for each sequence.
  Tensor from_hidden;
  // The bias has a row for each sequence too.
  Tensor from_input, weight_strips, bias;
  const Tensor* initial;
  // Where the input's share is yet to be made: the input, its weight's strips and its bias. Then
  // `from_input` is room, as `from_hidden` is.
  const Tensor* projection;
};

template <class T, class Cell>
int forward(ThreadPool pool, Forward given, Steps steps) {
  using V = Vec<T>;
  constexpr int kGates = Cell::kGates, kParts = Cell::kParts, kTraces = Cell::kTraces;
  const Batch batch = View<T>(given.results[0]).batch(2);
  const int64_t units = View<T>(given.results[0]).size(-1);

  auto run = [&](const Block<T>& block) __attribute__((flatten)) {
    Sequences<T> states[kParts], initial[kParts], trace, inputs, hiddens, bias, rows, input_bias;
    for (int p = 0; p < kParts; ++p) {
      states[p].find(block, batch, given.results[p]);
      initial[p].find(block, batch, given.initial[p]);
    }
    if (given.keeps_trace) trace.find(block, batch, given.results[kParts]);
    inputs.find(block, batch, given.from_input);
    hiddens.find(block, batch, given.from_hidden);
    bias.find(block, batch, given.bias);
    if (given.projection) {
      rows.find(block, batch, given.projection[0]);
      input_bias.find(block, batch, given.projection[2]);
    }
    int64_t start = 0, previous = 0;
    for (int64_t t = 0; t < steps.count; ++t) {
      const Sequences<T>* before = t ? states : initial;
      const Active<T> active(
          block, steps.sizes[t], [&](int i) { return hiddens.at(i, 0); },
          [&](int i) { return before[0].at(i, previous); });
      const int64_t ahead = steps.sizes[t];
      active.multiply(block.right, units, kGates * units, true);
      if (given.projection) {
        const View<const T> strips(given.projection[1]);
        const Active<T> projecting(
            block, steps.sizes[t], [&](int i) { return inputs.at(i, 0); },
            [&](int i) { return rows.at(i, start); });
        projecting.multiply(strips.at(batch, 0), strips.size(-2), kGates * units, true);
      }
      active.for_each_vector(units, [&](int i, int64_t j, int64_t n) {
        V from_input[kGates], from_hidden[kGates], state[kParts], kept[kTraces];
        for (int g = 0; g < kGates; ++g) {
          const int64_t place = g * units + j;
          from_input[g] = given.projection ? load(inputs.at(i, 0) + place, n) +
                                                 load(input_bias.at(i, 0) + place, n)
                                           : inputs.read(i, start, place, n, ahead);
          from_hidden[g] = load(hiddens.at(i, 0) + place, n) + load(bias.at(i, 0) + place, n);
        }
        for (int p = 0; p < kParts; ++p) state[p] = load(before[p].at(i, previous) + j, n);
        Cell::step(from_input, from_hidden, state, kept);
        for (int p = 0; p < kParts; ++p) states[p].write(i, start, j, n, ahead, state[p]);
        if (!given.keeps_trace) return;
        for (int p = 0; p < kTraces; ++p) trace.write(i, start, p * units + j, n, ahead, kept[p]);
      });
      previous = start;
      start += steps.sizes[t];
    }
  };
  return for_each_block<T>(pool, batch, steps.sizes[0], given.weight_strips, steps.count, run);
}

struct Backward {
  // The gradients of the gates' shares, which are one tensor unless the cell's differ.
  Tensor from_input, from_hidden;
  // Zeros, which become the gradients of the initial state.
  const Tensor* carried;
  Tensor weight_strips;
  const Tensor* before;
  Tensor trace;
  const Tensor* grads;
};

// Takes a block back through every step. `inputs` and `hiddens` get the gradients of its gates.
template <class T, class Cell>
[[gnu::flatten]] void step_back(const Block<T>& block, const Backward& given, Steps steps,
                                const Sequences<T>& inputs, const Sequences<T>& hiddens) {
  using V = Vec<T>;
  constexpr int kGates = Cell::kGates, kParts = Cell::kParts, kTraces = Cell::kTraces;
  const View<T> states(given.before[0]);
  const Batch batch = states.batch(2);
  const int64_t units = states.size(-1);
  Sequences<T> carried[kParts], before[kParts], own[kParts], trace;
  for (int p = 0; p < kParts; ++p) {
    carried[p].find(block, batch, given.carried[p]);
    before[p].find(block, batch, given.before[p]);
    own[p].find(block, batch, given.grads[p]);
  }
  trace.find(block, batch, given.trace);
  int64_t start = states.size(-2);
  for (int64_t t = steps.count - 1; t >= 0; --t) {
    start -= steps.sizes[t];
    const int64_t ahead = t ? -steps.sizes[t - 1] : 0;
    const Active<T> active(
        block, steps.sizes[t], [&](int i) { return carried[0].at(i, 0); },
        [&](int i) { return hiddens.at(i, start); });
    active.for_each_vector(units, [&](int i, int64_t j, int64_t n) {
      V state[kParts], kept[kTraces], grads[kParts], from_input[kGates], from_hidden[kGates];
      for (int p = 0; p < kParts; ++p) {
        state[p] = before[p].read(i, start, j, n, ahead);
        grads[p] = own[p].read(i, start, j, n, ahead) + load(carried[p].at(i, 0) + j, n);
      }
      for (int p = 0; p < kTraces; ++p) kept[p] = trace.read(i, start, p * units + j, n, ahead);
      Cell::step_back(state, kept, grads, from_input, from_hidden);
      for (int p = 0; p < kParts; ++p) store(carried[p].at(i, 0) + j, grads[p], n);
      for (int g = 0; g < kGates; ++g) {
        const int64_t place = g * units + j;
        inputs.write(i, start, place, n, ahead, from_input[g]);
        if (Cell::kSharesDiffer) hiddens.write(i, start, place, n, ahead, from_hidden[g]);
      }
    });
    active.multiply(block.right, kGates * units, units, false);
  }
}

template <class T, class Cell>
int backward(ThreadPool pool, Backward given, Steps steps) {
  const Batch batch = View<T>(given.from_input).batch(2);
  auto run = [&](const Block<T>& block) {
    Sequences<T> inputs, hiddens;
    inputs.find(block, batch, given.from_input);
    hiddens.find(block, batch, given.from_hidden);
    step_back<T, Cell>(block, given, steps, inputs, hiddens);
  };
  return for_each_block<T>(pool, batch, steps.sizes[0], given.weight_strips, steps.count, run);
}

// What follows from the gates' gradients. A result that is empty is not wanted.
struct Wanted {
  // Those of the two weights, of the two biases and of the input.
  const Tensor* results;
  Tensor rows, input_weight;
};

template <class T>
void sum_rows(T* out, Matrix<const T> x, int64_t rows, int64_t columns) {
  for (int64_t j = 0; j < columns; j += kLanes<T>) {
    auto add = [&](Vec<T> total, int64_t i) { return total + load(&x.row(i)[j], columns - j); };
    store(out + j, fold<Vec<T>>(rows, add, plus), columns - j);
  }
}

template <class T>
void finish_slice(Wanted wanted, View<const T> before, int64_t slice,
                  const Matrix<const T> (&shares)[2], int64_t gates) {
  const Batch batch = before.batch(2);
  const View<const T> factors[2] = {wanted.rows, before};
  const int64_t rows = before.size(-2);
  auto of = [&](auto view) { return matrix_of(view, batch, slice); };
  for (int s = 0; s < 2; ++s) {
    const View<T> weight = wanted.results[s], bias = wanted.results[2 + s];
    multiply(of(weight), shares[s].transposed(), of(factors[s]), gates, rows, weight.size(-1));
    sum_rows(bias.at(batch, slice), shares[s], rows, bias.size(-1));
  }
  const View<T> input = wanted.results[4];
  multiply(of(input), shares[0], of(View<const T>(wanted.input_weight)), rows, gates,
           input.size(-1));
}

// The backward pass and each slice's gradients, a few slices at a time, so that the gates'
// gradients never leave the cache. Their room is [workers, slices at a time, rows, gates].
template <class T, class Cell>
int gradients(ThreadPool pool, Backward given, Wanted wanted, Steps steps) {
  const View<const T> before(given.before[0]), strips(given.weight_strips);
  const View<T> room[2] = {given.from_input, given.from_hidden};
  const Batch batch = before.batch(2), places = room[0].batch(2);
  const int64_t slices = batch.count(), workers = room[0].size(-4), group = room[0].size(-3);
  const int64_t gates = room[0].size(-1), cost = slices * before.size(-2) * gates;
  return parallel_for(pool, workers, cost, [&](int64_t begin, int64_t end) {
    const int64_t last = slices * end / workers;
    for (int64_t first = slices * begin / workers; first < last; first += group) {
      const int64_t count = std::min(group, last - first);
      Block<T> block, in_room;
      block.right = strips.at(batch, first);
      in_room.count = block.count = count * steps.sizes[0];
      for (int i = 0; i < block.count; ++i) {
        in_room.rows[i] = block.rows[i] = i % steps.sizes[0];
        block.slices[i] = first + i / steps.sizes[0];
        in_room.slices[i] = begin * group + i / steps.sizes[0];
      }
      Sequences<T> inputs, hiddens;
      inputs.find(in_room, places, room[0]);
      hiddens.find(in_room, places, room[1]);
      step_back<T, Cell>(block, given, steps, inputs, hiddens);
      for (int64_t i = 0; i < count; ++i) {
        auto share = [&](int s) {
          return Matrix<const T>{room[s].at(places, begin * group + i), gates, 1};
        };
        finish_slice(wanted, before, first + i, {share(0), share(1)}, gates);
      }
    }
  });
}

}  // namespace

EXPORT int batchrules_strips(ThreadPool pool, Tensor out, Tensor b) {
  return with_dtype(b, [&](auto t) { return strips<decltype(t)>(pool, out, b); });
}

EXPORT int batchrules_recurrent(ThreadPool pool, int64_t kind, const int64_t* sizes, int64_t steps,
                                const Tensor* results, int64_t keeps_trace, Tensor from_hidden,
                                Tensor from_input, Tensor weight_strips, Tensor bias,
                                const Tensor* initial, const Tensor* projection,
                                int64_t projects) {
  const Forward given{results, keeps_trace != 0, from_hidden, from_input,
                      weight_strips, bias, initial, projects ? projection : nullptr};
  return with_dtype(from_input, [&](auto t) {
    return with_cell(kind, [&](auto cell) {
      return forward<decltype(t), decltype(cell)>(pool, given, {sizes, steps});
    });
  });
}

EXPORT int batchrules_recurrent_backward(ThreadPool pool, int64_t kind, const int64_t* sizes,
                                         int64_t steps, Tensor from_input, Tensor from_hidden,
                                         const Tensor* carried, Tensor weight_strips,
                                         const Tensor* before, Tensor trace, const Tensor* grads) {
  const Backward given{from_input, from_hidden, carried, weight_strips, before, trace, grads};
  return with_dtype(from_input, [&](auto t) {
    return with_cell(kind, [&](auto cell) {
      return backward<decltype(t), decltype(cell)>(pool, given, {sizes, steps});
    });
  });
}

EXPORT int batchrules_recurrent_gradients(ThreadPool pool, int64_t kind, const int64_t* sizes,
                                          int64_t steps, Tensor from_input, Tensor from_hidden,
                                          const Tensor* carried, Tensor weight_strips,
                                          const Tensor* before, Tensor trace, const Tensor* grads,
                                          const Tensor* results, Tensor rows, Tensor input_weight) {
  const Backward given{from_input, from_hidden, carried, weight_strips, before, trace, grads};
  return with_dtype(from_input, [&](auto t) {
    return with_cell(kind, [&](auto cell) {
      return gradients<decltype(t), decltype(cell)>(pool, given, {results, rows, input_weight},
                                                    {sizes, steps});
    });
  });
}

}  // namespace batchrules
