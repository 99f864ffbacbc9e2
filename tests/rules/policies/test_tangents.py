import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import jacobian
from torch.autograd.functional import jvp as plain_jvp
from torch.func import jacfwd, jvp, vmap
from torch.testing import assert_close

from batchrules import loop
from tests.helpers import rand

WEIGHT = torch.linspace(-1, 1, 16, dtype=torch.float64).view(4, 4)
# Linear ops, which hand a shared tangent on.
TEMPORARIES = {
    "clone": torch.clone,
    "sum": lambda x: x + 1,
    "product": lambda x: 2 * x,
    "matmul": lambda x: x @ WEIGHT,
    "linear": lambda x: F.linear(x, WEIGHT, WEIGHT[0]),
    "convolution": lambda x: F.conv1d(x[0], WEIGHT[:2, :3, None]),
    "pooling": lambda x: F.avg_pool1d(x, 2),
    "reduction": lambda x: x.sum(0),
    "cat": lambda x: torch.cat([x, x]),
    "index": lambda x: x[:, [0, 2]],
    "repeat": lambda x: x.repeat(1, 2, 1),
    "reshape that copies": lambda x: x.mT.reshape(-1),
    "contiguous": lambda x: x.mT.contiguous(),
    "view of a sum": lambda x: (x + 1)[0].T,
}
temporaries = pytest.mark.parametrize("temporary", TEMPORARIES.values(), ids=TEMPORARIES)


@temporaries
@pytest.mark.parametrize("in_dim", [0, -1])
def test_a_temporary_can_be_updated_in_place_although_the_tangent_is_shared(temporary, in_dim):
    # Both are views, as a part of a data set is.
    xs, tangent = rand(6, 2, 3, 4)[:5].movedim(0, in_dim), rand(2, 2, 3, 4)[1]
    got = vmap(lambda x: jvp(lambda x: temporary(x).sin_(), (x,), (tangent,)), in_dim)(xs)
    expected = loop(lambda x: plain_jvp(lambda x: temporary(x).sin(), x, tangent), in_dim)(xs)
    assert_close(got, expected)


@temporaries
def test_a_temporary_can_be_updated_in_place_under_vmap_of_jacfwd(temporary):
    xs = rand(5, 2, 3, 4)
    expected = loop(lambda x: jacobian(lambda x: temporary(x).sin(), x))(xs)
    assert_close(vmap(jacfwd(lambda x: temporary(x).sin_()))(xs), expected)


def test_a_write_to_a_view_reaches_the_tangent_of_its_base():
    def f(x):
        y = x + 1
        y[1:].sin_()
        return y

    xs = rand(3, 4)
    assert_close(vmap(jacfwd(f))(xs), loop(lambda x: jacobian(f, x))(xs))


def test_a_clone_can_be_updated_in_place_at_any_size():
    xs = rand(30, 200)
    assert_close(vmap(jacfwd(lambda x: x.clone().sin_()))(xs), xs.cos().diag_embed())


@pytest.mark.parametrize("temporary", [torch.clone, lambda x: x + 0])
def test_the_second_derivative_passes_through_the_temporary(temporary):
    xs = rand(3)
    assert_close(vmap(jacfwd(jacfwd(lambda x: temporary(x).sin_())))(xs), -xs.sin())
