import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.testing import assert_close

from batchrules import check, loop
from tests.helpers import needs_cuda, rand

ROWS, FEATURES, LENGTH = 5, 2, 6
OFFSETS = torch.tensor([[0, 2, 2, 6], [0, 0, 5, 6], [0, 3, 6, 6]])
MODES = ["sum", "mean", "max"]


def batch(dtype=torch.float64):
    """Tables, indices, offsets and per-sample weights."""
    indices = torch.randint(ROWS, (3, LENGTH))
    return rand(3, ROWS, FEATURES, dtype=dtype), indices, OFFSETS, rand(3, LENGTH, dtype=dtype)


def bags(weighted=False, **options):
    def run(table, indices, offsets, scales):
        scales = scales if weighted else None
        return F.embedding_bag(indices, table, offsets, per_sample_weights=scales, **options)

    return run


def eager_grads(function):
    def run(table, indices, offsets, scales):
        leaves = [tensor.detach().requires_grad_() for tensor in (table, scales)]
        loss = function(leaves[0], indices, offsets, leaves[1]).sin().sum()
        return tuple(
            g.to_dense() for g in torch.autograd.grad(loss, leaves, materialize_grads=True)
        )

    return run


def assert_equals_eager(function, tensors):
    """For each subset of batched operands: values, and gradients inside vmap and outside."""
    per_sample_grads = grad(lambda *args: function(*args).sin().sum(), (0, 3))
    for in_dims in list(itertools.product([0, None], repeat=4))[:-1]:
        args = [t if dim == 0 else t[0] for t, dim in zip(tensors, in_dims, strict=True)]
        check(function, *args, in_dims=in_dims)
        expected = loop(eager_grads(function), in_dims)(*args)
        assert_close(vmap(per_sample_grads, in_dims)(*args), expected)
        totals = [
            g if dim == 0 else g.sum(0) for g, dim in zip(expected, in_dims[::3], strict=True)
        ]
        assert_close(eager_grads(vmap(function, in_dims))(*args), totals)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("padding_idx", [None, -2])
@pytest.mark.parametrize("include_last_offset", [False, True])
@pytest.mark.parametrize("mode", [*MODES, "weighted"])
def test_modes(mode, include_last_offset, padding_idx, dtype):
    options = {"weighted": True, "mode": "sum"} if mode == "weighted" else {"mode": mode}
    function = bags(include_last_offset=include_last_offset, padding_idx=padding_idx, **options)
    assert_equals_eager(function, batch(dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"scale_grad_by_freq": True},
        {"scale_grad_by_freq": True, "mode": "sum", "padding_idx": 0},
        {"sparse": True, "mode": "sum", "weighted": True},
    ],
    ids=str,
)
def test_gradient_options(options):
    assert_equals_eager(bags(**options), batch())


@pytest.mark.parametrize("mode", MODES)
def test_int32_rows_of_equal_length(mode):
    def function(table, indices, offsets, scales):
        return F.embedding_bag(indices.int().view(2, 3), table, mode=mode)

    assert_equals_eager(function, batch(torch.float32))


@pytest.mark.parametrize("mode", MODES)
def test_no_indices(mode):
    tables, indices, offsets, scales = batch()
    assert_equals_eager(bags(mode=mode), (tables, indices[:, :0], offsets * 0, scales[:, :0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_indices_after_the_last_offset_stay_in_their_slice(dtype):
    tables, indices, offsets, scales = batch(dtype)
    check(bags(mode="sum", include_last_offset=True), tables, indices, offsets[:, :3], scales)


def test_per_sample_grads_of_an_ensemble():
    tables, *data = batch()
    function, models, samples = bags(True, mode="sum"), (0, None, None, None), (None, 0, 0, 0)
    per_sample_grads = grad(lambda *args: function(*args).sin().sum(), (0, 3))
    for outer, inner in itertools.permutations([models, samples]):
        expected = loop(loop(eager_grads(function), inner), outer)(tables, *data)
        assert_close(vmap(vmap(per_sample_grads, inner), outer)(tables, *data), expected)


def test_strided_table():
    tables, *data = batch(torch.float32)
    function = bags(mode="sum", include_last_offset=True)
    args, in_dims = (tables[0].T.contiguous().T, *data), (None, 0, 0, 0)
    check(grad(lambda *args: function(*args).sin().sum()), *args, in_dims=in_dims)


@pytest.mark.parametrize("offsets", [OFFSETS[0], torch.tensor([0, LENGTH])], ids=["bags", "bag"])
@pytest.mark.parametrize("mode", MODES)
def test_batched_cotangent(mode, offsets):
    tables, indices, _, _ = batch(torch.float32)
    table = tables[0].requires_grad_()
    output = F.embedding_bag(indices[0], table, offsets, mode=mode, include_last_offset=True)
    cotangents = torch.randn(4, *output.shape)
    check(lambda v: torch.autograd.grad(output, table, v, retain_graph=True), cotangents)


@pytest.mark.parametrize("table_dim", [0, None])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("operand", "place", "value"),
    [(1, 2, ROWS), (1, 2, -1), (2, 0, 1), (2, 3, LENGTH + 1)],
    ids=["large index", "negative index", "first offset", "last offset"],
)
def test_out_of_range_raises_as_in_the_loop(operand, place, value, mode, table_dim):
    args = [tensor.clone() for tensor in batch(torch.float32)]
    args[operand][1, place] = value
    args[0] = args[0] if table_dim == 0 else args[0][0]
    for mapper in (loop, vmap):
        with pytest.raises(RuntimeError):
            mapper(bags(mode=mode), (table_dim, 0, 0, 0))(*args)


def test_decreasing_offsets_are_refused():
    tables, indices, offsets, scales = batch()
    with pytest.raises(RuntimeError, match="must not decrease"):
        vmap(bags())(tables, indices, offsets[:, [0, 3, 1]], scales)


def test_max_norm_shrinks_each_slices_table():
    check(bags(max_norm=0.5), *batch())


@needs_cuda
@pytest.mark.parametrize("mode", MODES)
def test_on_cuda(mode):
    assert_equals_eager(bags(mode=mode, padding_idx=1), [tensor.cuda() for tensor in batch()])
