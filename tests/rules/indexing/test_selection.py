"""Shapes that depend on the data, under stock vmap, where the slices agree on them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import batchrules
from batchrules.testing.checks import check_nested
from tests.helpers import check_refusal, rand


def masks(*batch, shape=(3, 4), count=5):
    """Each slice has ``count`` ones, in its own places."""
    size = torch.Size(shape).numel()
    return (rand(*batch, size).argsort(-1) < count).view(*batch, *shape)


def write_back(x, mask):
    y = x.cos()
    y[mask] = y[mask].flip(0) * 2
    return y


SELECTIONS = {
    "index": lambda x, mask: x[mask],
    "index_behind": lambda x, mask: torch.stack([x, -x])[:, mask],
    "index_in_front": lambda x, mask: torch.stack([x, -x], -1)[mask, 1:],
    "index_with_others": lambda x, mask: torch.stack([x, -x])[torch.tensor([[1], [0]]), mask],
    "masked_select": torch.masked_select,
    "masked_select_broadcast": lambda x, mask: x[0].masked_select(mask),
    "nonzero": lambda x, mask: x.sum() * mask.nonzero(),
    "nonzero_as_tuple": lambda x, mask: x[mask.nonzero(as_tuple=True)],
    "where": lambda x, mask: x[torch.where(mask)],
    "argwhere": lambda x, mask: x.sum() * (x * mask).argwhere(),
    "write_back": write_back,
}
each_selection = pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)


@each_selection
@pytest.mark.parametrize("count", [0, 5, 12])
def test_equal_counts_are_batched(select, count):
    x, mask = rand(2, 3, 4), masks(2, count=count)
    batchrules.check(select, x, mask)
    batchrules.check(select, x.movedim(0, 2), mask.movedim(0, 1), in_dims=(2, 1))


@each_selection
def test_nested_vmaps(select):
    check_nested(select, (rand(2, 3, 3, 4), masks(2, 3)), [0, 0], name="select")
    check_nested(select, (rand(2, 3, 3, 4), masks(2)), [0, (0, None)], name="select")


@each_selection
def test_derivatives_equal_plain_autograd(select):
    def loss(x, mask):
        return select(x, mask).sin().sum()

    x, mask, tangent = rand(4, 3, 4).requires_grad_(), masks(4), rand(4, 3, 4)
    (expected,) = torch.autograd.grad(sum(map(loss, x, mask)), x)
    assert_close(vmap(grad(loss))(x, mask), expected)
    assert_close(torch.autograd.grad(vmap(loss)(x, mask).sum(), x)[0], expected)
    slopes = vmap(lambda x, mask, t: jvp(lambda x: loss(x, mask), (x,), (t,))[1])(x, mask, tangent)
    assert_close(slopes, (expected * tangent).sum((1, 2)))


def test_a_shared_tensor_under_a_batched_mask():
    batchrules.check(lambda x, mask: x[mask], rand(3, 4), masks(5), in_dims=(None, 0))


def test_slices_of_no_dims():
    batchrules.check(torch.nonzero, rand(3))
    batchrules.check(lambda x: x[x.abs() > 0], rand(3))
    batchrules.check(lambda x: x[:, x.sum() < 99, [1, 0]], rand(3, 2, 4))
    batchrules.check(lambda x: x.masked_select(x.abs() < 0), rand(3))


@pytest.mark.parametrize("fn", [lambda x: x[x > 0], torch.nonzero, torch.unique])
def test_unequal_counts_point_to_the_vmap_that_regroups(fn):
    with pytest.raises(RuntimeError, match=r"slices disagree.*batchrules\.vmap"):
        vmap(fn)(torch.tensor([[1, 1, 0], [1, 2, 3]]))


def test_bad_masks_are_refused_as_in_the_loop():
    check_refusal(lambda x, mask: x[mask], rand(2, 4, 3), masks(2))
    check_refusal(torch.masked_select, rand(2, 3, 4), masks(2).float())


def test_a_number_goes_under_unequal_masks():
    def clip(x):
        y = x * 2
        y[x < 0] = 0.5
        return y.square().sum()

    x = rand(6, 5)
    assert_close(vmap(grad(clip))(x), 8 * x.relu())


@given(
    shape=st.lists(st.integers(1, 5), max_size=3),
    dtype=st.sampled_from([torch.int64, torch.float32, torch.bool, torch.uint8, torch.bfloat16]),
    function=st.sampled_from([torch.unique, torch.unique_consecutive]),
    extras=st.tuples(st.booleans(), st.booleans()),
    data=st.data(),
)
def test_unique_equals_the_loop(shape, dtype, function, extras, data):
    dim = data.draw(st.sampled_from([None, *range(-len(shape), len(shape))]))
    first = torch.randint(2 if dtype == torch.bool else 3, shape)
    # Mirroring the values or the places keeps the count of distinct ones.
    x = torch.stack([first, first.max() - first, first.flip(list(range(len(shape))))]).to(dtype)
    options = {"return_inverse": extras[0], "return_counts": extras[1], "dim": dim}
    batchrules.check(lambda x: function(x, **options), x)


@pytest.mark.parametrize("alike", [0, 2, 15, 16, 39])
def test_unique_rows_that_begin_alike_in_one_slice(alike):
    x = rand(3, 5, 40)
    x[1, :, :alike] = 1
    x = torch.cat([x, x[:, :2]], 1)
    batchrules.check(lambda x: x.unique(return_inverse=True, return_counts=True, dim=0), x)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("end", ["min", "max"])
@pytest.mark.parametrize("step", [1, 20])
def test_unique_labels_at_the_ends_of_their_range(dtype, end, step):
    def summary(x):
        return x.unique(return_inverse=True, return_counts=True)

    offsets = torch.tensor([[0, 3, 3, 1, 0, 0, 1], [5, 5, 2, 4, 2, 2, 2]]) * step
    xs = (getattr(torch.iinfo(dtype), end) + (offsets if end == "min" else -offsets)).to(dtype)
    assert_close(vmap(summary)(xs), batchrules.loop(summary)(xs))


def test_unique_keeps_each_nan_and_takes_empty_slices():
    def everything(x):
        return x.unique(return_inverse=True, return_counts=True)

    nan = torch.nan
    batchrules.check(everything, torch.tensor([[nan, 1, nan, 1], [3, 2, 2, nan]]))
    batchrules.check(everything, rand(2, 0, 3))
