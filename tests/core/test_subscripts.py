"""``x[i]`` at a batched 0-d ``i``, under a transform whose wrapper hides that it is batched."""

import numpy as np
import pytest
import torch
from torch.func import grad, jacfwd, vmap
from torch.testing import assert_close

import batchrules
from tests.helpers import rand
from tests.models.helpers import plain_grad

TABLE = rand(4, 3)


def write_through_the_row(x, i):
    y = x * 2
    y[i].mul_(3)
    y[i][0] = 1
    return y


PICKS = {
    "row": lambda x, i: x[i],
    "negative": lambda x, i: x[-1 - i],
    "column": lambda x, i: x[:, i],
    "after_an_ellipsis": lambda x, i: x[None, ..., i],
    "two": lambda x, i: x[i, 2 - i],
    "beside_a_number": lambda x, i: x[1, i] + x[i, 0],
    "beside_a_list": lambda x, i: x[i, [2, 0]],
    "chained": lambda x, i: x[i][i],
    "computed": lambda x, i: x.flatten()[x.argmax()],
    "int32": lambda x, i: x[i.int()],
    "shared_table": lambda x, i: TABLE[i] * x,
    "written": write_through_the_row,
}


@pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)
@pytest.mark.parametrize("derivative", [grad, jacfwd])
def test_each_slice_takes_its_own_place(pick, derivative):
    def loss(x, i):
        return pick(x, i).sin().sum()

    x, i = rand(2, 3, 4, 3), torch.tensor([[0, 2, 1], [1, 1, 0]])
    expected = batchrules.loop(batchrules.loop(plain_grad(loss)))(x, i)
    assert_close(vmap(derivative(loss))(x[0], i[0]), expected[0])
    assert_close(vmap(vmap(derivative(loss)))(x, i), expected)


def gradients(pick, places=(0, 2, 1)):
    return vmap(grad(lambda x, i: pick(x, i).sum()))(rand(3, 4, 3), torch.tensor(places))


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, i: [x, -x, 2 * x][i],
        lambda x, i: x[:i, 0],
        lambda x, i: x[int(i)],
        lambda x, i: x[i.item()],
        lambda x, i: x * np.arange(3.0)[i],
        lambda x, i: x[:, [i, 0]],
    ],
)
def test_any_other_read_still_needs_agreement(pick):
    with pytest.raises((RuntimeError, TypeError), match=r"disagree|integer|data pointer"):
        gradients(pick)


def test_a_place_out_of_range_raises_and_leaves_nothing_behind():
    with pytest.raises((IndexError, RuntimeError)):
        gradients(lambda x, i: x[i], (0, 4, 1))
    with pytest.raises(IndexError):
        gradients(lambda x, i: x[:0][i])
    assert_close(gradients(lambda x, i: x[0])[:, 0], torch.ones(3, 3, dtype=torch.float64))


@pytest.mark.stock
def test_uninstalling_gives_tensors_their_own_method_back():
    with batchrules.installed():
        gradients(lambda x, i: x[i])
        assert [1, 2][torch.tensor(1)] == 2
    assert torch.Tensor.__index__ is torch._C.TensorBase.__index__
