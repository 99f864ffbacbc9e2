import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import jacobian
from torch.func import grad, jacrev, vjp, vmap

import batchrules
from batchrules.testing import check_rule
from tests.helpers import flat_view, needs_cuda, rand
from tools.memory import peak_bytes

POWERS = [0, 0.5, 1, 2, 3, math.inf]
MATMUL, DIRECT = "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"
METRICS = [functools.partial(torch.cdist, p=p) for p in POWERS] + [
    functools.partial(torch.cdist, compute_mode=mode) for mode in (MATMUL, DIRECT)
]
metrics = pytest.mark.parametrize("cdist", METRICS, ids=lambda metric: str(metric.keywords))


def check_with_gradients(distances, *points):
    def pull_back(cotangent, *points):
        return vjp(distances, *points)[1](cotangent)

    check_rule(lambda *points: flat_view(distances(*points)), *points)
    check_rule(pull_back, torch.randn_like(distances(*points)), *points)


@metrics
@pytest.mark.parametrize(
    "shapes", [((4, 2), (5, 2)), ((2, 1, 3, 2), (3, 4, 2)), ((3, 2), (2, 4, 2))], ids=str
)
def test_cdist(cdist, shapes):
    check_with_gradients(cdist, *(rand(*shape) for shape in shapes))


@pytest.mark.parametrize(
    "shapes",
    [((0, 2), (3, 2)), ((3, 2), (0, 2)), ((3, 0), (4, 0)), ((0, 3, 2), (4, 2))],
    ids=str,
)
@pytest.mark.parametrize("mode", [MATMUL, DIRECT])
def test_cdist_of_nothing(shapes, mode):
    cdist = functools.partial(torch.cdist, compute_mode=mode)
    check_with_gradients(cdist, *(rand(*shape) for shape in shapes))


@pytest.mark.parametrize("p", POWERS)
def test_zero_distances(p):
    check_with_gradients(lambda x: torch.cdist(x, x, p), rand(4, 3))


@metrics
@pytest.mark.parametrize("argnum", [0, 1])
def test_jacobian_equals_plain_autograd(cdist, argnum):
    # Small integers, some of them shared: a zero distance is exactly zero on both paths.
    x1, x2 = torch.randint(-9, 9, (2, 2, 4, 3)).double()
    x2[:, 0] = x1[0, 1]
    points = x1[0], x2
    torch.testing.assert_close(jacrev(cdist, argnum)(*points), jacobian(cdist, points)[argnum])


def test_jacobian_by_hand():
    anchors = torch.tensor([[3.0], [-2.0]])
    slopes = jacrev(lambda a: torch.cdist(a, anchors))(torch.tensor([[0.0], [1.0]]))
    assert slopes.flatten().tolist() == [-1, 0, 1, 0, 0, -1, 0, 1]


def test_an_empty_batch_of_cotangents():
    pull_back = vjp(torch.cdist, torch.randn(4, 2), torch.randn(5, 2))[1]
    assert [g.shape for g in vmap(pull_back)(torch.ones(0, 4, 5))] == [(0, 4, 2), (0, 5, 2)]


def test_merging_rows_keeps_the_direct_path():
    """Far from the origin, the matmul path would lose these small distances."""
    x1, x2 = 1e4 + torch.rand(20, 4, 2), 1e4 + torch.rand(3, 2)
    batchrules.check(torch.cdist, x1, x2, in_dims=(0, None))


@pytest.mark.parametrize("argnum", [0, 1])
def test_one_gradient_on_the_matmul_path(argnum):
    check_rule(grad(lambda *xs: torch.cdist(*xs).sin().sum(), argnum), rand(26, 2), rand(2, 3, 2))


def test_autograd_outside_reaches_the_operand_that_grad_left_alone():
    queries, bank = rand(3, 2, 4), rand(30, 4).requires_grad_()

    def score(query):
        return torch.cdist(query, bank).sin().sum()

    def plain_gradient(query):
        query = query.clone().requires_grad_()
        return torch.autograd.grad(score(query), query, create_graph=True)[0]

    got, expected = (
        torch.autograd.grad(slopes(queries).square().sum(), bank)
        for slopes in (vmap(grad(score)), batchrules.loop(plain_gradient))
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("p", [1, 2])
def test_a_shared_bank_gets_no_copy_and_no_gradient(p):
    queries, bank = rand(32, 1, 256), rand(200, 256)
    slopes = vmap(grad(lambda query: torch.cdist(query, bank, p).sum()))
    assert peak_bytes(lambda: slopes(queries)) < 4 * bank.nbytes


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize(
    "op", [torch.cdist, lambda a, b: torch.ops.aten._cdist_forward(a, b, 2, 0)]
)
@pytest.mark.parametrize(
    ("x1", "x2"),
    [
        (torch.ones(3), torch.ones(4, 3)),
        (torch.ones(4, 2), torch.ones(4, 3)),
        (torch.ones(2, 4, 3), torch.ones(3, 4, 3)),
        (torch.ones(4, 3), torch.ones(4, 3).double()),
        (torch.ones(30, 3).double(), torch.ones(4, 3)),
        (torch.ones(4, 3).long(), torch.ones(4, 3).long()),
        (torch.ones(4, 3).half(), torch.ones(4, 3).half()),
    ],
)
def test_points_that_eager_refuses(x1, x2, op, in_dims):
    args = [
        x if d is None else torch.stack([x] * 9) for x, d in zip((x1, x2), in_dims, strict=True)
    ]
    for mapping in (batchrules.loop, vmap):
        with pytest.raises(RuntimeError):
            mapping(op, in_dims)(*args)


def test_bfloat16_takes_the_matmul_path_as_in_eager():
    x1, x2 = torch.randint(-3, 4, (2, 3, 26, 2)).bfloat16()
    batchrules.check(torch.cdist, x1, x2[0], in_dims=(0, None))


@pytest.mark.parametrize("p", POWERS)
@pytest.mark.parametrize("shape", [(5, 3), (2, 1), (1, 3)], ids=str)
def test_pdist(p, shape):
    check_with_gradients(lambda x: F.pdist(x, p), rand(*shape))


@pytest.mark.parametrize("p", POWERS)
def test_pdist_jacobian_with_a_repeated_point(p):
    x = rand(4, 2)
    x[3] = x[1]
    pdist = functools.partial(F.pdist, p=p)
    torch.testing.assert_close(jacrev(pdist)(x), jacobian(pdist, x))


@pytest.mark.parametrize("shape", [(0, 2), (3, 0)], ids=str)
def test_pdist_of_nothing(shape):
    check_rule(F.pdist, rand(*shape))
    assert vmap(grad(lambda x: F.pdist(x).sum()))(rand(2, *shape)).shape == (2, *shape)


@needs_cuda
@metrics
def test_on_a_gpu(cdist):
    check_with_gradients(cdist, rand(4, 2).cuda(), rand(5, 2).cuda())
    check_with_gradients(F.pdist, rand(4, 2).cuda())
