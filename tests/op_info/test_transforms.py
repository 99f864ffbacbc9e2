"""Every OpInfo under every transform: nothing wrong, nothing raised, nothing looped."""

import collections
import os

import pytest
import torch

from batchrules.core import older_vmap
from tests.helpers import served
from tools import device
from tools.op_info import transforms
from tools.op_info.samples import all_ops, main_dtype
from tools.op_info.trials import Effort, outcomes
from tools.op_info.unbatchable import is_unbatchable
from tools.sizes import goes_by_size, sizes_ignored

pytestmark = pytest.mark.filterwarnings("ignore")

if os.environ.get("BATCHRULES_ALL_SAMPLES"):
    EVERY_OP, OUR_OPS, OTHER_DTYPES = Effort(None, 32), Effort(None, 64), Effort(None, 8)
    LIGHT = Effort(None, 8), Effort(16, 32), Effort(4, 4)
    OLDER_STEP = 1
else:
    EVERY_OP, OUR_OPS, OTHER_DTYPES = Effort(4, 8), Effort(16, 32), Effort(2, 4)
    # For the transforms that reach the same rules as the others, by another way.
    LIGHT = Effort(2, 4), None, None
    # Each of the older vmap's transforms takes another third of the ops.
    OLDER_STEP = 3
PASSES = ("right", "ill-conditioned")
DTYPES = (torch.float32, torch.bfloat16, torch.complex128, torch.int64)


def ops(transform):
    names = [name for name, op in all_ops().items() if transform.applies_to(op)]
    return pytest.mark.parametrize("name", [name for name in names if not is_unbatchable(name)])


def in_every_dtype(name, transform, effort, other_dtypes):
    op = all_ops()[name]
    yield from outcomes(name, transform, main_dtype(op), effort)
    for dtype in DTYPES if other_dtypes else ():
        if dtype in op.supported_dtypes(device.name()) and dtype != main_dtype(op):
            yield from outcomes(name, transform, dtype, other_dtypes)


def check(name, transform, efforts=(EVERY_OP, OUR_OPS, OTHER_DTYPES)):
    every_op, our_ops, other_dtypes = efforts
    op = all_ops()[name]
    with served() as our_rules:
        found = list(outcomes(name, transform, main_dtype(op), every_op))
    found = found or list(outcomes(name, transform, main_dtype(op), OUR_OPS))
    assert found, "no sample runs in the loop"
    if our_rules and our_ops:
        found += in_every_dtype(name, transform, our_ops, other_dtypes)
    if any(map(goes_by_size, our_rules)):
        with sizes_ignored(False):
            found += in_every_dtype(name, transform, our_ops or every_op, other_dtypes)

    faults = [f"{verdict}: {detail}" for verdict, detail in found if verdict not in PASSES]
    if faults:
        counts = dict(collections.Counter(outcome.verdict for outcome in found))
        pytest.fail("\n".join([str(counts), *faults[:3]]), pytrace=False)


@ops(transforms.VMAP)
def test_vmap(name):
    check(name, transforms.VMAP)


@ops(transforms.IN_PLACE)
def test_vmap_inplace(name):
    check(name, transforms.IN_PLACE)


@ops(transforms.NESTED)
def test_vmapvmap(name):
    check(name, transforms.NESTED)


@ops(transforms.VMAP_VJP)
def test_vmapvjp(name):
    check(name, transforms.VMAP_VJP)


@ops(transforms.NESTED_VJP)
def test_vmapvmapvjp(name):
    """As in per-sample gradients of an ensemble."""
    check(name, transforms.NESTED_VJP, (EVERY_OP, None, None))


@ops(transforms.IN_PLACE_VJP)
def test_vmapvjp_inplace(name):
    check(name, transforms.IN_PLACE_VJP)


@ops(transforms.COTANGENT)
def test_vmapvjp_has_batch_rule(name):
    """Only the cotangent is batched, so the backward ops of an ordinary graph need rules."""
    check(name, transforms.COTANGENT)


@ops(transforms.VJP_VMAP)
def test_vjpvmap(name):
    check(name, transforms.VJP_VMAP)


@ops(transforms.VMAP_JVP)
def test_vmapjvp(name):
    check(name, transforms.VMAP_JVP)


@ops(transforms.NESTED_JVP)
def test_vmapvmapjvp(name):
    check(name, transforms.NESTED_JVP, LIGHT)


@ops(transforms.IN_PLACE_JVP)
def test_vmapjvp_inplace(name):
    check(name, transforms.IN_PLACE_JVP)


@ops(transforms.JVP_GRAD)
def test_jvpgrad(name):
    check(name, transforms.JVP_GRAD, LIGHT)


@ops(transforms.VMAP_JVP_GRAD)
def test_vmapjvpgrad(name):
    check(name, transforms.VMAP_JVP_GRAD, LIGHT)


@pytest.fixture(scope="module")
def older_loops_raise():
    with older_vmap.watched():
        yield


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        pytest.param(transform, name, id=f"{transform.name}-{name}")
        for number, transform in enumerate(transforms.OLDER)
        for name in ops(transform).args[1][number % OLDER_STEP :: OLDER_STEP]
    ],
)
def test_older_vmap(older_loops_raise, transform, name):
    check(name, transform, LIGHT)
