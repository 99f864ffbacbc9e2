import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacfwd, jvp, vmap
from torch.testing import assert_close

import batchrules
from batchrules.authoring import aten
from batchrules.testing import check_derivatives
from tests.helpers import HAS_3D_BICUBIC, coords, rand
from tests.rules.derivative_checks import (
    check_against_eager,
    check_late_transforms,
    check_stays_fused,
    count_ops,
)
from tools.memory import peak_bytes

SIZES = {2: (4, 5), 3: (2, 4, 3)}
KINDS = [(2, "bilinear"), (2, "nearest"), (2, "bicubic"), (3, "bilinear"), (3, "nearest")]
KINDS += [(3, "bicubic")] if HAS_3D_BICUBIC else []
PADDINGS = ["zeros", "border", "reflection"]

every_option = pytest.mark.parametrize(
    ("axes", "mode", "padding", "align_corners"),
    [(*kind, *rest) for kind in KINDS for rest in itertools.product(PADDINGS, [False, True])],
)
both_ranks = pytest.mark.parametrize("axes", SIZES)


def sampler(mode="bilinear", padding="zeros", align_corners=False):
    return functools.partial(
        F.grid_sample, mode=mode, padding_mode=padding, align_corners=align_corners
    )


def inputs(axes):
    """Most positions are inside the image; some are several reflections away."""
    grid = coords(2, *(3, 4, 1)[:axes], axes)
    grid[:, 0] *= 4
    return rand(2, 3, *SIZES[axes]), grid


def second_order(fn):
    return lambda x, *rest: jvp(grad(lambda x: fn(x, *rest).square().sum()), (x,), (x,))[1]


@every_option
def test_derivatives_equal_finite_differences(axes, mode, padding, align_corners):
    check_derivatives(sampler(mode, padding, align_corners), *inputs(axes))


@every_option
def test_pixel_borders_and_edges_have_eagers_slopes(axes, mode, padding, align_corners):
    sizes = [size + align_corners for size in (1, 4, 2)[-axes:]]
    steps = [torch.arange(-28, 29).double() / 8] * axes
    grid = torch.stack([x[torch.randint(len(x), (400,))] for x in steps], -1)
    grid = grid.view(1, *[1] * (axes - 1), -1, axes)
    check_against_eager(sampler(mode, padding, align_corners), rand(1, 2, *sizes), grid)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(1, 1, 13, 28), (1, 1, 5, 7, 11)], ids=str)
def test_identity_warp_rounds_into_eagers_cells(size, align_corners, dtype):
    image, axes = rand(*size, dtype=dtype), len(size) - 2
    grid = F.affine_grid(torch.eye(axes, axes + 1, dtype=dtype)[None], size, align_corners)
    first = grad(lambda grid: sampler(align_corners=align_corners)(image, grid).sum())
    assert_close(jvp(first, (grid,), (grid,))[0], first(grid), rtol=1e-3, atol=1e-3)


@both_ranks
def test_one_argument_at_a_time(axes):
    image, grid = inputs(axes)
    check_derivatives(lambda image: sampler()(image, grid), image)
    check_derivatives(lambda grid: sampler()(image, grid), grid)
    assert not jvp(lambda unused: sampler()(image, grid), (grid,), (grid,))[1].any()


def test_only_the_images_tangent_is_batched():
    image, grid = inputs(2)

    def tangent(step):
        return jvp(sampler(), (image, grid), (step, grid))[1]

    batchrules.check(tangent, rand(3, *image.shape))


def test_third_derivatives():
    image, grid = inputs(2)
    check_derivatives(grad(lambda grid: sampler("bicubic")(image, grid).sin().sum()), grid)


@pytest.mark.parametrize(
    ("op", "axes", "options"),
    [
        (torch.grid_sampler, 2, (0, 0, True)),
        (torch.grid_sampler_2d, 2, (2, 2, False)),
        (torch.grid_sampler_3d, 3, (0, 1, True)),
    ],
)
def test_entry_points_and_late_transforms(op, axes, options):
    check_derivatives(op, *inputs(axes), *options)
    check_late_transforms(lambda *args: op(*args, *options), *inputs(axes))


