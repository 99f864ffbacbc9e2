"""Graphs of CUDA's recurrent kernels, recorded on stand-ins, against the CPU's own modules."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.func import functionalize, jacfwd, vmap
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import batchrules
from batchrules.authoring import aten
from tests.helpers import check_refusal, rand, served
from tests.rules.recurrent.models import CELLS, FEATURES, HIDDEN, NETWORKS, weights_of
from tools.recurrent_stand_ins import MODES, cuda_recurrent


@pytest.fixture(autouse=True)
def kernels():
    with cuda_recurrent():
        yield


def state_for(module, count):
    layers = module.num_layers * (1 + module.bidirectional)
    widths = [module.proj_size or HIDDEN, HIDDEN][: 1 + (module.mode == "LSTM")]
    return [rand(layers, count, width).requires_grad_() for width in widths]


def by_cudnn(module, x, state):
    """The call that the module makes on a GPU."""
    is_packed = isinstance(x, PackedSequence)
    rows, batch_sizes = (x.data, x.batch_sizes.tolist()) if is_packed else (x, [])
    hx, cx = (*state, None)[:2]
    operands = rows, list(module.parameters()), len(module.all_weights[0]), None, hx, cx
    sizes = MODES[module.mode], HIDDEN, module.proj_size, module.num_layers
    flags = module.batch_first and not is_packed, module.dropout, module.training
    results = aten._cudnn_rnn(*operands, *sizes, *flags, module.bidirectional, batch_sizes, None)
    return results[: 1 + len(state)]


def check_cotangents(results, references, leaves, create_graph=False):
    """Each result alone, so that the others' cotangents are absent, and under both vmaps."""

    def pull_back(y, **options):
        return lambda v: torch.autograd.grad(y, leaves, v, True, create_graph, **options)

    for result, reference in zip(results, references, strict=True):
        cotangents = rand(3, *result.shape)
        expected = batchrules.loop(pull_back(reference, materialize_grads=True))(cotangents)
        assert_close(vmap(pull_back(result))(cotangents), expected)
        with batchrules.strict():
            assert_close(pull_back(result, is_grads_batched=True)(cotangents), expected)


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("case", ["stacked", "no bias", "packed", "frozen"])
def test_batched_cotangents_through_a_network(kind, case):
    stacked = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    module = NETWORKS[kind](bias=case != "no bias", **stacked if case == "stacked" else {})
    module.double().requires_grad_(case != "frozen")
    x, state = rand(2, 2, FEATURES), state_for(module, 2)
    if case == "packed":
        x = pack_sequence([rand(3, FEATURES), rand(1, FEATURES)])
    rows = (x.data if case == "packed" else x).requires_grad_()
    output, final = module(x, state[0] if len(state) == 1 else state)
    references = output.data if case == "packed" else output, *tree_leaves(final)
    leaves = rows, *state, *(w for w in module.parameters() if w.requires_grad)
    check_cotangents(by_cudnn(module, x, state), references, leaves)


@pytest.mark.parametrize(("training", "message"), [(True, "dropout masks"), (False, "training")])
def test_what_cannot_be_run_anew_is_refused(training, message):
    module = NETWORKS["gru"](num_layers=2, dropout=0.5).double().train(training)
    x = rand(2, 2, FEATURES).requires_grad_()
    output, _ = by_cudnn(module, x, state_for(module, 2))
    with pytest.raises(RuntimeError, match=message):
        vmap(lambda v: torch.autograd.grad(output, x, v))(rand(3, *output.shape))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["lstm_cell", "gru_cell"])
def test_batched_cotangents_through_a_cell(kind, bias, create_graph):
    cell, is_lstm = CELLS[kind](bias=bias).double(), kind == "lstm_cell"
    x = rand(4, FEATURES).requires_grad_()
    state = [rand(4, HIDDEN).requires_grad_() for _ in range(1 + is_lstm)]
    shares = x @ cell.weight_ih.T, state[0] @ cell.weight_hh.T
    fused = getattr(aten, f"_thnn_fused_{kind}")(*shares, state[-1], cell.bias_ih, cell.bias_hh)
    references = tree_leaves(cell(x, state if is_lstm else state[0]))
    check_cotangents(fused[:-1], references, (x, *state, *cell.parameters()), create_graph)


@pytest.mark.parametrize("size", [1, 5])
def test_a_cell_refuses_batched_biases_of_another_size(size):
    gates, hidden = rand(3, 4, 6), rand(3, 4, 2)
    check_refusal(aten._thnn_fused_gru_cell, gates, gates, hidden, rand(3, size), rand(3, size))


@pytest.mark.parametrize("transform", [jacfwd, functionalize])
def test_a_frozen_network_does_not_hand_cudnn_a_wrapper(transform):
    """cuDNN would ask it for its storage."""
    shapes = [weight.shape for weight in weights_of(NETWORKS["tanh"]()).values()]
    with FakeTensorMode(), served(aten.rnn_tanh.input) as seen:
        shapes = (1, 2, FEATURES), (1, 2, HIDDEN), *shapes
        x, state, *params = (torch.empty(shape, device="cuda") for shape in shapes)

        def head(weight):
            aten.rnn_tanh(x, state, params, True, 1, 0.0, False, False, False)
            return weight.sum()

        transform(head)(torch.empty(2))
    assert seen
