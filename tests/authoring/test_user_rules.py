"""Registering rules in Python, as a user does."""

import contextlib

import pytest
import torch
from torch.func import vmap
from torch.fx.experimental.proxy_tensor import make_fx

import batchrules
from batchrules import Batched, rule
from batchrules.authoring import only
from batchrules.testing import check_rule
from tests.helpers import rand, registered, served
from tests.user_ops import aten_vmap_rule, dispatcher_state, name_of, new_op, project_rule

aten = torch.ops.aten


@pytest.fixture
def op():
    return new_op()


def example():
    return rand(2, 3), rand(3, 4)


def vmap_style_rule(calls):
    def project(info, in_dims, rows, matrix, scale=1.0):
        calls.append("register_vmap")
        rows, matrix = Batched(rows, in_dims[0]), Batched(matrix, in_dims[1])
        return rows.move() @ matrix.move() * scale, 0

    return project


@pytest.mark.parametrize(
    "spell",
    [
        lambda op: op,
        name_of,
        lambda op: name_of(op).replace("::", "."),
        lambda op: getattr(torch.ops.userlib, name_of(op).partition("::")[2]),
    ],
)
def test_a_custom_op_gets_a_rule_however_it_is_named(op, spell):
    with pytest.raises(AssertionError, match="fallback"):
        check_rule(spell(op), *example())
    with registered(rule(spell(op)), project_rule):
        check_rule(spell(op), *example(), scale=2.0)


def test_a_custom_op_that_mutates_and_takes_lists_and_keywords():
    @torch.library.custom_op("userlib::accumulate", mutates_args={"total"})
    def accumulate(
        total: torch.Tensor, parts: list[torch.Tensor], bias: torch.Tensor | None, *, by: int = 2
    ) -> None:
        total += by * sum(parts) + (0 if bias is None else bias)

    def accumulate_rule(total, parts, bias, *, by):
        accumulate(total.move(), [part.move() for part in parts], bias and bias.move(), by=by)

    with registered(rule(accumulate), accumulate_rule):
        check_rule(accumulate, rand(3), [rand(3), rand(3)], None)
        check_rule(accumulate, rand(3), [rand(3)], rand(3), by=5)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda rows, matrix, scale: Batched(rows.value @ matrix.value),
        lambda rows, matrix, scale: Batched(rows.expand() @ matrix.move()[:1]),
        lambda rows, matrix, scale: Batched((rows.move() @ matrix.move()).float()),
    ],
)
def test_check_rule_catches_a_wrong_rule(op, wrong):
    with registered(rule(op), wrong), pytest.raises(AssertionError, match="in_dims"):
        check_rule(op, *example())


@pytest.mark.parametrize("typo", ["aten::cumsun", "cumsun", "torch.ops.aten.cumsun"])
def test_an_unknown_name_suggests_near_ones(typo):
    with pytest.raises(ValueError, match="Did you mean 'cumsum'"):
        rule(typo)


def test_near_names_include_custom_ops(op):
    with pytest.raises(ValueError, match=f"Did you mean '{name_of(op)}'"):
        rule(name_of(op).replace("project", "projekt"))


@pytest.mark.parametrize("mistake", [torch.cumsum, project_rule])
def test_a_function_is_no_op(mistake):
    with pytest.raises(TypeError, match=r"expected an op, such as torch\.ops\.aten"):
        rule(mistake)


@pytest.mark.parametrize(
    "misfit",
    [
        lambda rows, matrix: None,
        lambda rows, matrix, scale, more: None,
        lambda rows, matrix, *, scale: None,
        lambda matrix, rows, scale: None,
    ],
)
def test_parameters_that_do_not_fit_the_schema_are_refused(op, misfit):
    before = dispatcher_state([name_of(op)])
    with pytest.raises(TypeError, match=r"Tensor rows, Tensor matrix, float scale"):
        rule(op)(misfit)
    assert dispatcher_state([name_of(op)]) == before


