import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

from batchrules import check, loop, sequential
from tests.helpers import rand


def branch(x, w):
    """A branch on a value, and an intermediate whose shape depends on the values."""
    if x.sum() > 0:
        return (x * w).sin() * x[x > 0].sum()
    return x.exp() * w**3


def mixed_signs(*shape):
    x = rand(*shape)
    x[::2] = x[::2].abs()
    x[1::2] = -x[1::2].abs()
    return x


def by_argument(x, w):
    return sequential(branch)(x * 2, w).cos()


def by_closure(x, w):
    return sequential(lambda x: branch(x, w))(x * 2).cos()


def plain(x, w):
    return branch(x * 2, w).cos()


def total(f):
    return lambda *args: f(*args).sum()


def per_slice(f, x, w, w_dim):
    return torch.stack([f(x[i], w if w_dim is None else w[i]) for i in range(len(x))])


both_ways = pytest.mark.parametrize("f", [by_argument, by_closure])
shared_or_not = pytest.mark.parametrize("w_dim", [None, 0])


@both_ways
@shared_or_not
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: grad(total(f), 0),
        lambda f: grad(total(f), 1),
        lambda f: jacrev(f, 1),
        lambda f: jacfwd(f, 1),
        lambda f: lambda x, w: jvp(f, (x, w), (w, x))[1],
        lambda f: hessian(total(f), 1),
        lambda f: jacrev(jacrev(f, 0), 1),
        lambda f: jacfwd(jacfwd(f, 0), 1),
        lambda f: jacrev(jacfwd(f, 1), 1),
    ],
)
def test_transforms_inside_the_vmap_equal_the_loop(f, w_dim, transform):
    x, w = mixed_signs(4, 3), rand(3) if w_dim is None else rand(4, 3)
    assert_close(vmap(transform(f), (0, w_dim))(x, w), per_slice(transform(plain), x, w, w_dim))


@both_ways
@shared_or_not
def test_derivatives_outside_the_vmap_match_finite_differences(f, w_dim):
    x, w = mixed_signs(2, 2), rand(2) if w_dim is None else rand(2, 2)
    inputs = x.requires_grad_(), w.requires_grad_()
    assert torch.autograd.gradcheck(vmap(f, (0, w_dim)), inputs, check_forward_ad=True)
    assert torch.autograd.gradcheck(vmap(grad(total(f), 1), (0, w_dim)), inputs)


@both_ways
@pytest.mark.parametrize("transform", [lambda f: f, lambda f: grad(total(f), 1)])
@pytest.mark.parametrize(
    ("outer", "inner", "x_shape", "w_shape"),
    [
        ((0, None), (0, None), (2, 4, 3), (3,)),
        ((2, 0), (0, 1), (4, 3, 2), (2, 3, 4)),
        ((0, None), (None, 0), (2, 3), (4, 3)),
        ((None, 0), (0, None), (4, 3), (2, 3)),
    ],
)
def test_nested_vmaps_equal_nested_loops(f, transform, outer, inner, x_shape, w_shape):
    x, w = mixed_signs(*x_shape), rand(*w_shape)
    expected = loop(loop(transform(plain), inner), outer)(x, w)
    assert_close(vmap(vmap(transform(f), inner), outer)(x, w), expected)


def test_a_module_gets_per_sample_gradients_of_the_parameters_its_part_uses():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(3, 2), nn.Linear(3, 2)

        @sequential
        def forward(self, x):
            return self.left(x) if x.sum() > 0 else self.right(x)

    model, x = Router().double(), mixed_signs(4, 3)
    parameters = dict(model.named_parameters())
    loss = total(lambda p, x: functional_call(model, p, x) ** 2)
    actual = vmap(grad(loss), (None, 0))(parameters, x)
    for i in range(4):
        expected = torch.autograd.grad(
            (model(x[i]) ** 2).sum(), parameters.values(), materialize_grads=True
        )
        assert_close([each[i] for each in actual.values()], expected)


