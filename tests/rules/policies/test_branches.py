import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.func import functionalize, grad, jacfwd, vmap
from torch.fx.experimental.proxy_tensor import make_fx

import batchrules
from tests.helpers import rand


def sine_or_cosine(x):
    return x.sin() if x.sum() > 0 else x.cos()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "transform",
    [lambda f: f, lambda f: grad(lambda x: f(x).sum()), jacfwd, functionalize, vmap],
    ids=["plain", "grad", "jacfwd", "functionalize", "vmap"],
)
def test_the_branch_that_all_slices_take(transform, sign):
    batchrules.check(transform(sine_or_cosine), sign * rand(3, 2, 4).abs())


@pytest.mark.parametrize("value", [True, 7, 2**62 + 1, 0.1, -0.0, math.inf, math.nan, 1 - 2j])
def test_item_keeps_type_and_value(value):
    seen = []
    dtype = {float: torch.float64, complex: torch.complex128}.get(type(value))
    vmap(lambda x: seen.append(x.item()) or x)(torch.full((3, 1), value, dtype=dtype))
    assert repr(seen) == repr([value])


def test_truth_may_agree_where_values_do_not():
    batchrules.check(lambda x: x * bool(x), torch.tensor([1.0, -2.0, math.nan]))


@pytest.mark.parametrize(
    ("read", "split"),
    [
        (bool, r"bool\(\) .* 4 slices disagree: True in 3, False in 1\."),
        (float, r"\.item\(\) .* 2.0 in 2, 0.0 in 1, 3.0 in 1\."),
        (lambda x: torch.equal(x, torch.tensor(3.0)), "torch.equal .* False in 3, True in 1"),
        (lambda x: torch.allclose(x, torch.tensor(2.0)), "allclose .* True in 2, False in 2"),
    ],
)
def test_disagreement_says_how_slices_split_and_what_to_do(read, split):
    with pytest.raises(RuntimeError, match=f"{split}.*torch.where.*batchrules.sequential"):
        vmap(lambda x: x * read(x))(torch.tensor([2.0, 0.0, 2.0, 3.0]))


def test_many_values_are_summarised():
    with pytest.raises(RuntimeError, match="3 in 1, and 96 more"):
        vmap(lambda x: x * x.item())(torch.arange(100))


def test_zeros_of_different_sign_disagree():
    with pytest.raises(RuntimeError, match="disagree"):
        vmap(lambda x: x * x.item())(torch.tensor([0.0, -0.0]))


@pytest.mark.parametrize("dim", [0, 1])
def test_slices_of_every_vmap_must_agree(dim):
    with pytest.raises(RuntimeError, match="6 slices disagree: True in 3, False in 3"):
        vmap(vmap(sine_or_cosine), dim)(torch.tensor([[1.0, 2, 3], [-1, -2, -3]]))


def test_empty_outer_batch():
    assert vmap(vmap(sine_or_cosine))(rand(0, 3, 2)).shape == (0, 3, 2)


@pytest.mark.parametrize("read", [bool, torch.Tensor.item])
@pytest.mark.parametrize("size", [0, 2])
def test_a_slice_must_hold_one_element(read, size):
    with pytest.raises(RuntimeError, match=r"ambiguous|cannot be converted"):
        vmap(read)(torch.ones(3, size))


@pytest.mark.parametrize("compare", [torch.equal, torch.allclose])
@pytest.mark.parametrize("other", [[1.0, 1.0], [1.0], [1.0, 1 + 1e-6], [1.0, math.nan]])
def test_comparisons_follow_eager(compare, other):
    def fn(a, b):
        return a * compare(a, b) + 2 * compare(b, b)

    batchrules.check(fn, torch.ones(3, 2), torch.tensor(other), in_dims=(0, None))


def test_assert_async_fails_if_any_slice_does():
    with pytest.raises(RuntimeError, match="negative"):
        vmap(lambda x: torch._assert_async(x >= 0, "negative") or x)(torch.tensor([1, -1, 1]))


def test_gaussian_nll_loss():
    gradients = grad(F.gaussian_nll_loss, argnums=(0, 2))
    batchrules.check(gradients, rand(3, 4), rand(3, 4), rand(3, 4).exp())
    with pytest.raises(ValueError, match="negative"):
        vmap(gradients)(rand(3, 4), rand(3, 4), -rand(3, 4).exp())


def test_distributions_validate_their_arguments():
    def log_prob(mean, scale, x):
        return torch.distributions.Normal(mean, scale, validate_args=True).log_prob(x).sum()

    batchrules.check(grad(log_prob), rand(3, 4), rand(3, 4).exp(), rand(3, 4))


def test_tracing_never_bakes_in_a_value():
    with pytest.raises(RuntimeError, match="data-dependent control flow"):
        make_fx(vmap(sine_or_cosine))(torch.ones(3, 2))
    with FakeTensorMode(), pytest.raises(RuntimeError, match="data-dependent control flow"):
        vmap(sine_or_cosine)(torch.ones(3, 2))


def test_the_family_can_be_excluded():
    with batchrules.installed(exclude=["branches"]), pytest.raises(RuntimeError, match="support"):
        vmap(sine_or_cosine)(torch.ones(3, 2))
