import math

import pytest
import torch
from torch.func import grad, vmap

from batchrules import check, loop
from batchrules.testing import check_rule
from tests.helpers import check_refusal, rand
from tools.memory import peak_bytes


@pytest.mark.parametrize(
    ("method", "shapes", "extra"),
    [
        ("hypot_", [(3,), (1, 3)], ()),
        ("lt_", [(), (1,)], ()),
        ("addcmul_", [(1, 3), (3,), (2, 3)], ()),
        ("tril_", [(3,)], ()),
        ("fill_diagonal_", [(3,)], (1,)),
        ("fill_diagonal_", [(3, 2, 3)], (1,)),
        ("addmm_", [(1, 3), (2, 2), (2, 3)], ()),
        ("addmm_", [(2,), (2, 2), (2, 2)], ()),
        ("addmv_", [(2,), (2, 2), (2, 1)], ()),
        ("addr_", [(2, 3), (1,), (3,)], ()),
        ("addbmm_", [(2, 2), (2, 2, 3), (3, 2, 2)], ()),
        ("baddbmm_", [(1, 2, 2), (2, 2, 2), (2, 2, 2)], ()),
    ],
)
def test_bad_shapes_raise_and_leave_the_target_alone(method, shapes, extra):
    args = [rand(2, *shape) for shape in shapes]
    before = args[0].clone()
    check_refusal(lambda x, *rest: getattr(x, method)(*rest, *extra), *args)
    assert torch.equal(args[0], before)


def test_addr_checks_its_scalars_before_it_writes():
    x = torch.ones(2, 3, 3, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="alpha must not be a floating point"):
        vmap(lambda x, v: x.addr_(v, v, beta=2, alpha=0.5))(x, x[:, 0].clone())
    assert x.eq(1).all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.complex128])
def test_addr_in_other_dtypes(dtype):
    x, u, v = ((3 * rand(*shape)).round().to(dtype) for shape in [(3, 4), (3,), (4,)])
    check_rule(torch.Tensor.addr_, x, u, v)


@pytest.mark.parametrize(
    ("method", "shapes"),
    [
        ("addmm_", [(2, 2), (2, 3), (3, 2)]),
        ("addmv_", [(2,), (2, 3), (3,)]),
        ("addr_", [(2, 3), (2,), (3,)]),
        ("addbmm_", [(2, 2), (2, 2, 3), (2, 3, 2)]),
        ("baddbmm_", [(2, 2, 2), (2, 2, 3), (2, 3, 2)]),
    ],
)
class TestProducts:
    def test_beta_zero_drops_nan(self, method, shapes):
        target, *factors = (rand(3, *shape) for shape in shapes)
        vmap(lambda x, a, b: getattr(x, method)(a, b, beta=0))(target.fill_(math.nan), *factors)
        assert target.isfinite().all()

    def test_gradient_through_vmap(self, method, shapes):
        def update(x, a, b):
            return getattr(x.clone(), method)(a, b, beta=0.5, alpha=2).sin()

        def gradients(mapper):
            mapped = mapper(update, (1, 0, None))
            return grad(lambda *args: mapped(*args).sum(), (0, 1, 2))(x, a, b)

        x, a, b = rand(3, *shapes[0]).movedim(0, 1), rand(3, *shapes[1]), rand(*shapes[2])
        torch.testing.assert_close(gradients(vmap), gradients(loop))


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None)])
@pytest.mark.parametrize(("shape", "is_equal"), [((2,), True), ((), False)])
def test_a_double_scalar_widens_only_a_scalar_target(in_dims, shape, is_equal):
    x = torch.full((3, *shape), 0.1)
    tenth = torch.full((3,) if in_dims[1] == 0 else (), 0.1, dtype=torch.float64)
    check(torch.Tensor.eq_, x, tenth, in_dims=in_dims)
    assert vmap(torch.Tensor.eq_, in_dims)(x, tenth).eq(is_equal).all()


def test_a_python_number_in_a_tensors_place():
    check(lambda x: x.floor_divide_(2).remainder_(3), torch.arange(-6, 6).view(3, 4))


@pytest.mark.parametrize("shape", [(3, 3, 3), (2, 4), (3, 2), (4, 2), (6, 2), (8, 2), (3, 0)])
@pytest.mark.parametrize("wrap", [False, True])
def test_fill_diagonal(shape, wrap):
    check(lambda x: x.fill_diagonal_(7, wrap), rand(*shape, 2), in_dims=-1)


def test_a_shared_factor_is_not_copied_for_each_slice():
    target, rows, shared = rand(32, 2, 1, 64), rand(32, 2, 1, 64), rand(2, 64, 64)
    used = peak_bytes(lambda: vmap(torch.Tensor.baddbmm_, (0, 0, None))(target, rows, shared))
    assert used < 2 * shared.nbytes


@pytest.mark.parametrize("lazy", [torch.conj, lambda z: z.conj().imag], ids=["conj", "negated"])
def test_a_rule_honours_lazy_conjugation(lazy):
    x = lazy(rand(3, 2, dtype=torch.complex128))
    result = vmap(lambda x: torch.zeros_like(x).lerp_(x, 1))(x)
    torch.testing.assert_close(result, x)
