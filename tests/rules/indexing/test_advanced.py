import itertools

import pytest
import torch
from torch import tensor as T
from torch.func import grad, vmap
from torch.testing import assert_close

import batchrules
from batchrules.authoring import aten
from batchrules.testing import check_rule
from tests.helpers import rand
from tests.rules.indexing.helpers import check_outcome

# One letter per index: a colon, a vector, a column, a scalar, and masks of one and two dims.
SHARED = {":": None, "m": T([True, False, True]), "M": torch.eye(3).bool() & T([True, True, False])}
BATCHED = {"i": T([[0, 1], [2, -3]]), "j": T([[[2], [0]], [[1], [2]]]), "s": T([1, -1])}


def assign(x, index, value):
    x[index] = value
    return x


@pytest.mark.parametrize(
    "pattern", [":i", "::i", ":ij", "i:i", "s:i", ":j:i", "Mi", "iM", "M:i", ":mi"]
)
@pytest.mark.parametrize("op", [aten.index.Tensor, aten.index_put.default, aten.index_put_.default])
def test_the_batch_and_the_values_land_in_their_place(op, pattern):
    def call(x, values, which):
        indices = [
            SHARED[c] if c in SHARED else BATCHED[c].index_select(0, which)[0] for c in pattern
        ]
        return op(x, indices) if op is aten.index.Tensor else op(x, indices, values)

    shape = aten.index(
        rand(3, 3, 3, 3), [SHARED[c] if c in SHARED else BATCHED[c][0] for c in pattern]
    ).shape
    args = rand(2, 3, 3, 3, 3), rand(2, *shape), T([[0], [1]])
    for in_dims in itertools.product((0, None), repeat=3):
        if in_dims[0] == 0 or (0 in in_dims and op is not aten.index_put_.default):
            given = (arg[0] if dim is None else arg for arg, dim in zip(args, in_dims, strict=True))
            batchrules.check(call, *given, in_dims=in_dims)


def test_assigning_columns_does_not_transpose_them():
    put = vmap(lambda x, i: assign(x, (slice(None), i), T([[1.0, 2], [3, 4]])))
    result = put(torch.zeros(2, 2, 2), T([[0, 1], [1, 0]]))
    assert result.tolist() == [[[1, 2], [3, 4]], [[2, 1], [4, 3]]]


@pytest.mark.parametrize(
    ("leading", "mask", "value"),
    [
        (0, (2, 3, 4), ()),
        (0, (2, 3), (4,)),
        (1, (3,), (2, 1, 4)),
        (1, (3, 4), (1,)),
        (2, (4,), (3, 1)),
    ],
)
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_batched_mask_with_the_same_values_everywhere(leading, mask, value, accumulate):
    def put(x, mask, value):
        return aten.index_put(x, [*[None] * leading, mask], value, accumulate)

    check_rule(put, rand(2, 3, 4), rand(*mask) > 0, rand(*value))


@pytest.mark.parametrize("pattern", ["ms", "sm", "m:s", "Ms"])
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_batched_mask_beside_a_single_index(pattern, accumulate):
    def put(x, mask, place, value):
        named = {":": None, "m": mask[0], "M": mask, "s": place}
        return aten.index_put(x, [named[letter] for letter in pattern], value, accumulate)

    args = rand(4, 3, 3, 3), rand(4, 3, 3) > 0, T([0, -1, 2, 1]), rand(4)
    batchrules.check(put, *args)
    batchrules.check(grad(lambda *args: put(*args).sin().sum(), (0, 3)), *args)


def test_assigning_a_number_under_a_batched_mask():
    assert vmap(lambda x: assign(x, x < 0, 0))(T([[-1, 2], [-3, -4]])).tolist() == [[0, 2], [0, 0]]


def test_gradients_under_a_batched_mask():
    def loss(x, value):
        return (assign(x.clone(), x < 0, value) * T([1.0, 10])).sum()

    gradients = vmap(grad(loss, (0, 1)), (0, None))(T([[-1.0, 2], [-3, -4]]), T(5.0))
    assert_close(gradients, (T([[0.0, 10], [0, 0]]), T([1.0, 11])))


def test_a_list_of_values_needs_as_many_places_in_each_slice():
    put = vmap(lambda x, mask: assign(x, mask, T([1.0, 2])))
    masks = T([[True, True, False], [True, False, True]])
    assert put(torch.zeros(2, 3), masks).tolist() == [[1, 2, 0], [1, 0, 2]]

    masks[0, 2], x = True, torch.zeros(2, 3)
    with pytest.raises(RuntimeError, match=r"disagree.*batchrules.vmap.*masked_scatter"):
        put(x, masks)
    assert not x.any()


@pytest.mark.parametrize(
    ("mask", "value"),
    [
        ((3,), rand()),
        ((2, 3, 1), rand()),
        ((2,), rand(2)),
        ((2,), rand(3).float()),
        ((2,), rand(1, 1, 3)),
    ],
)
def test_a_batched_mask_is_refused_as_in_the_loop(mask, value):
    masks = torch.ones(2, *mask, dtype=torch.bool)
    check_outcome(lambda x, mask: x.index_put_((mask,), value), rand(2, 2, 3), masks)
