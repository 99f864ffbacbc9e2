"""Families: their names, their rank, and when they yield to PyTorch."""

import pathlib
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch.func import vmap

import batchrules
from batchrules.authoring import Batched, Family, aten
from batchrules.core import registry
from batchrules.families import FAMILIES
from batchrules.rules.conv import pooling
from batchrules.testing import check_rule
from tests.helpers import rand, served
from tests.user_ops import name_of, new_op, project_rule


@pytest.fixture
def family():
    mine = Family("mine")
    yield mine
    mine.remove()


def doubled(x):
    return Batched(2 * x.move())


def test_a_rule_yields_to_pytorchs_own(family):
    family.rule(aten.neg)(doubled)
    assert vmap(torch.neg)(torch.ones(1)).item() == -1


def test_a_rule_with_a_reason_replaces_pytorchs_own(family):
    family.rule(aten.neg, replaces="has the wrong sign")(doubled)
    with served() as seen:
        assert vmap(torch.neg)(torch.ones(1)).item() == 2
    assert [entry.replaces for entry in seen] == ["has the wrong sign"]


@pytest.mark.parametrize("no_reason", [True, ""])
def test_replacing_takes_a_reason(family, no_reason):
    with pytest.raises(TypeError, match="must say what is wrong"):
        family.rule(aten.neg, replaces=no_reason)


def test_a_rule_does_not_yield_to_the_librarys(family):
    family.pointwise(aten.special_airy_ai)
    with served() as seen:
        batchrules.check(torch.special.airy_ai, rand(2, 3))
    assert [entry.family for entry in seen] == ["mine"]


def test_a_users_family_can_be_excluded_and_removed(family):
    op = new_op()
    family.rule(op)(project_rule)
    check_rule(op, rand(2, 3), rand(3, 4))
    with batchrules.installed(exclude=["mine"]), pytest.raises(AssertionError, match="fallback"):
        check_rule(op, rand(2, 3), rand(3, 4))
    family.remove()
    assert not any(entry.op.name() == name_of(op) for entry in registry.entries())


def test_every_family_of_the_library_has_one_place_in_the_table():
    assert len(set(FAMILIES)) == len(FAMILIES)
    declared = {d.family for d in registry.declarations() if d.family}
    assert declared <= set(FAMILIES), "add the family to batchrules/families.py"


def test_a_file_of_the_librarys_rules_works_in_a_users_project(tmp_path):
    copy = tmp_path / "my_rules.py"
    source = pathlib.Path(pooling.__file__).read_text()
    copy.write_text(source.replace('Family("pooling")', 'Family("my_pooling")'))
    pooled, indices = F.max_pool2d(rand(3, 2, 4, 4), 2, return_indices=True)

    def unpool():
        batchrules.check(lambda x, at: F.max_unpool2d(x, at, 2), pooled, indices)

    with batchrules.installed(exclude=["pooling"]):
        with pytest.raises(AssertionError, match="fallback"):
            unpool()
        family = runpy.run_path(str(copy))["family"]
        try:
            with served() as seen:
                unpool()
        finally:
            family.remove()
    assert {entry.family for entry in seen} == {"my_pooling"}
