"""``is_grads_batched`` and ``vectorize=True``, against the same calls one row at a time."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close

import batchrules
from batchrules.core import older_vmap
from tests.helpers import rand, registered, served
from tools.op_info import transforms
from tools.op_info.trials import Effort, outcomes


@pytest.fixture(autouse=True)
def loops_raise(request):
    """The older vmap's own loop has no switch, so it obeys the ban only while it is watched."""
    if request.node.get_closest_marker("stock"):
        yield
        return
    with older_vmap.watched():
        yield


def first(module):
    module = module.double()
    return lambda x: module(x)[0]


def convolutions():
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.GELU()
    return nn.Sequential(*layers).double()


PROGRAMS = {
    "softplus and a lookup": lambda: (lambda x: F.softplus(x)[torch.tensor([2, 0, 0])], rand(4)),
    "whole slices": lambda: (lambda x: x[..., :3].flatten().unflatten(0, (3, 2)), rand(2, 3)),
    "lstm": lambda: (first(nn.LSTM(3, 4)), rand(3, 3)),
    "gru": lambda: (first(nn.GRU(3, 4, bidirectional=True)), rand(3, 3)),
    "convolutions": lambda: (convolutions(), rand(1, 2, 6, 6)),
    "channels-last": lambda: (
        lambda x, net=convolutions(): net(x.permute(0, 3, 1, 2)),  # noqa: B008
        rand(1, 6, 6, 2),
    ),
    "attention": lambda: (lambda x: F.scaled_dot_product_attention(x, x, x), rand(1, 2, 3, 4)),
    "linear algebra": lambda: (lambda x: torch.linalg.solve(x, x.exp()[0]).cumsum(0), rand(3, 3)),
    "writes": lambda: (lambda x: x.clone().index_fill_(0, torch.tensor([1]), 2).sin_(), rand(3)),
    "fourier": lambda: (lambda x: torch.fft.ifft(x).conj()[1:].T.imag.sin(), rand(3, 4)),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_jacobians(name, strategy):
    function, x = PROGRAMS[name]()
    if strategy == "forward-mode" and name in ("attention", "channels-last"):
        pytest.skip("plain forward mode raises for a single tangent too")
    assert_close(jacobian(function, x, vectorize=True, strategy=strategy), jacobian(function, x))


@pytest.mark.parametrize("name", ["softplus and a lookup", "lstm", "convolutions", "fourier"])
@pytest.mark.parametrize("outer", ["reverse-mode", "forward-mode"])
def test_hessians(name, outer):
    function, x = PROGRAMS[name]()

    def loss(x):
        return function(x).sin().sum()

    assert_close(hessian(loss, x, vectorize=True, outer_jacobian_strategy=outer), hessian(loss, x))


def test_a_float32_lstm_takes_the_rule_of_its_fused_kernel():
    lstm, x = nn.LSTM(3, 4), torch.randn(3, 2, 3)
    out, inputs = lstm(x.requires_grad_())[0], [x, *lstm.parameters()]
    rows = torch.randn(5, *out.shape)
    expected = batchrules.loop(lambda row: torch.autograd.grad(out, inputs, row, True))(rows)
    assert_close(torch.autograd.grad(out, inputs, rows, is_grads_batched=True), expected)


@pytest.mark.parametrize("name", ["softplus and a lookup", "gru"])
def test_a_jacobian_of_a_jacobian(name):
    function, x = PROGRAMS[name]()

    def twice(vectorize):
        def inner(x):
            return jacobian(function, x, create_graph=True, vectorize=vectorize).sum(-1)

        return jacobian(inner, x, vectorize=vectorize)

    assert_close(twice(True), twice(False))


class Nested(torch.autograd.Function):
    """Its backward takes a Jacobian, as implicit layers do: an older vmap within another."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.softplus(x).cumsum(0)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            y = F.softplus(x).cumsum(0)
        (terms,) = torch.autograd.grad(y, x, torch.diag(grad), is_grads_batched=True)
        return terms.sum(0)


def test_an_older_vmap_within_another():
    x = rand(4)
    expected = jacobian(lambda x: F.softplus(x).cumsum(0), x)
    assert_close(jacobian(Nested.apply, x, vectorize=True), expected)


def test_a_custom_backward_may_take_a_whole_slice():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad[..., :3] * 2)

    assert_close(jacobian(Double.apply, torch.randn(3), vectorize=True), 2 * torch.eye(3))


def test_a_users_rule_is_reached():
    def doubled(grad, x, beta, threshold):
        return batchrules.Batched(2 * grad.move())

    with registered(batchrules.rule(torch.ops.aten.softplus_backward), doubled):
        assert_close(jacobian(F.softplus, torch.ones(3), vectorize=True), 2 * torch.eye(3))


def test_another_thread_is_served_too():
    found = []
    function, x = PROGRAMS["attention"]()
    with served() as seen:
        thread = threading.Thread(
            target=lambda: found.append(jacobian(function, x, vectorize=True))
        )
        thread.start()
        thread.join()
    assert seen
    assert_close(found[0], jacobian(function, x))


def vectorized():
    return jacobian(F.softplus, torch.ones(3), vectorize=True)


@pytest.mark.parametrize("excluded", ["older_vmap", "softplus_backward"])
def test_what_is_excluded_loops_and_strict_says_so(excluded):
    refusal = pytest.raises(RuntimeError, match="softplus_backward")
    with batchrules.installed(exclude=[excluded]), batchrules.strict(), refusal:
        vectorized()
    with batchrules.strict():
        vectorized()


@pytest.mark.stock
def test_without_the_rules_strict_and_explain_see_the_loop():
    with batchrules.strict(), pytest.raises(RuntimeError, match="softplus_backward"):
        vectorized()
    with batchrules.explain() as report:
        vectorized()
    assert [(row.op, row.kind) for row in report] == [("aten::softplus_backward", "fallback")]


def test_explain_lists_the_rules_that_served():
    with batchrules.explain() as report:
        jacobian(*PROGRAMS["attention"](), vectorize=True)
    assert "served" in {row.kind for row in report if "attention" in row.op}


@pytest.mark.stock
def test_uninstalling_leaves_the_dispatcher_as_it_was():
    def kernels():
        registrations = torch._C._dispatch_get_registrations_for_dispatch_key
        return [sorted(registrations(key)) for key in ("Batched", "VmapMode")]

    before = kernels()
    with batchrules.installed():
        vectorized()
        assert kernels() != before
    assert kernels() == before


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="new in torch 2.13")
def test_the_op_that_the_op_info_suite_leaves_out_still_raises():
    name = transforms.WRITES_INTO_SHARED_BUFFERS
    found = outcomes(name, transforms.OLDER_VJP, torch.float64, Effort(8, 2))
    assert {outcome.verdict for outcome in found} == {"right", "raised"}
