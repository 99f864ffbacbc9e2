"""What only CUDA's kernels demand, on stand-ins that are as strict, and on meta tensors."""

import sys

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import batchrules
from batchrules.authoring import aten
from tests.helpers import coords, rand, stand_ins
from tests.models.helpers import plain_grad, weights
from tools.batch_norm_stand_ins import vendor_batch_norm
from tools.rule_examples.sampling.affine_grid import cudnn_generator
from tools.rule_examples.sampling.grid_sample import cudnn_sampler

vendor_ops = pytest.mark.parametrize("op", [aten.cudnn_batch_norm, aten.miopen_batch_norm])


@vendor_ops
def test_a_batch_norms_weight_gradient_is_differentiated_by_the_input(op):
    def by_op(weight, x):
        return op(x, weight, torch.zeros_like(weight), None, None, True, 0.1, 1e-5)[0].sin().sum()

    def by_formula(weight, x):
        return ((x - x.mean(0)) * (x.var(0, correction=0) + 1e-5).rsqrt() * weight).sin().sum()

    weight, xs = rand(2).requires_grad_(), rand(3, 5, 2).requires_grad_()
    rows = [torch.autograd.grad(by_formula(weight, x), weight, create_graph=True)[0] for x in xs]
    expected = torch.autograd.grad(torch.stack(rows).cos().sum(), xs)
    with vendor_batch_norm():
        found = torch.autograd.grad(vmap(grad(by_op), (None, 0))(weight, xs).cos().sum(), xs)
    assert_close(found, expected)


@vendor_ops
def test_a_batch_norm_of_one_channel_gets_a_dense_input(op):
    def normalize(x, mean, var):
        return op(x, mean * 0 + 1, mean * 0, mean, var, True, 0.1, 1e-5)[0]

    with vendor_batch_norm():
        batchrules.check(normalize, rand(3, 4, 1, 5), rand(3, 1), rand(3, 1).exp())


def test_a_bags_spare_size_is_not_taken_for_the_next_slices():
    def dense_backward(grad, indices, bag_of, sizes, winners, rows, *options):
        shares = grad[bag_of] / sizes[bag_of, None]
        return grad.new_zeros(rows, grad.size(1)).index_add_(0, indices, shares)

    def backward(grad):
        saved = indices, offsets, torch.tensor([0, 0, 1, 1, 1]), sizes, sizes[:0]
        return aten._embedding_bag_backward(grad, *saved, 4, False, 1, False, None, -1)

    indices, offsets = torch.tensor([3, 0, 1, 1, 2]), torch.tensor([0, 2, 5])
    sizes = torch.tensor([2, 3, 99])  # With include_last_offset, CUDA never writes the last.
    with stand_ins(_embedding_bag_dense_backward=dense_backward):
        batchrules.check(backward, rand(3, 2, 2))


def test_cudnns_sampler_never_gets_more_images_than_it_takes():
    def loss(image, grid):
        return aten.cudnn_grid_sampler(image, grid).sin().sum()

    images, grids = rand(2, 2**15, 1, 2, 2), coords(2, 2**15, 1, 1, 2)
    with cudnn_sampler():
        batchrules.check(grad(loss, (0, 1)), images, grids)


def test_plain_autograd_differentiates_the_gradient_of_cudnns_sampler():
    def normals(image, grids):
        return torch.func.vmap(grad(lambda x: aten.cudnn_grid_sampler(image, x).sin().sum()))(grids)

    leaves = rand(1, 2, 3, 3).requires_grad_(), coords(2, 1, 1, 2, 2).requires_grad_()
    with cudnn_sampler():
        assert torch.autograd.gradcheck(normals, leaves, fast_mode=True)


def test_cudnns_grid_generator_never_gets_more_transforms_than_it_takes():
    def loss(theta):
        return aten.cudnn_affine_grid_generator(theta, 2**15, 1, 2, 2).sin().sum()

    with cudnn_generator():
        batchrules.check(grad(loss), rand(2, 2**15, 2, 3))


class LargestBuffer(TorchDispatchMode):
    """CUDA's ``_cdist_backward`` allocates one number for each pair of points and feature."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not aten._cdist_backward.default:
            return op(*args, **(kwargs or {}))
        self.elements = max(self.elements, args[0].numel() * args[1].size(-1))
        return torch.empty_like(args[1])


@pytest.mark.parametrize("in_dims", [(0, 0, 0, 0), (0, 0, None, 0)])
def test_distance_gradients_ask_for_no_more_memory_than_a_slice(in_dims):
    def backward(grad, x1, x2, dist):
        return aten._cdist_backward(grad, x1, x2, 1.0, dist)

    shapes = (1000, 1000), (1000, 128), (1000, 128), (1000, 1000)
    pairs = zip(in_dims, shapes, strict=True)
    args = [torch.empty(*[64] * (dim == 0), *shape, device="meta") for dim, shape in pairs]
    with LargestBuffer() as largest:
        assert vmap(backward, in_dims)(*args).shape == (64, 1000, 128)
    assert largest.elements == 1000 * 1000 * 128


@pytest.mark.parametrize("mapping", [vmap, batchrules.vmap])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_module_does_not_flatten_the_transforms_wrappers(kind, mapping, monkeypatch):
    def loss(weights, x):
        return functional_call(module, weights, x)[0].sin().sum()

    module, xs = kind(2, 3).double(), rand(4, 5, 2)
    expected = batchrules.loop(plain_grad(loss), (None, 0))(weights(module), xs)
    # To ``flatten_parameters``, every tensor now looks like one that cuDNN takes.
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "device", property(as_seen_by_cudnn), raising=False)
    monkeypatch.setattr(torch.backends.cudnn.m, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn.m, "_init", lambda: True)
    assert torch.backends.cudnn.is_acceptable(xs)
    assert_close(mapping(grad(loss), (None, 0))(weights(module), xs), expected)


def as_seen_by_cudnn(tensor):
    asker = sys._getframe(1).f_globals["__name__"]
    return torch.device("cuda" if asker == "torch.backends.cudnn" else "cpu")
