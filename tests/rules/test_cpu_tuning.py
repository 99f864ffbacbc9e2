"""A choice that was timed on the CPU is not made for tensors that say they are elsewhere."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import jvp, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from batchrules import loop
from batchrules.authoring import aten
from batchrules.rules.distance import derivatives
from tests.helpers import rand


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ran = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ran.add(op.overloadpacket)
        return op(*args, **(kwargs or {}))


def distance_tangent(x):
    return jvp(lambda x: torch.cdist(x, x + 1, 1), (x,), (x,))


def bilinear(x):
    return F.bilinear(x, x, torch.arange(64.0).double().view(4, 4, 4))


def is_in_its_own_start(x):
    return torch.isin(x.round().sqrt(), x[0, :3].round().sqrt())


# A function, a kernel that tells the two methods apart, and whether it is the CPU's.
CHOICES = {
    "bilinear": (bilinear, aten._trilinear, False),
    "isin": (is_in_its_own_start, aten.searchsorted, False),
    "distance blocks": (distance_tangent, aten.split, True),
    "outer product": (lambda x: x[:, :1].mm(x[:1]), aten.bmm, False),
    "layer norm": (lambda x: F.layer_norm(x, [4], x[0]), aten.mul_, True),
}


@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.parametrize("is_cpu", [True, False])
def test_only_the_cpu_takes_its_tuned_method(name, is_cpu, monkeypatch):
    function, kernel, is_the_cpus = CHOICES[name]
    xs = rand(3, 8, 4)
    expected = loop(function)(xs)
    monkeypatch.setattr(derivatives, "_BLOCK_SIZE", 200)
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu, raising=False)
    with Kernels() as kernels:
        assert_close(vmap(function)(xs), expected)
    assert (kernel in kernels.ran) == (is_cpu == is_the_cpus)
