import sys

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close

import batchrules
from tests.helpers import rand

COPIES = [torch.Tensor.float, torch.clone, torch.zeros_like]


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize(
    ("layout", "shape"),
    [(torch.channels_last, (2, 3, 4, 5)), (torch.channels_last_3d, (2, 3, 4, 5, 2))],
)
def test_each_slice_is_channels_last(copy, layout, shape):
    xs = rand(*shape, 3)
    ys = vmap(lambda x: copy(x, memory_format=layout), -1)(xs)
    for x, y in zip(xs.unbind(-1), ys, strict=True):
        torch.testing.assert_close(y, copy(x, memory_format=layout), check_stride=True)


@pytest.mark.parametrize("copy", COPIES)
def test_the_batch_does_not_count_towards_the_rank(copy):
    with pytest.raises(RuntimeError, match="rank 4"):
        vmap(lambda x: copy(x, memory_format=torch.channels_last))(rand(2, 3, 4, 5))


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the question is refused")
LAST, LAST_3D = torch.channels_last, torch.channels_last_3d


@on_linux
@pytest.mark.parametrize("in_dim", [0, 2, -1])
@pytest.mark.parametrize(("layout", "shape"), [(LAST, (2, 3, 4, 5)), (LAST_3D, (2, 3, 4, 5, 2))])
def test_a_slice_says_whether_it_is_channels_last(layout, shape, in_dim):
    def ask(x):
        permuted = x.movedim(-1, 1)
        made = [y.contiguous(memory_format=layout) for y in (x, permuted)]
        tensors = [x, permuted, x[0], *made, made[0].sin(), x.to(memory_format=layout)]
        return torch.tensor([y.is_contiguous(memory_format=layout) for y in tensors]), made

    xs = rand(3, *shape).movedim(0, in_dim).contiguous()
    answers, made = vmap(ask, in_dim)(xs)
    for i, x in enumerate(xs.unbind(in_dim)):
        assert_close((answers[i], [y[i] for y in made]), ask(x))


@on_linux
def test_the_refusal_is_back_without_the_family():
    ask = vmap(lambda x: x.contiguous(memory_format=LAST))
    with batchrules.installed(exclude=["memory_format"]), pytest.raises(RuntimeError, match="NYI"):
        ask(rand(2, 2, 3, 4, 5))
    assert ask(rand(2, 2, 3, 4, 5))[0].is_contiguous(memory_format=LAST)


@pytest.mark.stock
def test_the_refusal_is_back_after_uninstalling():
    batchrules.install()
    batchrules.uninstall()
    with pytest.raises(RuntimeError, match="NYI"):
        vmap(lambda x: x.contiguous(memory_format=LAST))(rand(2, 2, 3, 4, 5))


LAYERS = {
    "group norm": lambda x, w: F.group_norm(x, 2, w, w),
    "bare group norm": lambda x, w: F.group_norm(x, 2) * w[0],
    "batch norm": lambda x, w: F.batch_norm(x, None, None, w, w, training=True),
    "batch norm in eval": lambda x, w: F.batch_norm(x, w.detach(), w.detach().exp(), w),
    "instance norm": lambda x, w: F.instance_norm(x, weight=w),
    "global pooling": lambda x, w: F.adaptive_avg_pool2d(x * w[:, None, None], 1),
    "global 3-d pooling": lambda x, w: F.adaptive_avg_pool3d(x.unflatten(3, (2, 3)), 1) * w[0],
    "max pooling": lambda x, w: F.max_pool2d(x, 2) * w[0],
    "shuffles": lambda x, w: F.pixel_shuffle(F.channel_shuffle(x, 2), 2) * w[0],
}


@on_linux
@pytest.mark.parametrize("images", [1, 2])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_on_images_permuted_from_hwc(name, images):
    def loss(x, w):
        return LAYERS[name](x.permute(0, 3, 1, 2), w).sin().sum()

    def reference(x, w):  # Some of eager's backward kernels misread a permuted image.
        return LAYERS[name](x.permute(0, 3, 1, 2).contiguous(), w).sin().sum()

    xs, w = rand(3, images, 2, 6, 4), rand(4)
    for transform in (lambda f: f, lambda f: grad(f, (0, 1)), lambda f: jacrev(grad(f))):
        found = vmap(transform(loss), (0, None))(xs, w)
        assert_close(found, batchrules.loop(transform(reference), (0, None))(xs, w))


@on_linux
def test_half_precision_group_norm_of_permuted_images():
    xs = rand(3, 2, 5, 6, 4).bfloat16()
    batchrules.check(lambda x: F.group_norm(x.permute(0, 3, 1, 2), 2), xs)


def test_restriding_in_place_is_refused_and_not_ignored():
    with pytest.raises(RuntimeError, match="Use as_strided"):
        vmap(lambda x: x.clone().as_strided_((2, 2), (1, 2)))(rand(3, 2, 2))
