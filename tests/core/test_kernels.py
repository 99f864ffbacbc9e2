"""What the plumbing does for every rule."""

import pytest
import torch
from torch.func import functionalize, grad, jvp, vmap

import batchrules
from batchrules import Batched
from batchrules.testing import check_rule
from tests.helpers import rand, registered

aten = torch.ops.aten
library = torch.library.Library("plumbing_test", "FRAGMENT")


def define(schema, kernel):
    name = library.define(schema)
    library.impl(name, kernel, "CPU")
    return getattr(torch.ops.plumbing_test, name).default


shift = define(
    "shift(Tensor x, float by=2., *, Tensor? mask=None, ScalarType dtype=long) -> Tensor",
    lambda x, by=2.0, *, mask=None, dtype=None: x + by * (1 if mask is None else mask),
)
negate_all = define("negate_all(Tensor[] xs) -> Tensor[]", lambda xs: [-x for x in xs])
pair = define("pair(Tensor x) -> (Tensor, Tensor)", lambda x: (-x, None))
add_into = define("add_into(Tensor(a!) x, Tensor y) -> Tensor(a!)", lambda x, y: x.add_(y))
gram = define("gram(Tensor x) -> Tensor", lambda x: (x[:, None] * x).sum(-1))


def rule(op, function):
    return registered(batchrules.rule(op), function)


def negate(x):
    return Batched(-x.value, x.dim)


def test_defaults_are_filled_in_and_keyword_tensors_are_unwrapped():
    seen = set()

    def shift_rule(x, by, *, mask, dtype):
        seen.add((by, dtype))
        return Batched(shift(x.expand(), by, mask=mask and mask.expand()))

    with rule(shift, shift_rule):
        check_rule(shift, rand(3))
        check_rule(shift, rand(3), mask=rand(3))
    assert seen == {(2.0, torch.int64)}


def test_tensor_lists():
    with rule(negate_all, lambda xs: [negate(x) for x in xs]):
        check_rule(negate_all, [rand(2), rand(3, 1)])


def test_an_absent_result():
    with rule(pair, lambda x: (negate(x), None)):
        check_rule(pair, rand(2))


def add_into_rule(x, y):
    add_into(x.move(), y.move())


def test_an_in_place_op_returns_its_own_argument():
    def is_same(x, y):
        assert add_into(x, y) is x
        return x

    with rule(add_into, add_into_rule):
        check_rule(add_into, rand(3), rand(3))
        vmap(is_same)(rand(2, 3), rand(2, 3))


@pytest.mark.parametrize(
    ("mapped", "x", "y"),
    [
        (vmap(add_into, (None, 0)), (3, 3), (3, 3)),
        (vmap(vmap(add_into), (None, 0)), (2, 3), (1, 2, 3)),
        (vmap(vmap(add_into, (None, 0))), (2, 3), (2, 1, 3)),
    ],
)
def test_a_write_into_an_unbatched_tensor_is_refused_before_it_happens(mapped, x, y):
    target = torch.zeros(x)
    with rule(add_into, add_into_rule), pytest.raises(RuntimeError, match="in place into 'x'"):
        mapped(target, torch.ones(y))
    assert not target.any()


def test_a_view_rule_keeps_aliasing_and_gradients():
    def clear_first_column(x):
        x.t()[0] = 0
        return x

    with rule(aten.t, lambda x: Batched(x.move().mT)):
        check_rule(clear_first_column, rand(2, 3))
        check_rule(grad(lambda x: x.t()[1].square().sum()), rand(2, 3))


@pytest.mark.parametrize("op", [torch.Tensor.addcmul_, torch.addcmul])
def test_a_scalar_slice_promotes_as_in_eager(op):
    def addcmul(x, a, b, *, value):
        return Batched(torch.addcmul(*(t.move(ndim=1) for t in (x, a, b)), value=value))

    with rule(aten.addcmul.default, addcmul):
        check_rule(op, torch.randn(3), torch.randn(3), rand())


def test_autocast_does_not_reach_the_ops_inside_a_rule():
    def by_matmul(x):
        column = x.move().unsqueeze(-1)
        return Batched((column @ column.mT).sum(-1))

    with rule(gram, by_matmul), torch.autocast("cpu"):
        check_rule(gram, torch.randn(3))


