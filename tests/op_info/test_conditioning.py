"""The suite leaves a call out where rounding alone explains the miss, and nowhere else."""

import pytest
import torch

import batchrules
from batchrules import Batched
from batchrules.authoring import aten
from tests.helpers import registered
from tools.op_info.samples import Sample
from tools.op_info.transforms import of_values
from tools.op_info.trials import judge, ways_to_batch
from tools.rule_examples import Call


def verdict(op, rule, value, dtype):
    x = torch.full((2,), value, dtype=dtype)
    sample = Sample("", "", Call(op, x))
    comparison = of_values(sample, [[x] * len(sample.versions[0])], set())
    with registered(batchrules.rule(op), lambda x: Batched(rule(x.value), x.dim)):
        return judge(sample, comparison, ways_to_batch(comparison)[0]).verdict


def rounds_first(x):
    return (x * (1 + torch.finfo(x.dtype).eps)).sin()


def test_one_more_rounding_of_a_large_angle_is_left_out():
    assert verdict(aten.sin.default, rounds_first, 1e4, torch.float32) == "ill-conditioned"


@pytest.mark.parametrize("angle", [1, 1e4])
def test_another_function_is_wrong_however_ill_conditioned(angle):
    assert verdict(aten.sin.default, torch.cos, angle, torch.float32) == "wrong"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_jump_excuses_nothing(dtype):
    assert verdict(aten.floor.default, lambda x: x.ceil() - 1, 3, dtype) == "wrong"
