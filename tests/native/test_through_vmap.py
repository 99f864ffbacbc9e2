"""The rules reach the kernels, and everything that works around a vmap still does."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import grad, jvp, vjp, vmap
from torch.testing._internal.two_tensor import TwoTensor

import batchrules
from batchrules import native
from tests.helpers import coords, rand
from tests.native.helpers import kernels_run
from tools.memory import peak_bytes

sample = functools.partial(F.grid_sample, align_corners=False)

# A function of two tensors, how to make them with a batch of some size, and its kernels.
CASES = {
    "cdist": (
        functools.partial(torch.cdist, p=2.5),
        lambda *batch: (rand(*batch, 3, 2), rand(*batch, 2, 4, 2)),
        {"cdist", "cdist_backward"},
    ),
    "pdist": (
        lambda x, scale: F.pdist(x * scale, 3),
        lambda *batch: (rand(*batch, 4, 2), rand(*batch, 2)),
        {"pdist", "pdist_backward"},
    ),
    "grid_sample": (
        sample,
        lambda *batch: (rand(*batch, 2, 2, 2, 3, 2), coords(*batch, 2, 2, 1, 2, 3)),
        {"grid_sample", "grid_sample_image_backward", "grid_sample_grid_backward"},
    ),
}
every_case = pytest.mark.parametrize("case", CASES)
every_sharing = pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)], ids=str)
# A backward formula may call ``contiguous``, whose kernel is not one of the op's.
with_atens_copies = batchrules.installed(exclude=[torch.ops.aten.clone])


def shared_where(in_dims, *batches):
    return tuple(x if dim == 0 else x[0] for x, dim in zip(batches, in_dims, strict=True))


def setting(case, in_dims):
    function, make, _ = CASES[case]
    return function, shared_where(in_dims, *make(3))


def both_gradients(function):
    return grad(lambda *xs: function(*xs).sin().sum(), argnums=(0, 1))


def by_autograd(function, *args):
    leaves = [arg.clone().requires_grad_() for arg in args]
    return torch.autograd.grad(function(*leaves).sin().sum(), leaves)


@every_case
@every_sharing
@with_atens_copies
def test_per_sample_gradients(case, in_dims):
    function, args = setting(case, in_dims)
    with kernels_run() as names:
        actual = vmap(both_gradients(function), in_dims)(*args)
    assert set(names) == CASES[case][2]
    expected = batchrules.loop(functools.partial(by_autograd, function), in_dims)(*args)
    torch.testing.assert_close(actual, expected)


@every_case
@every_sharing
@pytest.mark.parametrize("way", [both_gradients, lambda f: functools.partial(by_autograd, f)])
def test_gradients_around_vmap(case, in_dims, way):
    function, args = setting(case, in_dims)
    with kernels_run() as names:
        actual = way(vmap(function, in_dims))(*args)
    assert set(names) == CASES[case][2]
    torch.testing.assert_close(actual, by_autograd(batchrules.loop(function, in_dims), *args))


@every_case
@with_atens_copies
def test_nested_vmap_runs_each_kernel_once_for_all_slices(case):
    function, make, _ = CASES[case]
    args = make(2)[0], make(3)[1]
    with kernels_run() as names:
        actual = vmap(vmap(both_gradients(function), (None, 0)), (0, None))(*args)
    assert len(names) <= 3
    inner = batchrules.loop(functools.partial(by_autograd, function), (None, 0))
    torch.testing.assert_close(actual, batchrules.loop(inner, (0, None))(*args))


@every_case
@every_sharing
def test_double_backward_by_plain_autograd(case, in_dims):
    function, args = setting(case, in_dims)
    leaves = [arg.clone().requires_grad_() for arg in args]
    assert torch.autograd.gradgradcheck(vmap(function, in_dims), leaves, fast_mode=True)


@every_case
def test_vectorized_jacobian_by_plain_autograd(case):
    function, args = setting(case, (0, None))
    jacobian = torch.autograd.functional.jacobian
    actual = jacobian(vmap(function, (0, None)), args, vectorize=True)
    torch.testing.assert_close(actual, jacobian(batchrules.loop(function, (0, None)), args))


@every_case
def test_gradients_around_nested_vmaps_that_share_each_operand_once(case):
    function, make, _ = CASES[case]
    args = make(2)[0], make(3)[1]
    mapped, looped = (way(way(function, (None, 0)), (0, None)) for way in (vmap, batchrules.loop))
    torch.testing.assert_close(by_autograd(mapped, *args), by_autograd(looped, *args))


@every_case
def test_plain_autograd_differentiates_per_sample_gradients(case):
    function, args = setting(case, (0, None))
    penalty = vmap(lambda *xs: both_gradients(function)(*xs)[0], (0, None))
    with kernels_run() as names:
        actual = by_autograd(penalty, *args)
    assert names
    with native.disabled():
        torch.testing.assert_close(actual, by_autograd(penalty, *args))


@every_case
def test_calls_outside_vmap_never_reach_a_kernel(case):
    function, make, _ = CASES[case]
    with kernels_run() as names:
        by_autograd(function, *make())
        both_gradients(function)(*make())
    assert not names


@pytest.mark.parametrize(("wanted", "kernel"), [(0, "image"), (1, "grid")])
def test_only_the_wanted_gradient_is_computed(wanted, kernel):
    _, args = setting("grid_sample", (0, 0))
    with kernels_run() as names:
        vmap(grad(lambda *xs: sample(*xs).sum(), wanted))(*args)
        grad(lambda *xs: vmap(sample)(*xs).sum(), wanted)(*args)
    assert names == ["grid_sample", f"grid_sample_{kernel}_backward"] * 2


@every_sharing
@pytest.mark.parametrize(
    ("channels", "wanted", "kernels"),
    [(2, (0,), ["image"]), (8, (0, 1), ["image", "grid"]), (2, (0, 1), []), (8, (1,), [])],
)
def test_in_2d_the_kernels_serve_only_where_they_win(in_dims, channels, wanted, kernels):
    args = shared_where(in_dims, rand(3, 2, channels, 3, 4), coords(3, 2, 2, 3, 2))
    with kernels_run() as names:
        actual = vmap(grad(lambda *xs: sample(*xs).sin().sum(), wanted), in_dims)(*args)
    assert names == [f"grid_sample_{kernel}_backward" for kernel in kernels]
    expected = batchrules.loop(functools.partial(by_autograd, sample), in_dims)(*args)
    torch.testing.assert_close(actual, [expected[i] for i in wanted])


@every_sharing
@pytest.mark.parametrize(
    ("points", "layout", "kernels"),
    [
        (1, torch.contiguous_format, []),
        (1, torch.channels_last, ["grid_sample", "grid_sample_grid_backward"]),
        (
            8,
            torch.contiguous_format,
            ["transposed", "grid_sample", "transposed", "grid_sample_grid_backward"],
        ),
    ],
)
def test_many_channels_are_read_side_by_side_if_that_pays(in_dims, points, layout, kernels):
    images = rand(6, 16, 2, 2).contiguous(memory_format=layout).unflatten(0, (3, 2))
    args = shared_where(in_dims, images, coords(3, 2, 1, points, 2))
    with kernels_run() as names:
        actual = vmap(grad(lambda *xs: sample(*xs).sin().sum(), 1), in_dims)(*args)
    assert names == kernels
    expected = batchrules.loop(functools.partial(by_autograd, sample), in_dims)(*args)
    torch.testing.assert_close(actual, expected[1])


def test_second_derivatives_through_many_channels():
    images, grids = rand(1, 16, 2, 2), coords(2, 1, 1, 4, 2)
    with kernels_run() as names:
        batchrules.testing.check_derivatives(vmap(sample, (None, 0)), images, grids)
    assert "transposed" in names
    leaves = [images.requires_grad_(), grids.requires_grad_()]
    assert torch.autograd.gradgradcheck(vmap(sample, (None, 0)), leaves, fast_mode=True)


@pytest.mark.parametrize(
    ("p", "rows", "kernel"), [(2, 3, None), (3, 3, "cdist"), (2, 25, "cdist"), (2, 26, "euclidean")]
)
def test_aten_keeps_tiny_point_sets_and_the_product_starts_where_eagers_does(p, rows, kernel):
    with kernels_run() as names:
        vmap(grad(lambda *xs: torch.cdist(*xs, p).sum()))(rand(2, 2, 3), rand(2, rows, 3))
    assert names == ([kernel, f"{kernel}_backward"] if kernel else [])


@pytest.mark.parametrize(
    ("function", "shared", "mapped"),
    [
        (sample, rand(2, 8, 8, 8, 16), coords(64, 2, 1, 2, 2, 3)),
        (lambda bank, x: torch.cdist(x, bank, 1), rand(64, 512), rand(64, 1, 512)),
    ],
)
def test_a_shared_operand_and_its_gradient_exist_once(function, shared, mapped):
    run = functools.partial(by_autograd, vmap(function, (None, 0)), shared, mapped)
    assert peak_bytes(run) < 4 * (shared.nbytes + mapped.nbytes)


@every_case
def test_compiles_to_one_graph_for_all_batch_sizes(case):
    function, make, kernels = CASES[case]
    mapped = vmap(both_gradients(function))
    compiled = torch.compile(mapped, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(*make(5))
    args = make(7)
    with kernels_run() as names, torch.compiler.set_stance("fail_on_recompile"):
        actual = compiled(*args)
    assert set(names) == kernels
    with native.disabled():
        torch.testing.assert_close(actual, mapped(*args))


def test_a_tensor_subclass_gets_atens_ops():
    function, (image, grid) = setting("grid_sample", (0, 0))
    with kernels_run() as names:
        both = vmap(function)(TwoTensor(image, image * 2), TwoTensor(grid, grid))
    assert not names
    torch.testing.assert_close(both.b, batchrules.loop(function)(image * 2, grid))


def test_a_tangent_given_straight_to_an_op_is_not_dropped():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        torch.ops.batchrules.pdist(forward_ad.make_dual(rand(3, 2), rand(3, 2)), 2.0)


@every_case
def test_transforms_through_the_backward_of_a_kernel(case):
    """The pull-back is linear, and its transpose is the jvp."""
    function, args = setting(case, (0, None))
    mapped = vmap(function, (0, None))
    result, pull_back = vjp(mapped, *args)
    cotangent, direction = torch.randn_like(result), torch.randn_like(result)
    torch.testing.assert_close(jvp(pull_back, (cotangent,), (direction,))[1], pull_back(direction))
    transposed = grad(lambda c: sum(g.square().sum() for g in pull_back(c)) / 2)(cotangent)
    torch.testing.assert_close(transposed, jvp(mapped, args, pull_back(cotangent))[1])


@every_case
def test_jvp_of_vmap_equals_finite_differences(case):
    function, args = setting(case, (0, None))
    tangents = tuple(map(torch.randn_like, args))
    looped = batchrules.loop(function, (0, None))
    ahead, behind = (
        looped(*(x + step * t for x, t in zip(args, tangents, strict=True)))
        for step in (1e-6, -1e-6)
    )
    actual = jvp(vmap(function, (0, None)), args, tangents)[1]
    torch.testing.assert_close(actual, (ahead - behind) / 2e-6)


@every_case
def test_dual_tensors_keep_their_tangents(case):
    function, args = setting(case, (0, None))
    tangents, looped = tuple(map(torch.randn_like, args)), batchrules.loop(function, (0, None))
    ahead, behind = (
        looped(*(x + step * t for x, t in zip(args, tangents, strict=True)))
        for step in (1e-6, -1e-6)
    )
    with forward_ad.dual_level():
        dual = vmap(function, (0, None))(*map(forward_ad.make_dual, args, tangents))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, (ahead - behind) / 2e-6)
