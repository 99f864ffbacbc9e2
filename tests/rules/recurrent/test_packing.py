import pytest
import torch
from torch.func import vmap
from torch.nn.utils import rnn
from torch.testing import assert_close

from batchrules import check, loop
from batchrules.testing import check_derivatives
from tests.helpers import rand
from tests.rules.recurrent.models import (
    FEATURES,
    HIDDEN,
    NETWORKS,
    eager_grads,
    functional,
    transformed_grads,
    variations,
    weights_of,
)


def on_packed(module, lengths, batch_first=False):
    def run(weights, x, *state):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
        output, final = functional(module)(weights, packed, *state)
        return rnn.pad_packed_sequence(output, batch_first, -1.0, total_length=5)[0], final

    return run


@pytest.mark.parametrize("lengths", [[2, 4, 1, 2], torch.tensor([3, 3, 3, 3])], ids=str)
@pytest.mark.parametrize("in_dims", [(None, 0), (0, None)], ids=["samples", "ensemble"])
@pytest.mark.parametrize("kind", NETWORKS)
def test_shared_lengths(kind, in_dims, lengths):
    module = NETWORKS[kind](num_layers=2, bidirectional=True).double()
    run = on_packed(module, lengths, batch_first=in_dims[0] is None)
    sample = weights_of(module), rand(4, 4, FEATURES)
    args = [x if dim is None else variations(x) for x, dim in zip(sample, in_dims, strict=True)]
    expected = loop(eager_grads(run), in_dims)(*args)
    assert_close(vmap(run, in_dims)(*args), expected[1])
    assert_close(vmap(transformed_grads(run), in_dims)(*args), expected)


def test_derivatives():
    module = NETWORKS["gru"](bidirectional=True).double()
    run, weights = on_packed(module, [1, 3]), weights_of(module)
    check_derivatives(lambda *args: run(weights, *args), rand(3, 2, FEATURES), rand(2, 2, HIDDEN))


def test_pack_sequence():
    def run(a, b):
        return rnn.pack_sequence([a, b], enforce_sorted=False).data

    args = rand(3, 2, FEATURES), rand(4, FEATURES)
    expected = loop(eager_grads(run), (0, None))(*args)
    assert_close(vmap(transformed_grads(run), (0, None))(*args), expected)


def test_batched_cotangent():
    x = rand(4, 2, FEATURES).requires_grad_()
    module = NETWORKS["gru"]().double()
    output, _ = on_packed(module, [1, 3])(weights_of(module), x)
    check(lambda v: torch.autograd.grad(output, x, v, retain_graph=True), variations(output))


def test_lengths_per_sample_are_refused():
    with pytest.raises(RuntimeError, match=r"lengths.*slices disagree.*padded input"):
        vmap(rnn.pack_padded_sequence)(rand(2, 3, 1, FEATURES), torch.tensor([[3], [2]]))


@pytest.mark.parametrize("lengths", [[1, 2], [2, 0], [2]], ids=["unsorted", "zero", "too few"])
def test_refuses_what_the_loop_refuses(lengths):
    for mapper in (loop, vmap):
        with pytest.raises(RuntimeError):
            mapper(lambda x: rnn.pack_padded_sequence(x, lengths).data)(rand(2, 3, 2, FEATURES))
