import functools
import math

import pytest
import torch
from torch.func import grad, jacfwd, jvp, vjp, vmap
from torch.testing import assert_close

from batchrules.authoring import aten
from batchrules.rules.distance import derivatives
from batchrules.testing import check_derivatives
from tests.helpers import rand
from tests.rules.derivative_checks import (
    check_against_eager,
    check_late_transforms,
    check_stays_fused,
    gradient,
    in_batch,
)
from tools.memory import peak_bytes

NORMS = [0, 0.5, 1, 1.5, 2, 2.5, 3, math.inf]
by_matmul = functools.partial(torch.cdist, compute_mode="use_mm_for_euclid_dist")
directly = functools.partial(torch.cdist, compute_mode="donot_use_mm_for_euclid_dist")

every_norm = pytest.mark.parametrize("p", NORMS)
every_cdist = pytest.mark.parametrize(
    "cdist", [by_matmul, *(functools.partial(directly, p=p) for p in NORMS)], ids=["mm", *NORMS]
)


def lattice_points(*shape):
    """Equal points, equal coordinates and ties for the largest one, all without rounding."""
    return torch.randint(3, shape).double()


@every_cdist
def test_cdist_derivatives_equal_finite_differences(cdist):
    check_derivatives(cdist, rand(2, 1, 3, 2), rand(3, 4, 2))


@every_norm
def test_pdist_derivatives_equal_finite_differences(p):
    check_derivatives(torch.pdist, rand(4, 3), p)


@pytest.mark.parametrize("p", [1, 1.5, 2])
def test_distances_of_points_to_themselves(p):
    check_derivatives(lambda x: torch.cdist(x, x, p), rand(4, 3))


def test_many_points_take_the_matmul_path_by_default():
    others = rand(26, 3)
    check_derivatives(lambda x: torch.cdist(x, others), rand(2, 3))


def test_curvature_where_one_coordinate_is_equal():
    check_derivatives(torch.cdist, torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 5.0]]))


def test_third_derivatives():
    check_derivatives(gradient(torch.cdist, 2), rand(3, 2), rand(4, 2))


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (by_matmul, [(2, 3, 2), (4, 2)]),
        (directly, [(3, 2), (2, 4, 2)]),
        (functools.partial(torch.cdist, p=1.5), [(3, 2), (4, 2)]),
        (functools.partial(torch.pdist, p=3), [(4, 2)]),
    ],
)
def test_late_transforms(fn, shapes):
    check_late_transforms(fn, *(rand(*shape) for shape in shapes))


def test_private_entry_points():
    check_derivatives(aten._cdist_forward, rand(3, 2), rand(4, 2), 3.0, None)
    check_derivatives(aten._pdist_forward, rand(3, 2), 3.0)


@every_cdist
def test_cdist_kinks_have_eagers_slopes(cdist):
    check_against_eager(cdist, lattice_points(9, 2), lattice_points(8, 2))
    check_against_eager(lambda x: cdist(x, x), lattice_points(6, 3))


@every_norm
def test_pdist_kinks_have_eagers_slopes(p):
    check_against_eager(lambda x: torch.pdist(x, p), lattice_points(12, 2))


@pytest.mark.parametrize("cdist", [by_matmul, directly], ids=["mm", "direct"])
def test_late_derivatives_are_finite_at_a_zero_distance(cdist):
    x = lattice_points(5, 2).requires_grad_()
    in_batch(gradient(lambda x: cdist(x, x), 1))(x)[0].square().sum().backward()
    assert x.grad.isfinite().all()
    result, pullback = vjp(cdist, x.detach(), x.detach())
    assert grad(lambda v: pullback(v)[0].sum())(result).isfinite().all()


@pytest.mark.parametrize("p", [2, math.inf])
@pytest.mark.parametrize("shapes", [[(0, 2), (3, 2)], [(2, 0), (3, 0)], [(2, 2), (0, 3, 2)]])
def test_empty_tensors(shapes, p):
    check_against_eager(functools.partial(torch.cdist, p=p), *(rand(*shape) for shape in shapes))


@pytest.mark.parametrize("block_size", [1, 20, 70])
def test_blocks_join_to_the_whole(monkeypatch, block_size):
    monkeypatch.setattr(derivatives, "_BLOCK_SIZE", block_size)
    check_against_eager(functools.partial(torch.cdist, p=3), rand(2, 3, 3), rand(5, 3))


def test_euclidean_jvp_does_not_build_the_differences():
    points = torch.randn(2000, 256), torch.randn(2000, 256)
    result_bytes = 2000 * 2000 * 4
    assert peak_bytes(lambda: jvp(torch.cdist, points, points)) < 12 * result_bytes


@pytest.mark.parametrize(
    "run",
    [
        lambda x: jvp(functools.partial(torch.cdist, p=1), (x, x), (x, x)),
        lambda x: jvp(directly, (x, x), (x, x)),
        lambda x: jvp(torch.pdist, (x,), (x,)),
        lambda x: vmap(lambda q: jvp(lambda q: torch.cdist(q[None], x, 3), (q,), (q,)))(x),
        lambda x: jacfwd(lambda q: torch.cdist(q[None], x, 1))(x[0]),
    ],
    ids=["p=1", "direct", "pdist", "vmap", "jacfwd"],
)
def test_other_jvps_go_in_blocks(monkeypatch, run):
    monkeypatch.setattr(derivatives, "_BLOCK_SIZE", 2**17)
    x = torch.randn(200, 200)
    difference_bytes = len(x) * x.nbytes
    assert peak_bytes(lambda: run(x)) < difference_bytes / 4


def test_one_reverse_pass_keeps_the_fused_kernels():
    cdist = functools.partial(torch.cdist, p=3)
    check_stays_fused(cdist, rand(3, 2), rand(4, 2), kernels="dist", formula_op="abs")
    check_stays_fused(lambda x: torch.pdist(x, 3), rand(4, 2), kernels="dist", formula_op="abs")


def test_infinite_point_has_an_infinite_distance():
    x1, x2 = torch.tensor([[torch.inf, 0.0]]), torch.zeros(1, 2)
    for p in NORMS:
        cdist = functools.partial(torch.cdist, p=p)
        assert_close(jvp(cdist, (x1, x2), (x2, x2))[0], cdist(x1, x2))


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (torch.cdist, (rand(3), rand(2, 3))),
        (torch.cdist, (rand(2, 1), rand(2, 3))),
        (torch.cdist, (rand(2, 3), rand(2, 3).float())),
        (torch.cdist, (rand(2, 2, 3), rand(3, 2, 3))),
        (functools.partial(torch.cdist, p=-1), (rand(2, 3), rand(2, 3))),
        (torch.pdist, (rand(2, 2, 3),)),
        (functools.partial(torch.pdist, p=-1), (rand(2, 3),)),
    ],
)
def test_what_eager_refuses_is_refused(fn, args):
    with pytest.raises(RuntimeError):
        fn(*args)
    with pytest.raises(RuntimeError, match=r"^(?!.*forward AD)"):
        jvp(fn, args, args)
