"""Threads, interrupts, installing and compiling: a call leaves the process as it found it."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from torch import nn
from torch.func import grad
from torch.testing import assert_close

import batchrules
from batchrules import vmap
from batchrules._torch import stock_vmap, wrappers
from batchrules.core import dispatch
from tests.programs.helpers import Counted, mixed, plain_grad
from tests.programs.test_functions import Cube


def program(x):
    out = torch.zeros(3, dtype=x.dtype)
    out[1:] = Cube.apply(x[1:])
    return out.sum() if x.sum() > 0 else out.square().sum()


def process_state():
    return (
        wrappers.depth(),
        stock_vmap.scope(),
        stock_vmap.function_modes(),
        torch.is_grad_enabled(),
        torch._C._is_fwd_grad_enabled(),
        dict(vars(type(torch.autograd.Function))),
        torch.autograd.function.custom_function_call,
        torch.overrides.has_torch_function,
        torch._C._functorch.get_inplace_requires_grad_allowed(),
    )


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("fatal_run", [1, 2, 3, 4])
def test_all_is_as_before_after_an_exception(error, fatal_run):
    def fn(x):
        y = grad(program)(norm(x.expand(2, 3) * torch.tensor([[1], [2]]))[0] * 0 + x)
        if counted.calls >= fatal_run:
            raise error
        return y

    norm, counted, before = nn.BatchNorm1d(3).double(), Counted(fn), process_state()
    with pytest.raises(error):
        vmap(counted)(mixed())
    assert process_state() == before
    # An error of the program's own ends the loop at its first slice.
    assert norm.num_batches_tracked == (error is ValueError)


def test_an_interrupt_at_any_line_of_ours_leaves_nothing_behind():
    def interrupt_at(line):
        def trace(frame, event, argument):
            nonlocal line
            if "batchrules/programs" not in frame.f_code.co_filename:
                return None
            line -= event == "line"
            if line == 0:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            vmap(grad(program))(x)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    x, before = mixed(), process_state()
    line = 1
    while interrupt_at(line):
        assert process_state() == before, line
        line += 7
    assert line > 500


def test_threads_keep_their_runs_apart():
    def work(x):
        barrier.wait()
        for _ in range(5):
            assert_close(vmap(grad(program))(x), batchrules.loop(plain_grad(program))(x))

    barrier, before = Barrier(4), process_state()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [mixed(count) for count in (24, 30, 36, 42)]))
    assert process_state() == before


def test_another_thread_keeps_stocks_refusals_meanwhile():
    def stock():
        with pytest.raises(RuntimeError, match="setup_context"):
            torch.func.vmap(Cube.apply)(mixed())
        with pytest.raises(RuntimeError, match="disagree"):
            torch.func.vmap(lambda x: x * bool(x[0] > 0))(mixed())

    with ThreadPoolExecutor(1) as pool:
        vmap(lambda x: pool.submit(stock).result() or x)(mixed())


def test_no_tensor_waits_for_the_collector():
    def fn(x):
        y = x.sin()
        made.append(weakref.ref(y))
        return grad(program)(y)

    made, mapped, x = [], vmap(fn), mixed()
    gc.disable()
    try:
        made += [weakref.ref(mapped(x)), weakref.ref(x)]
        del x
        assert [alive() for alive in made] == [None] * len(made)
    finally:
        gc.enable()


@pytest.mark.stock
def test_the_first_call_installs_unless_the_user_has_chosen():
    mapped = vmap(torch.sin)
    assert not dispatch.is_installed()
    mapped(mixed())
    assert dispatch.is_installed()
    batchrules.install(exclude=["pooling"])
    mapped(mixed())
    assert "pooling" not in {entry.family for entry in dispatch.active_entries()}


@pytest.mark.parametrize(
    "call",
    [
        lambda vmap: vmap(torch.sin, randomness="some"),
        lambda vmap: vmap(torch.sin, chunk_size=0),
        lambda vmap: vmap(torch.sin, in_dims=3)(mixed()),
        lambda vmap: vmap(torch.add)(mixed(3), mixed(4)),
        lambda vmap: vmap(torch.sin, out_dims=(0, 0))(mixed()),
        lambda vmap: vmap(lambda x: 1)(mixed()),
    ],
)
def test_bad_arguments_get_stocks_errors(call):
    with pytest.raises((ValueError, RuntimeError)) as stock:
        call(torch.func.vmap)
    with pytest.raises(stock.type) as ours:
        call(vmap)
    assert str(ours.value) == str(stock.value)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    norm, x = nn.BatchNorm1d(3).double(), mixed()
    with mode():
        assert_close(vmap(program)(x), batchrules.loop(program)(x))
        vmap(norm)(x.view(12, 2, 3))
    assert norm.num_batches_tracked == 12


def test_under_torch_compile_it_runs_between_graphs():
    x, mapped = mixed(), vmap(program)
    compiled = torch.compile(lambda x: mapped(x * 2).sin(), backend="eager")
    assert_close(compiled(x), batchrules.loop(program)(x * 2).sin())
