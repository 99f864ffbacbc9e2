"""Plain autograd inside the mapped function."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad
from torch.testing import assert_close

import batchrules
from batchrules import vmap
from tests.helpers import rand
from tests.programs.helpers import Counted, check_runs, mixed, plain_grad


def residual_of(net):
    def residual(point):
        point = point.detach().requires_grad_()
        u = net(point)
        (slope,) = torch.autograd.grad(u, point, torch.ones_like(u), create_graph=True)
        second = [torch.autograd.grad(s, point, create_graph=True)[0] for s in slope]
        return torch.stack(second).trace() + u[0] * slope[0]

    return residual


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()


def test_a_physics_informed_loss_trains_as_in_the_loop():
    net, x = network(), mixed()
    counted = Counted(residual_of(net))
    ours = torch.autograd.grad(vmap(counted)(x).square().sum(), list(net.parameters()))
    looped = batchrules.loop(residual_of(net))(x).square().sum()
    assert_close(ours, torch.autograd.grad(looped, list(net.parameters())))
    assert counted.calls == 1


def test_per_sample_gradients_of_such_a_loss():
    def loss(weights, x):
        return residual_of(lambda point: functional_call(net, weights, point))(x).square()

    net = network()
    weights = {name: weight.detach() for name, weight in net.named_parameters()}
    check_runs(grad(loss), weights, mixed(), in_dims=(None, 0), runs=1, reference=plain_grad(loss))


def by_attribute(x):
    x = x.clone()
    x.requires_grad = True
    return torch.autograd.grad(x.sin().sum(), x)[0]


def on_the_argument(x):
    return torch.autograd.grad(x.requires_grad_().sin().sum(), x)[0]


def of_a_new_tensor(x):
    shift = torch.zeros(3, dtype=x.dtype, requires_grad=True)
    return torch.autograd.grad((x + shift).sin().sum(), shift)[0]


def with_a_branch(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(x.sqrt().sum() if x.sum() > 0 else x.prod(), [x])[0]


def unused(x):
    x, other = x.detach().requires_grad_(), (x * 2).requires_grad_()
    found = torch.autograd.grad(outputs=x.prod(), inputs=[x, other], allow_unused=True)
    assert found[1] is None
    return found[0]


def descend(x):
    z = torch.zeros_like(x).requires_grad_()
    for _ in range(3):
        (slope,) = torch.autograd.grad((z - x).square().sum(), z)
        with torch.no_grad():
            z -= 0.1 * slope
    return z.detach()


def by_backward(x):
    x = x.detach().requires_grad_()
    x.sin().sum().backward()
    x.cos().sum().backward()
    return x.grad


def functional_jacobian(x):
    return torch.autograd.functional.jacobian(lambda x: x.cumprod(0), x)


def vectorized_jacobian(x):
    return torch.autograd.functional.jacobian(lambda x: x.sin() * x.sum(), x, vectorize=True)


@pytest.mark.parametrize(
    "fn",
    [
        *(by_attribute, on_the_argument, of_a_new_tensor, with_a_branch, unused, descend),
        *(functional_jacobian, vectorized_jacobian),
    ],
)
def test_each_slice_gets_its_own_gradient(fn):
    check_runs(fn, mixed(), runs=3)


def test_backward_loops():
    with pytest.warns(batchrules.LoopWarning, match="backward"):
        check_runs(by_backward, mixed(), runs=25)


def test_an_input_that_requires_grad_already():
    def slope(x):
        assert x.requires_grad
        return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]

    x = mixed().requires_grad_()
    found = vmap(slope)(x)
    assert_close(found, x.cos())
    assert_close(torch.autograd.grad(found.sum(), x)[0], -x.sin())


def test_per_sample_gradients_of_a_modules_own_parameters():
    net = network()
    check_runs(lambda x: torch.autograd.grad(net(x).sum(), list(net.parameters())), mixed(), runs=2)


def test_backward_adds_to_a_shared_parameters_grad_once_per_slice():
    def step_of(net):
        def step(x):
            loss = net(x).sum() if x.sum() > 0 else net(x).square().sum()
            loss.backward()
            return loss.detach()

        return step

    torch.manual_seed(0)
    ours = network()
    torch.manual_seed(0)
    theirs, x = network(), mixed()
    with pytest.warns(batchrules.LoopWarning, match="backward"):
        assert_close(vmap(step_of(ours))(x), batchrules.loop(step_of(theirs))(x))
    assert_close([w.grad for w in ours.parameters()], [w.grad for w in theirs.parameters()])


def test_nested_vmaps():
    check_runs(vmap(by_attribute), rand(4, 5, 3), runs=1, reference=torch.cos)


@pytest.mark.parametrize("is_used_inside_too", [False, True])
def test_a_graph_from_before_the_call(is_used_inside_too):
    def slope(v):
        total = (y * v).sum() + ((leaf * v).sum() if is_used_inside_too else 0)
        return torch.autograd.grad(total, leaf, retain_graph=True)[0]

    leaf, v = rand(3).requires_grad_(), mixed()
    y = leaf.sin()
    check_runs(lambda v: torch.autograd.grad(y, leaf, v, retain_graph=True), v, runs=1)
    with pytest.warns(batchrules.LoopWarning, match="graph from before"):
        assert_close(vmap(slope)(v), v * (leaf.cos() + is_used_inside_too))
