"""Each family name of release 0.1.0 still excludes what it excluded then.

A line of ``families_2.13.txt`` is an op, a kind, and the families that served it, in the order
tried. ``families_2.14.txt`` has the lines that differ on that torch. Both are frozen: later rules
and families come on top of them.
"""

import contextlib
import importlib
from pathlib import Path

import pytest

import batchrules
from batchrules._torch.support import RELEASE
from batchrules.core import dispatch, registry

# These define ops that have rules, on the releases that have them.
for module in (
    "torch.distributed._functional_collectives",
    "torch.nn.modules.linear_cross_entropy",
):
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(module)


def read(release):
    text = Path(__file__).with_name(f"families_{release}.txt").read_text()
    return {(op, kind): families for op, kind, *families in map(str.split, text.splitlines())}


def slots(entries):
    found = {}
    for entry in entries:
        slot = entry.op.name().removeprefix("aten::"), entry.kind
        found.setdefault(slot, []).append(entry.family)
    return found


RELEASED = read("2.13") | (read("2.14") if RELEASE >= (2, 14) else {})
NAMES = sorted({family for families in RELEASED.values() for family in families})


@pytest.fixture
def served():
    registry.load_families()
    now = slots(dispatch.active_entries())
    # Another torch may lack an op, or have a rule of its own, to which ours yields.
    is_recorded = RELEASE in ((2, 13), (2, 14))
    return {slot: now.get(slot, []) for slot in RELEASED if slot in now or is_recorded}


def test_every_released_name_is_a_family():
    assert len(NAMES) == 51
    assert set(NAMES) <= set(registry.families())


def test_families_serve_their_ops_in_the_released_order(served):
    now = {
        slot: [family for family in dict.fromkeys(families) if family in RELEASED[slot]]
        for slot, families in served.items()
    }
    assert now == {slot: RELEASED[slot] for slot in served}


@pytest.mark.parametrize("name", NAMES)
def test_excluding_a_family_takes_its_entries_and_no_others(name):
    registry.load_families()
    before = set(dispatch.active_entries())
    with batchrules.installed(exclude=[name]):
        lost = before - set(dispatch.active_entries())

    def is_named(entry):  # "addmm" is also an op, and excludes every family's rules for it.
        return entry.op.name().split(".")[0] == f"aten::{name}"

    assert {entry for entry in before if entry.family == name} <= lost
    assert [entry for entry in lost if entry.family != name and not is_named(entry)] == []