def test_transforms_and_custom_functions_work_inside_the_part():
    class Scale(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x, w: x * w)
        setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, g: (g * ctx.saved_tensors[1], g * ctx.saved_tensors[0]))

    def f(x, w):
        def part(x):
            inner = grad(total(branch), 1)(x, w) + vmap(torch.dot, (0, None))(x.diag(), w)
            return inner + Scale.apply(x, w), w

        return sum(sequential(part)(x)).square().sum()

    check(grad(f, (0, 1)), mixed_signs(4, 3), rand(3), in_dims=(0, None))


def test_pytrees_keywords_and_constants_pass_through():
    def top(data, *, scale):
        best = int(data["scores"].argmax())
        return {"box": data["boxes"][best] * scale, "index": torch.tensor(best)}, "top", None

    def f(boxes, scores, scale):
        result, label, nothing = sequential(top)({"boxes": boxes, "scores": scores}, scale=scale)
        assert (label, nothing) == ("top", None)
        return result

    check(f, rand(5, 3, 4), rand(3, 5), rand(3), in_dims=(1, 0, 0))


def test_only_the_part_loops_and_it_runs_once_per_slice():
    calls = []

    def f(x):
        calls.append("outer")
        return sequential(lambda x: calls.append("part") or x * x)(x).sum()

    vmap(grad(f))(rand(3, 2))
    assert calls == ["outer", "part", "part", "part"]


def test_writes_reach_the_argument():
    check(sequential(lambda x: x.mul_(2) if x.sum() > 0 else x.zero_()), mixed_signs(4, 3))


def test_a_nan_stays_in_its_slice():
    x, w = mixed_signs(3, 2), rand(2)
    x[1] = torch.nan
    grads = vmap(grad(total(by_closure), 1), (0, None))(x, w)
    assert grads.isnan().any(1).tolist() == [False, True, False]


@both_ways
def test_an_empty_batch_keeps_its_shape(f):
    assert vmap(f, (0, None))(rand(0, 3), rand(3)).shape == (0, 3)
    assert vmap(grad(total(f), 1), (0, None))(rand(0, 3), rand(3)).shape == (0, 3)


def test_randomness_follows_the_setting_of_vmap():
    noisy = grad(total(sequential(lambda x: x * torch.rand(()).item())))
    different = vmap(noisy, randomness="different")(rand(4))
    torch.manual_seed(1)
    same = vmap(noisy, randomness="same")(rand(4))
    assert len(different.unique()) == 4
    assert len(same.unique()) == 1
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(noisy)(rand(4))


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (lambda x: x[x > 0], r"different shapes: \(3,\) for slice 0, but \(0,\) for slice 1"),
        (lambda x: [x] * int(x.sum() > 0), "different structures"),
        (lambda x: int((x > 0).sum()), "different values: 3 for slice 0, but 0"),
        (lambda x: x if x.sum() > 0 else None, "different values: a tensor for slice 0, but None"),
    ],
)
def test_results_that_cannot_be_stacked_are_refused(part, message):
    with pytest.raises(RuntimeError, match=message):
        vmap(sequential(part))(mixed_signs(2, 3))


def test_an_error_in_the_part_keeps_its_type_and_the_next_call_works():
    with pytest.raises(IndexError):
        vmap(grad(sequential(lambda x: x[7])), randomness="different")(rand(2, 3))
    check(by_argument, mixed_signs(2, 3), rand(2, 3))


@pytest.mark.stock
def test_it_needs_neither_the_rules_nor_a_vmap():
    x, w = mixed_signs(2, 3), rand(3)
    assert_close(by_argument(x[0], w), plain(x[0], w))
    assert_close(vmap(by_argument, (0, None))(x, w), per_slice(plain, x, w, None))


@pytest.mark.parametrize("randomness", ["error", "same", "different"])
def test_each_slice_gets_its_own_gradient_of_a_closed_over_weight(randomness):
    def loss(w, x):
        part = sequential(lambda x: (w * x).sum() if x.sum() > 0 else x.sum())
        return part(x) + w.square().sum()

    xs = torch.tensor([[1.0, 2], [-1, -1], [3, -2]])
    found = vmap(grad(loss), (None, 0), randomness=randomness)(torch.zeros(2), xs)
    assert found.tolist() == [[1, 2], [0, 0], [3, -2]]