def test_transforms_work_inside_a_rule():
    with rule(aten.reciprocal, lambda x: Batched(vmap(grad(lambda t: t.log().sum()))(x.move()))):
        check_rule(torch.reciprocal, rand(3))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: grad(lambda x: f(x).sin().sum()),
        lambda f: lambda x: jvp(f, (x,), (x.cos(),)),
        functionalize,
        torch.inference_mode(),
    ],
    ids=["grad", "jvp", "functionalize", "inference_mode"],
)
def test_rules_compose_with_other_transforms(transform):
    x = rand(2, 3)
    with rule(aten.neg, negate):
        torch.testing.assert_close(transform(vmap(torch.neg))(x), transform(torch.neg)(x))
        batchrules.check(transform(torch.neg), x)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(), (3,)], ids=str)
@pytest.mark.parametrize("number", [True, 3, 0.1, 2j])
def test_delegation_keeps_the_promotion_of_a_python_number(dtype, shape, number):
    with rule(aten.mul.Tensor, lambda x, y: NotImplemented):
        x = torch.randint(9, (2, *shape)).to(dtype)
        if dtype != torch.float16 or not isinstance(number, complex):
            batchrules.check(lambda x: x * number, x)


@pytest.mark.parametrize(
    ("op", "result", "message"),
    [
        (gram, lambda x: Batched(x.move()[1:]), "returned batch size 2 .* the batch size is 3"),
        (gram, lambda x: x.value, "returned a Tensor where a Batched is due"),
        (gram, lambda x: (x, x), "returned 2 results, but the op has 1"),
        (gram, lambda x: None, "returned None"),
        (pair, lambda x: x, "returned 1 results, but the op has 2"),
    ],
)
def test_a_malformed_result_gets_an_error_that_names_the_rule(op, result, message):
    def sloppy(x):
        return result(x)

    with rule(op, sloppy), pytest.raises(RuntimeError, match=f"rule 'sloppy' for .* {message}"):
        vmap(op)(rand(3, 2))


def test_an_exception_keeps_its_type_and_the_next_call_works():
    with rule(aten.neg, lambda x: 1 / 0), pytest.raises(ZeroDivisionError):
        vmap(grad(torch.neg))(rand(3))
    batchrules.check(grad(torch.neg), rand(3))


def test_a_tensor_that_escaped_its_vmap():
    escaped = []
    vmap(lambda x: escaped.append(x) or x)(rand(2, 3))
    with pytest.raises(RuntimeError, match="escaped from vmap"):
        escaped[0].cumsum_(0)


def test_a_rewrite_runs_under_transforms_only_and_may_call_its_own_op():
    x = rand(3)
    with registered(batchrules.rewrite(aten.tan), lambda x: 2 * torch.tan(x)):
        expected = torch.tan(x)
        torch.testing.assert_close(vmap(torch.tan)(x), 2 * expected)
        torch.testing.assert_close(vmap(grad(torch.tan))(x), 2 + 2 * expected**2)


@pytest.mark.parametrize("register", [batchrules.rule, batchrules.rewrite])
def test_a_call_that_fails_the_quick_test_goes_straight_to_pytorch(register):
    seen = []

    def spy(op, x):
        seen.append(tuple(x.shape))
        return NotImplemented

    with registered(
        register(torch.ops.aten.sin.default, with_op=True, when=lambda x: x.dim() == 1), spy
    ):
        batchrules.check(lambda x: x.sin() + x[0].sin(), rand(3, 2, 4))
    assert seen == [(4,)]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("number", [3, 300, 70_000, 0.1])
@pytest.mark.parametrize("is_concerned", [True, False])
@pytest.mark.parametrize("name", ["mul", "div"])
@pytest.mark.parametrize("register", [batchrules.rule, batchrules.rewrite])
def test_a_python_number_is_handed_on_whole(register, name, is_concerned, number, dtype):
    x = (torch.arange(6).view(2, 3) / (8 if dtype.is_floating_point else 1)).to(dtype)
    declining = register(getattr(aten, name).Tensor, when=lambda x, y: is_concerned)
    with registered(declining, lambda x, y: NotImplemented):
        batchrules.check(lambda x: getattr(torch, name)(x, number), x)
