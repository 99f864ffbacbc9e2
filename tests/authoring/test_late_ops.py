"""Rules for ops whose library is imported later."""

import itertools

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

import batchrules
from batchrules.authoring import Batched, Family
from batchrules.testing import check_rule
from tests.helpers import rand, registered, served

_numbers = itertools.count()


@pytest.fixture
def name():
    return f"latelib{next(_numbers)}::twice"


@pytest.fixture
def family():
    late = Family("late")
    yield late
    late.remove()


def define(name):
    @torch.library.custom_op(name, mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(lambda x: 2 * x)
    return twice


def twice_rule(x):
    return Batched(2 * x.move())


@pytest.mark.parametrize("steps", ["rule op install", "rule install op", "install rule op"])
def test_a_rule_takes_effect_once_its_op_is_defined(family, name, steps):
    batchrules.uninstall()
    actions = {
        "rule": lambda: family.rule(name)(twice_rule),
        "op": lambda: define(name),
        "install": batchrules.install,
    }
    op = {step: actions[step]() for step in steps.split()}["op"]
    with served() as seen:
        batchrules.check(op, rand(3, 2))
    assert [entry.family for entry in seen] == ["late"]
    check_rule(op, rand(2))


def test_so_does_a_rewrite_and_it_may_hand_the_call_on(family, name):
    family.rewrite(name)(lambda x: 2 * x if x.dim() == 0 else NotImplemented)
    family.rule(name)(twice_rule)
    op = define(name)
    assert_close(vmap(grad(op))(torch.zeros(3)), torch.full((3,), 2.0))
    batchrules.check(op, rand(3, 2))


def test_a_rule_outside_a_family_waits_for_a_library_that_is_not_loaded(name):
    with registered(batchrules.rule(name), twice_rule):
        batchrules.check(define(name), rand(3, 2))


def test_the_first_call_may_be_traced(family, name):
    family.rule(name)(twice_rule)
    op, x = define(name), rand(3, 2)
    assert_close(torch.compile(vmap(op), backend="aot_eager", fullgraph=True)(x), 2 * x)


def test_explain_sees_the_first_call_served(family, name):
    family.rule(name)(twice_rule)
    op = define(name)
    with batchrules.explain() as report:
        vmap(op)(rand(3, 2))
    assert [(row.op, row.kind) for row in report] == [(name, "served")]


@pytest.mark.parametrize("by_family", [True, False])
def test_it_can_be_excluded_beforehand(family, name, by_family):
    family.rule(name)(twice_rule)
    with batchrules.installed(exclude=["late" if by_family else name]):
        op = define(name)
        batchrules.core.registry.load_families()
        with pytest.raises(RuntimeError, match="fallback"):
            vmap(op)(rand(3, 2))
    batchrules.check(op, rand(3, 2))


def test_uninstalling_leaves_nothing_for_it_in_the_dispatcher(family, name):
    family.rule(name)(twice_rule)
    batchrules.uninstall()
    assert name not in torch._C._dispatch_get_all_op_names()


def test_a_function_that_does_not_fit_is_reported_once_by_the_first_call(family, name):
    family.rule(name)(lambda x, y: x)
    op = define(name)
    with pytest.raises(TypeError, match="do not fit"):
        vmap(op)(rand(3, 2))
    with pytest.raises(RuntimeError, match="fallback"):
        vmap(op)(rand(3, 2))


def test_a_misspelt_aten_op_is_not_waited_for(family):
    with pytest.raises(ValueError, match="Did you mean 'cumsum'"):
        family.rule("aten::cumsun")
