"""Custom functions and ops, backward hooks and checkpoints. The reference is plain autograd."""

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.func import functional_call, grad, hessian, jacrev, jvp
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import batchrules
from batchrules import vmap
from tests.helpers import rand
from tests.programs.helpers import check_runs, mixed, plain_grad


class Cube(Function):
    """Its backward is not the true one, so that a derivative which bypasses it shows."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 5 * ctx.saved_tensors[0] ** 2 * g

    @staticmethod
    def jvp(ctx, t):
        return 5 * ctx.saved_tensors[0] ** 2 * t


class Exp(Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        return ctx.saved_tensors[0] * g


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x

    @staticmethod
    def backward(ctx, g):
        return -ctx.factor * g, None


class Sort(Function):
    @staticmethod
    def forward(ctx, x):
        values, ctx.order = x.sort()
        ctx.mark_non_differentiable(ctx.order)
        return values, ctx.order

    @staticmethod
    def backward(ctx, g, _):
        out = torch.zeros(g.shape, dtype=g.dtype)
        out[ctx.order] = g
        return out


class DoubleInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, g):
        return 3 * g


class ClipGradient(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g / g.norm() if g.norm() > 1 else g


class Branching(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.sign = 1 if x.sum() > 0 else -1
        return x * ctx.sign

    @staticmethod
    def backward(ctx, g):
        return g * ctx.sign * 2


class NoVmapRule(Function):
    forward = staticmethod(lambda x: x.sin())
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    backward = staticmethod(lambda ctx, g: g * ctx.saved_tensors[0])


@torch.library.custom_op("programs_test::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x * x


square.register_fake(torch.empty_like)
square.register_vmap(lambda info, dims, x: (square(x), dims[0]))
square.register_autograd(
    lambda ctx, g: 3 * ctx.saved_tensors[0] * g,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def hooked(kind, hook):
    layer = nn.Tanh()
    getattr(layer, f"register_{kind}")(hook)
    return layer


def tensor_hook(x):
    y = x.sin()
    y.register_hook(lambda g: g.flip(0) * 2)
    return y


PARTS = {
    "bound_early": Cube.apply,
    "saves_output": lambda x: Exp.apply(x),
    "returns_input": lambda x: Reverse.apply(x, 0.5),
    "two_outputs": lambda x: Sort.apply(x)[0] * torch.arange(3),
    "dirty": lambda x: DoubleInPlace.apply(x * x),
    "branch_in_backward": ClipGradient.apply,
    "branch_in_forward": Branching.apply,
    "no_vmap_rule": NoVmapRule.apply,
    "custom_op": square,
    "hook": hooked("full_backward_hook", lambda _, into, out: (into[0] / out[0].norm(),)),
    "pre_hook": hooked("full_backward_pre_hook", lambda _, out: (out[0].flip(0),)),
    "checkpoint": lambda x: checkpoint(lambda x: x.sin() * x, x, use_reentrant=False),
    "sequential_checkpoint": lambda x: checkpoint_sequential(
        [torch.sin, torch.exp], 2, x, use_reentrant=False
    ),
}
each_part = pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)


def loss_of(part):
    return lambda x: part(x * 1.5).sin().sum()


@each_part
def test_grad_inside(part):
    check_runs(grad(loss_of(part)), mixed(), runs=4, reference=plain_grad(loss_of(part)))


@each_part
def test_backward_outside(part):
    x = mixed()
    expected = batchrules.loop(plain_grad(loss_of(part)))(x)
    assert_close(plain_grad(lambda x: vmap(loss_of(part))(x).sum())(x), expected)
    assert_close(grad(lambda x: vmap(loss_of(part))(x).sum())(x), expected)


@each_part
def test_second_derivatives(part):
    def norm_of(gradient):
        return lambda x: gradient(x).cos().sum()

    x, loss = mixed(), loss_of(part)
    expected = batchrules.loop(plain_grad(norm_of(plain_grad(loss, create_graph=True))))(x)
    assert_close(vmap(grad(norm_of(grad(loss))))(x), expected)
    assert_close(plain_grad(norm_of(vmap(grad(loss))))(x), expected)
    summed = plain_grad(lambda x: vmap(loss)(x).sum(), create_graph=True)
    assert_close(plain_grad(norm_of(summed))(x), expected)


def test_third_derivatives_and_forward_mode():
    x = rand(5)
    assert_close(vmap(grad(grad(grad(Cube.apply))))(x), torch.full_like(x, 10))
    assert_close(vmap(lambda x: jvp(Cube.apply, (x,), (torch.ones_like(x),))[1])(x), 5 * x**2)
    assert_close(jvp(vmap(Cube.apply), (x,), (torch.ones_like(x),))[1], 5 * x**2)
    assert_close(vmap(hessian(Cube.apply))(x), 10 * x)
    assert_close(vmap(jacrev(Cube.apply))(x[:, None]), 5 * x[:, None, None] ** 2)


def test_a_shared_weight_of_an_old_function():
    class Scale(Function):
        @staticmethod
        def forward(ctx, weight, x):
            ctx.save_for_backward(weight, x)
            return weight * x

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            weight, x = ctx.saved_tensors
            return (g * x).clamp(-0.5, 0.5), g * weight if ctx.needs_input_grad[1] else None

    def loss(weight, x):
        return Scale.apply(weight, x).sin().sum()

    weight, x = rand(3), mixed()
    expected = batchrules.loop(plain_grad(loss), (None, 0))(weight, x)
    assert_close(vmap(grad(loss), (None, 0))(weight, x), expected)
    assert_close(plain_grad(lambda w: vmap(loss, (None, 0))(w, x).sum())(weight), expected.sum(0))


def test_a_reentrant_checkpoint():
    def loss(weights, x):
        return checkpoint(lambda x: functional_call(layer, weights, x), x, use_reentrant=True).sum()

    layer, x = nn.Linear(3, 2).double(), mixed()
    found = vmap(grad(loss), (None, 0))(dict(layer.named_parameters()), x)
    assert_close(found["weight"], x[:, None].expand(-1, 2, -1))


def test_a_hook_that_only_looks_sees_each_slice_once():
    seen, layer, x = [], nn.Linear(3, 2).double(), mixed(5).requires_grad_()
    layer.register_full_backward_hook(lambda _, into, out: seen.append(out[0]))
    y = vmap(layer)(x)
    y.square().sum().backward()
    assert_close(torch.stack(seen), 2 * y)


def test_a_tensors_hook():
    loss, x = loss_of(tensor_hook), mixed()
    check_runs(grad(loss), x, runs=1, reference=plain_grad(loss))
    with pytest.warns(batchrules.LoopWarning, match="register_hook"):
        found = plain_grad(lambda x: vmap(loss)(x).sum())(x)
    assert_close(found, batchrules.loop(plain_grad(loss))(x))


def test_stock_vmap_keeps_refusing():
    vmap(Cube.apply)(rand(2))
    with pytest.raises(RuntimeError, match="setup_context"):
        torch.func.vmap(Cube.apply)(rand(2))
