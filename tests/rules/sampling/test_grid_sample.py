import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacrev, vmap

import batchrules
from batchrules.testing import check_rule
from tests.helpers import HAS_3D_BICUBIC, coords, flat_view, needs_cuda, rand, stand_ins
from tools.memory import peak_bytes
from tools.rule_examples.sampling.grid_sample import cudnn_backward, cudnn_forward, cudnn_sampler

aten = torch.ops.aten
MASKS = [[True, True], [True, False], [False, True]]
# Interpolation, padding and align_corners.
OPTIONS = [
    (axes, options)
    for axes, interpolations in ((2, 3), (3, 3 if HAS_3D_BICUBIC else 2))
    for options in itertools.product(range(interpolations), range(3), (False, True))
]


def operands(axes, images=2):
    pixels, points = (4, 5, 3)[:axes], (3, 2, 4)[:axes]
    return rand(images, 2, *points), rand(images, 2, *pixels), coords(images, *points, axes)


def sample(image, grid):
    return F.grid_sample(image, grid, align_corners=False)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("axes", "options"), OPTIONS, ids=str)
def test_every_mode_and_padding(axes, options):
    cotangent, image, grid = operands(axes)
    check_rule(f"grid_sampler_{axes}d", image, grid, *options)
    for mask in MASKS:
        check_rule(f"grid_sampler_{axes}d_backward", cotangent, image, grid, *options, mask)


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize(("images", "thread_count"), [(0, 1), (1, 1), (1, 2), (2, 3)])
def test_fewer_images_than_threads(axes, images, thread_count):
    cotangent, image, grid = operands(axes, images)
    with threads(thread_count):
        check_rule(sample, image, grid)
        for mask in MASKS:
            check_rule(f"grid_sampler_{axes}d_backward", cotangent, image, grid, 0, 0, False, mask)


def test_two_different_batch_dims_keep_the_shape():
    result = vmap(sample, (0, 1))(torch.ones(3, 2, 4, 8, 8), torch.ones(2, 3, 5, 5, 2))
    assert result.shape == (3, 2, 4, 5, 5)


def test_an_empty_batch_keeps_the_shape():
    result = vmap(sample)(torch.ones(0, 2, 3, 4, 4), torch.ones(0, 2, 5, 5, 2))
    assert result.shape == (0, 2, 3, 5, 5)


def test_a_result_can_be_viewed_as_in_eager():
    check_rule(lambda image, grid: flat_view(sample(image, grid)), *operands(2)[1:])


@pytest.mark.parametrize("argnums", [0, 1, (0, 1)])
@pytest.mark.parametrize("align_corners", [False, True])
def test_per_sample_gradients(argnums, align_corners):
    def loss(image, grid):
        return F.grid_sample(image, grid, align_corners=align_corners).sin().sum()

    check_rule(grad(loss, argnums), *operands(2)[1:])


def test_second_derivative():
    first = grad(lambda grid, image: sample(image, grid).square().sum())
    _, image, grid = operands(2, images=1)
    check_rule(grad(lambda grid, image: first(grid, image).square().sum()), grid, image)


@pytest.mark.parametrize("axes", [2, 3])
def test_jacobians_equal_plain_autograd(axes):
    inputs = operands(axes)[1:]
    expected = torch.autograd.functional.jacobian(sample, inputs)
    for argnum in (0, 1):
        torch.testing.assert_close(jacrev(sample, argnum)(*inputs), expected[argnum])


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
def test_autograd_outside_vmap(in_dims):
    inputs = [
        (x if dim is None else torch.stack([x, x / 2, x / 3])).requires_grad_()
        for x, dim in zip(operands(2)[1:], in_dims, strict=True)
    ]
    got, expected = (
        torch.autograd.grad(mapping(sample, in_dims)(*inputs).sin().sum(), inputs)
        for mapping in (vmap, batchrules.loop)
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("images", [1, 3])
@pytest.mark.parametrize("thread_count", [1, 4])
def test_a_shared_image_is_not_copied(images, thread_count):
    image, grids = rand(images, 4, 64, 64), coords(32, images, 1, 4, 2)
    slopes = vmap(grad(lambda grid: sample(image, grid).sum()))
    with threads(thread_count):
        assert peak_bytes(lambda: slopes(grids)) < image.nbytes


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 1, 4, 4), (1, 3, 3, 2)),
        ((1, 1, 4, 4), (2, 3, 3, 2)),
        ((1, 1, 4, 4), (1, 3, 3, 3)),
        ((1, 4, 4), (1, 3, 3, 2)),
        ((1, 1, 0, 4), (1, 3, 3, 2)),
    ],
    ids=str,
)
def test_shapes_that_eager_refuses(shapes, in_dims):
    args = [rand(*s) if d is None else rand(2, *s) for s, d in zip(shapes, in_dims, strict=True)]
    for mapping in (batchrules.loop, vmap):
        with pytest.raises(RuntimeError):
            mapping(sample, in_dims)(*args)


def cudnn_loss(image, grid):
    return torch.cudnn_grid_sampler(image, grid).sin().sum()


@pytest.mark.parametrize("channels", [3, 400, 1024])
def test_cudnn_is_never_pushed_past_its_channels(channels):
    image, grid = rand(2, channels, 2, 3), coords(2, 2, 2, 2)
    with cudnn_sampler():
        check_rule(aten.cudnn_grid_sampler, image, grid)
        check_rule(grad(cudnn_loss, (0, 1)), image, grid)


def test_too_many_channels_in_one_slice_are_still_refused():
    with cudnn_sampler(), pytest.raises(RuntimeError, match="1024 channels"):
        vmap(aten.cudnn_grid_sampler, (0, None))(rand(2, 1, 1025, 2, 2), coords(1, 2, 2, 2))


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
def test_cudnn_is_never_pushed_past_32_bit_indices(in_dims):
    shapes = (1, 4, 2**14, 2**14), (1, 2**14, 2**14, 2)
    args = [
        torch.empty(shape if dim is None else (8, *shape), device="meta")
        for shape, dim in zip(shapes, in_dims, strict=True)
    ]
    kernels = {"cudnn_grid_sampler": cudnn_forward, "cudnn_grid_sampler_backward": cudnn_backward}
    with stand_ins("Meta", **kernels):
        gradients = vmap(grad(cudnn_loss, (0, 1)), in_dims)(*args)
    assert [g.shape for g in gradients] == [(8, *shape) for shape in shapes]


@needs_cuda
@pytest.mark.parametrize("channels", [3, 400, 1024, 1025])
@pytest.mark.parametrize("argnums", [0, 1, (0, 1)])
def test_cudnn_on_a_gpu(channels, argnums):
    def loss(image, grid):
        return F.grid_sample(image, grid, align_corners=True).sin().sum()

    image, grid = rand(2, channels, 5, 6).cuda(), coords(2, 3, 4, 2).cuda()
    if channels <= 1024:  # Beyond that, eager leaves cuDNN for PyTorch's own kernel.
        check_rule(aten.cudnn_grid_sampler, image, grid)
    check_rule(grad(loss, argnums), image, grid)