def test_float32_only_entry_point():
    image, grid = (x.float() for x in inputs(2))
    check_against_eager(
        lambda *args: aten._grid_sampler_2d_cpu_fallback(*args, 0, 1, True), image, grid
    )


@both_ranks
@pytest.mark.parametrize("align_corners", [False, True])
def test_affine_grid(axes, align_corners):
    def make_grid(theta):
        return F.affine_grid(theta, (2, 1, *SIZES[axes]), align_corners).sin()

    check_derivatives(make_grid, rand(2, axes, axes + 1))
    check_late_transforms(make_grid, rand(2, axes, axes + 1))


@both_ranks
def test_one_reverse_pass_keeps_the_fused_kernels(axes):
    image, grid = inputs(axes)
    check_stays_fused(
        lambda grid, image: sampler()(image, grid),
        grid,
        image,
        kernels="grid_sampl",
        formula_op="floor",
    )


def test_jacfwd_takes_the_slopes_once_for_all_tangents():
    image, grid = inputs(2)
    counts = count_ops(jacfwd(sampler(), 1), image, grid)
    assert counts["grid_sampler_2d_backward"] == 1
    assert not counts["grid_sample_tangent"]


@both_ranks
def test_one_jvp_is_three_fused_calls(axes):
    args = inputs(axes)
    counts = count_ops(jvp, sampler(), args, args)
    assert sum(count for name, count in counts.items() if "grid_sampl" in name) == 3
    assert "floor" not in counts


def test_eikonal_loss_builds_one_gradient_of_a_shared_image():
    planes, points = rand(1, 4, 64, 64), coords(200, 1, 1, 1, 2)

    def loss(planes):
        normals = vmap(grad(lambda point: sampler()(planes, point).sum()))(points)
        return (normals.norm(dim=-1) - 1).square().mean()

    assert peak_bytes(lambda: grad(loss)(planes)) < 10 * planes.nbytes


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -1e30])
def test_bad_position_stays_in_its_slice(padding, bad):
    image, grid = inputs(2)
    grids = torch.stack([grid, torch.full_like(grid, bad)])
    sample = functools.partial(sampler(padding=padding), image)
    for derivative in (second_order(sample), lambda grid: jvp(sample, (grid,), (grid,))[1]):
        assert_close(vmap(derivative)(grids)[0], derivative(grid))


def test_pixel_that_is_not_read_may_be_infinite():
    image = torch.full((1, 1, 2, 2), torch.inf)
    outside = torch.full((1, 1, 1, 2), 3.0)
    assert not hessian(lambda grid: sampler()(image, grid).sum())(outside).any()


@pytest.mark.parametrize(
    ("image", "grid"),
    [((0, 2, 3, 3), (0, 2, 2, 2)), ((1, 0, 3, 3), (1, 2, 2, 2)), ((1, 2, 3, 3), (1, 0, 2, 2))],
)
def test_empty_tensors(image, grid):
    check_against_eager(sampler(), rand(*image), coords(*grid))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_dtype_is_kept(dtype):
    image, grid = (x.to(dtype) for x in inputs(2))
    assert jvp(sampler(), (image, grid), (image, grid))[1].dtype == dtype
    assert second_order(sampler())(image, grid).dtype == dtype


@pytest.mark.parametrize(
    ("image", "grid", "mode"),
    [
        (rand(2, 1, 3, 3), coords(1, 2, 2, 2), "bilinear"),
        (rand(1, 1, 3, 3), coords(1, 2, 2, 3), "bilinear"),
        (rand(1, 1, 0, 3), coords(1, 2, 2, 2), "bilinear"),
        (rand(1, 1, 3), coords(1, 2, 1), "bilinear"),
        (rand(1, 1, 3, 3), coords(1, 2, 2, 2).float(), "bilinear"),
        pytest.param(
            *(rand(1, 1, 3, 3, 3), coords(1, 2, 2, 2, 3), "bicubic"),
            marks=pytest.mark.skipif(HAS_3D_BICUBIC, reason="eager takes it"),
        ),
    ],
)
def test_what_eager_refuses_is_refused(image, grid, mode):
    with pytest.raises(RuntimeError) as eager:
        sampler(mode)(image, grid)
    with pytest.raises(RuntimeError) as ours:
        second_order(sampler(mode))(image, grid)
    assert str(ours.value) == str(eager.value)
