// One step of each recurrent cell and its derivative, for a vector of hidden units.
// They follow rules/recurrent/cells.py, and keep the same trace.
#pragma once

#include "exponential.h"

namespace batchrules {

// step:      takes the gates' two shares, and turns `state` into the next one.
// step_back: gives the shares' gradients, and turns `grads` into those of the state `before`, apart
//            from what reaches it through the hidden state's share.

struct Lstm {
  static constexpr int kGates = 4, kParts = 2, kTraces = 5;
  static constexpr bool kSharesDiffer = false;

  template <class V>
  static void step(const V* from_input, const V* from_hidden, V* state, V* trace) {
    const V admit = trace[0] = sigmoid(from_input[0] + from_hidden[0]);
    const V keep = trace[1] = sigmoid(from_input[1] + from_hidden[1]);
    const V candidate = trace[2] = tanh(from_input[2] + from_hidden[2]);
    const V emit = trace[3] = sigmoid(from_input[3] + from_hidden[3]);
    state[1] = muladd(admit, candidate, keep * state[1]);
    state[0] = emit * (trace[4] = tanh(state[1]));
  }

  template <class V>
  static void step_back(const V* before, const V* trace, V* grads, V* from_input, V*) {
    const V admit = trace[0], keep = trace[1], candidate = trace[2], emit = trace[3];
    const V squashed = trace[4];
    const V memory = muladd(grads[0] * emit, muladd(-squashed, squashed, V{} + 1), grads[1]);
    from_input[0] = memory * candidate * (1 - admit) * admit;
    from_input[1] = memory * before[1] * (1 - keep) * keep;
    from_input[2] = memory * admit * muladd(-candidate, candidate, V{} + 1);
    from_input[3] = grads[0] * squashed * (1 - emit) * emit;
    grads[0] = V{};
    grads[1] = memory * keep;
  }
};

struct Gru {
  static constexpr int kGates = 3, kParts = 1, kTraces = 4;
  static constexpr bool kSharesDiffer = true;

  template <class V>
  static void step(const V* from_input, const V* from_hidden, V* state, V* trace) {
    const V reset = trace[0] = sigmoid(from_input[0] + from_hidden[0]);
    const V keep = trace[1] = sigmoid(from_input[1] + from_hidden[1]);
    const V recalled = trace[2] = reset * from_hidden[2];
    const V candidate = trace[3] = tanh(from_input[2] + recalled);
    state[0] = muladd(keep, state[0] - candidate, candidate);
  }

  template <class V>
  static void step_back(const V* before, const V* trace, V* grads, V* from_input, V* from_hidden) {
    const V reset = trace[0], keep = trace[1], recalled = trace[2], candidate = trace[3];
    from_input[2] = grads[0] * (1 - keep) * muladd(-candidate, candidate, V{} + 1);
    from_input[0] = from_hidden[0] = from_input[2] * recalled * (1 - reset);
    from_input[1] = from_hidden[1] = grads[0] * (before[0] - candidate) * (1 - keep) * keep;
    from_hidden[2] = from_input[2] * reset;
    grads[0] *= keep;
  }
};

template <bool Relu>
struct Elman {
  static constexpr int kGates = 1, kParts = 1, kTraces = 1;
  static constexpr bool kSharesDiffer = false;

  template <class V>
  static void step(const V* from_input, const V* from_hidden, V* state, V* trace) {
    const V gate = from_input[0] + from_hidden[0];
    state[0] = trace[0] = Relu ? (gate < 0 ? V{} : gate) : tanh(gate);
  }

  template <class V>
  static void step_back(const V*, const V* trace, V* grads, V* from_input, V*) {
    const V hidden = trace[0];
    from_input[0] =
        Relu ? (hidden <= 0 ? V{} : grads[0]) : grads[0] * muladd(-hidden, hidden, V{} + 1);
    grads[0] = V{};
  }
};

// `kind` is the cell's place in `CELLS` of recurrent.py.
template <class Use>
int with_cell(int64_t kind, Use use) {
  if (kind == 0) return use(Lstm{});
  if (kind == 1) return use(Gru{});
  return kind == 2 ? use(Elman<false>{}) : use(Elman<true>{});
}

}  // namespace batchrules
