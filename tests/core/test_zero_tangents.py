"""Arithmetic on zero tangents gives what PyTorch's kernels give, without the meta device."""

import itertools
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import hessian, jacfwd, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import batchrules

OPS = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "add twice": lambda a, b: torch.add(a, b, alpha=2),
    "sub half": lambda a, b: torch.sub(a, b, alpha=0.5),
    "sub true": lambda a, b: torch.sub(a, b, alpha=True),
}
DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.complex64


def zeros():
    shapes = (), (3,), (2, 1), (0, 3)
    pairs = itertools.product(shapes, DTYPES)
    return [torch._efficientzerotensor(shape, dtype=dtype) for shape, dtype in pairs]


def others():
    matrix = torch.tensor([[1.0, math.nan], [-0.0, math.inf], [0.1, 3.0]])
    tensors = matrix.T, matrix[0, 0].double(), matrix[:, 1].half(), torch.arange(3), torch.ones(5)
    return [*tensors, *zeros()[::3]]


def outcome(op, a, b):
    try:
        result = op(a, b)
    except (RuntimeError, ValueError):
        return "raises"
    is_alias = any(result is x or result._base is x for x in (a, b))
    facts = result.dtype, result.shape, result.stride(), result._is_zerotensor(), is_alias
    return facts, str(result.clone().tolist())


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_results_equal_pytorchs(op):
    pairs = list(itertools.product(zeros(), others()))
    pairs += [(b, a) for a, b in pairs]
    with batchrules.installed(exclude=["tangents"]):
        expected = [outcome(op, *pair) for pair in pairs]
    with batchrules.installed():
        for pair, stock in zip(pairs, expected, strict=True):
            assert outcome(op, *pair) == stock, pair


NUMBERS = 2, 0.1, True, 1j


@pytest.mark.parametrize("name", ["add", "mul", "add twice"])
def test_a_number_promotes_as_beside_ordinary_zeros(name):
    op = OPS[name]
    with batchrules.installed():
        for zero, number in itertools.product(zeros(), NUMBERS):
            dense = torch.zeros(zero.shape, dtype=zero.dtype)
            if outcome(op, dense, number) == "raises":  # Since torch 2.14.
                assert (zero.dtype, number) == (torch.bfloat16, 1j)
                continue
            torch.testing.assert_close(op(zero, number).clone(), op(dense, number))
            torch.testing.assert_close(op(number, zero).clone(), op(number, dense))


def tangent_of(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x + 1))).tangent


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_the_tangent_of_a_number_is_still_zero_outside_transforms(op, dtype):
    """That tangent is a number itself, and reaches a Python kernel as one."""
    for number, shape, order in itertools.product(NUMBERS, [(), (2,)], [1, -1]):

        def tangent(x, _, number=number, order=order):
            return tangent_of(lambda x: op(*(x, number)[::order]), x)

        x = torch.full(shape, 3, dtype=dtype)
        with batchrules.installed(exclude=["tangents"]):
            expected = outcome(tangent, x, x)
        with batchrules.installed():
            assert outcome(tangent, x, x) == expected, (number, shape, order)


def energy(x, weight):
    return ((x * weight + weight).sin() / weight - weight).prod()


class Devices(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result):
            self.seen.add(result.device.type)
        return result


@pytest.mark.parametrize(
    ("exclude", "expected"), [([], {"cpu"}), (["tangents"], {"cpu", "meta"})], ids=["ours", "stock"]
)
def test_the_meta_device_is_spared(exclude, expected):
    with batchrules.installed(exclude), Devices() as devices:
        jacfwd(energy)(torch.rand(3), torch.rand(3))
    assert devices.seen == expected


def test_hessians_and_their_gradients_equal_plain_autograds():
    x, weight = torch.rand(4, 3, dtype=torch.float64), torch.rand(3, dtype=torch.float64) + 1
    weight.requires_grad_()
    plain = torch.autograd.functional.hessian
    expected = torch.stack(
        [plain(lambda x: energy(x, weight), row, create_graph=True) for row in x]
    )
    with batchrules.installed():
        actual = vmap(hessian(energy), (0, None))(x, weight)
        torch.testing.assert_close(actual, expected)
        gradients = (torch.autograd.grad(y.square().sum(), weight) for y in (actual, expected))
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_traced_jacobian_serves_other_inputs(mode):
    x, weight, other, more = torch.rand(4, 3) + 1
    with batchrules.installed():
        graph = make_fx(lambda x, w: jacfwd(energy)(x, w), tracing_mode=mode)(x, weight)
    expected = torch.autograd.functional.jacobian(lambda x: energy(x, more), other)
    torch.testing.assert_close(graph(other, more), expected)
