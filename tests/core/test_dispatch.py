"""Installing, uninstalling, and the stack of rules."""

import concurrent.futures
import gc
import warnings

import pytest
import torch
from torch.func import vmap

import batchrules
from batchrules import Batched
from batchrules._torch import dispatcher
from batchrules.core import dispatch, registry
from tests.helpers import rand, registered

pytestmark = pytest.mark.stock
aten = torch.ops.aten


def dispatcher_state():
    registry.load_families()
    vmap(torch.neg)(rand(2))  # PyTorch registers a few kernels on its first vmap call.
    return {entry.op: torch._C._dispatch_dump(entry.op.name()) for entry in registry.entries()}


def has_rule(op):
    return any((entry.op, entry.kind) == (op, "rule") for entry in dispatch.active_entries())


def negated(x=1.0):
    return vmap(torch.neg)(torch.tensor([x])).item()


def times(factor):
    return lambda x: Batched(x.value * factor, x.dim)


def test_install_is_silent_and_idempotent_and_uninstall_restores_the_dispatcher(capfd):
    before = dispatcher_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batchrules.install()
        once = dispatcher_state()
        batchrules.install()
    assert dispatcher_state() == once != before
    batchrules.uninstall()
    batchrules.uninstall()
    assert dispatcher_state() == before
    assert capfd.readouterr() == ("", "")


def test_installed_goes_back_to_how_things_were():
    with batchrules.installed():
        with pytest.raises(KeyError), batchrules.installed(exclude=["distance"]):
            assert not has_rule(aten._cdist_backward.default)
            raise KeyError
        assert has_rule(aten._cdist_backward.default)
    assert not dispatch.active_entries()


@pytest.mark.parametrize("decorator", [batchrules.installed, batchrules.installed()])
def test_installed_decorates_with_or_without_parentheses(decorator):
    assert decorator(has_rule)(aten._cdist_backward.default)
    assert not dispatch.active_entries()


@pytest.mark.parametrize(
    "name",
    ["distance", "_cdist_backward", "aten::_cdist_backward", aten._cdist_backward],
    ids=str,
)
def test_exclude_takes_families_and_ops(name):
    batchrules.install(exclude=[name])
    assert not has_rule(aten._cdist_backward.default)
    assert has_rule(aten.grid_sampler_2d.default)
    batchrules.install()
    assert has_rule(aten._cdist_backward.default)


def test_a_misspelt_exclusion_installs_nothing():
    with pytest.raises(ValueError, match=r"Did you mean .*'distance'"):
        batchrules.install(exclude=["distanse"])
    assert not dispatch.is_installed()


def test_rules_take_effect_whenever_registered_and_stack():
    with registered(batchrules.rule(aten.neg), times(2)):
        assert negated() == -1
        batchrules.install()
        assert negated() == 2
        with registered(batchrules.rule(aten.neg), times(3)):
            assert negated() == 3
        with registered(batchrules.rule(aten.neg), lambda x: NotImplemented):
            assert negated() == 2
    assert negated() == -1


def test_a_users_rule_goes_before_ours_and_can_hand_the_call_on():
    calls = []

    def decline(x1, x2, p, mode):
        calls.append(p)
        return NotImplemented

    with registered(batchrules.rule(aten._cdist_forward), decline), batchrules.installed():
        batchrules.check(lambda x: torch.cdist(x, x, 3), rand(2, 4, 3))
    assert calls == [3]


def test_threads_install_and_uninstall_while_others_use_vmap():
    x = rand(3, 4, 2)
    expected = torch.cdist(x, x)

    def work(index):
        for _ in range(4):
            if index % 2:
                with batchrules.installed():
                    pass
            else:
                for _ in range(20):
                    torch.testing.assert_close(vmap(torch.cdist)(x, x), expected)

    before = dispatcher_state()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert dispatcher_state() == before


def test_a_torch_that_does_not_fit_gets_one_clear_error(monkeypatch):
    before = dispatcher_state()
    with monkeypatch.context() as patch:
        patch.delattr(torch._C._functorch, "pop_dynamic_layer_stack")
        with pytest.raises(RuntimeError, match=r"does not support torch .* Nothing was installed"):
            batchrules.install()
    assert dispatcher_state() == before


def test_a_failure_halfway_leaves_nothing_installed(monkeypatch):
    before = dispatcher_state()
    override, budget = dispatcher.Override, iter(range(5))

    def failing(*args):
        if next(budget, None) is None:
            raise OSError("no more")
        return override(*args)

    monkeypatch.setattr(dispatcher, "Override", failing)
    with pytest.raises(OSError, match="no more"):
        batchrules.install()
    assert not dispatch.is_installed()
    assert dispatcher_state() == before


def test_an_op_that_this_torch_lacks_is_skipped():
    before = registry.entries()
    batchrules.rule(batchrules.authoring.aten.op_of_the_future.Tensor)(lambda x: x)
    assert registry.entries() == before


@pytest.mark.parametrize("is_enabled", [True, False])
def test_install_leaves_the_garbage_collector_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        with pytest.raises(ValueError, match="cannot exclude"):
            batchrules.install(exclude=["no such family"])
        with batchrules.installed():
            assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