def test_running_a_notebook_cell_again_replaces_the_op_and_its_rule():
    def cell(factor):
        @torch.library.custom_op("userlib::rerun", mutates_args=())
        def rerun(x: torch.Tensor) -> torch.Tensor:
            return x * factor

        return rerun, rule(rerun)(lambda x: Batched(x.move() * factor))

    cell(2)
    op, registration = cell(3)
    for _ in range(2):
        batchrules.check(op, rand(2))
        batchrules.uninstall()
        batchrules.install()
    registration.remove()
    assert not any("rerun" in str(entry) for entry in batchrules.core.registry.entries())


@pytest.mark.parametrize("trace", [lambda f: f, make_fx], ids=["eager", "traced"])
def test_our_rule_declines_to_an_earlier_register_vmap_rule_and_gives_way_again(op, trace):
    calls, args = [], (rand(5, 2, 3), rand(5, 3, 4))
    op.register_vmap(vmap_style_rule(calls))
    before = dispatcher_state([name_of(op)])
    with registered(rule(op), lambda *args: calls.append("ours") or NotImplemented):
        trace(lambda *args: vmap(op)(*args))(*args)
    trace(lambda *args: vmap(op)(*args))(*args)
    assert calls == ["ours", "register_vmap", "register_vmap"]
    assert dispatcher_state([name_of(op)]) == before


def test_our_rule_answers_ahead_of_an_earlier_register_vmap_rule(op):
    calls = []
    op.register_vmap(vmap_style_rule(calls))
    with registered(rule(op), project_rule):
        check_rule(op, *example())
    assert not calls


def test_a_later_register_vmap_rule_takes_over_and_survives_ours(op):
    calls, args = [], (rand(5, 2, 3), rand(5, 3, 4))
    with registered(rule(op), project_rule):
        op.register_vmap(vmap_style_rule(calls))
        vmap(op)(*args)
    vmap(op)(*args)
    assert len(calls) == 2


@pytest.mark.stock
@pytest.mark.parametrize("installed_first", [False, True])
def test_register_vmap_beats_a_rule_of_the_library_in_either_order(installed_first):
    def cumsum_(info, in_dims, x, dim, *, dtype=None):
        x.movedim(in_dims[0], 0).cumsum_(dim + 1)
        return x, in_dims[0]

    with contextlib.ExitStack() as scope:
        if installed_first:
            batchrules.install()
        scope.enter_context(aten_vmap_rule(aten.cumsum_.default, cumsum_))
        for _ in range(2):
            batchrules.install()
            with served() as ours:
                batchrules.check(lambda x: x.cumsum_(0), rand(2, 3))
            assert not ours
            batchrules.uninstall()
    with batchrules.installed(), served() as ours:
        batchrules.check(lambda x: x.cumsum_(0), rand(2, 3))
    assert ours


def test_check_rule_judges_register_vmap_rules(op):
    op.register_vmap(vmap_style_rule([]))
    check_rule(op, *example())
    op.register_vmap(lambda info, in_dims, rows, matrix, scale=1.0: (rows @ matrix, 0))
    with pytest.raises(AssertionError, match="in_dims"):
        check_rule(op, *example())


@pytest.mark.parametrize(
    ("condition", "error", "message"),
    [
        (lambda: only.batched("weight"), ValueError, "argument 'weight', which aten::cat.* lacks"),
        (lambda: only.dtype(2, torch.bool), ValueError, "argument 2"),
        (lambda: only.unlike(0, 1), TypeError, "takes a list"),
        (lambda: only.size(0, -1, 1), ValueError, "from 0"),
        (lambda: only.large(1, 0, 1, 2), TypeError, "at most two"),
        (lambda: only.under("vmap"), ValueError, "'Vmap'"),
        (lambda: only.autocast and only.empty, TypeError, "by & and"),
    ],
)
def test_a_condition_that_does_not_fit_is_refused(condition, error, message):
    with pytest.raises(error, match=message):
        batchrules.rewrite(torch.ops.aten.cat.default, when=condition())(lambda *_: NotImplemented)
