import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.func import grad, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import batchrules
from batchrules.authoring import aten
from tests.helpers import needs_cuda, rand
from tools.attention_stand_ins import cuda_attention

attention = F.scaled_dot_product_attention
B, HEADS, L, S, E = 3, 4, 5, 6, 2


def inputs(in_dims, n=2, kv_heads=HEADS, mask_shape=(L, S)):
    shapes = (n, HEADS, L, E), (n, kv_heads, S, E), (n, kv_heads, S, E), mask_shape
    return [rand(*(() if d is None else (B,)), *s) for d, s in zip(in_dims, shapes, strict=False)]


def subsets(count):
    return [dims for dims in itertools.product((0, None), repeat=count) if 0 in dims]


def gradients(fn, count=3):
    return grad(lambda *args: fn(*args).sin().sum(), argnums=tuple(range(count)))


def assert_backward_outside_equals_loop(fn, args, in_dims):
    leaves = [x.requires_grad_() for x in args]
    got, expected = (
        torch.autograd.grad(mapped(fn, in_dims)(*leaves).sin().sum(), leaves)
        for mapped in (vmap, batchrules.loop)
    )
    torch.testing.assert_close(got, expected)


class Storages(TorchDispatchMode):
    """Records the kernels called, and the largest storage that any op returns."""

    def __init__(self):
        super().__init__()
        self.largest, self.attention_calls = 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x)]
        self.largest = max([self.largest, *sizes])
        self.attention_calls += "flash_attention" in op.name()
        return result


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("mask_shape", [(L, S), (0, 1, 1, S), (1, HEADS, L, S), (0, HEADS, L, 1)])
def test_any_subset_batched_with_masks_and_grouped_queries(n, mask_shape):
    def grouped(*args):
        return attention(*args, scale=0.7, enable_gqa=True)

    for in_dims in subsets(4):
        args = inputs(in_dims, n, kv_heads=2, mask_shape=[size or n for size in mask_shape])
        batchrules.check(gradients(grouped), *args, in_dims=in_dims)


def test_causal_with_only_the_cotangent_batched():
    out, pull = vjp(lambda *qkv: attention(*qkv, is_causal=True), *inputs([None] * 3))
    batchrules.check(pull, rand(B, *out.shape))


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
def test_heads_can_be_joined_with_a_view_as_in_the_loop(in_dims):
    def joined(q, k):
        return attention(q.transpose(1, 2), k, k).transpose(1, 2).view(2, L, -1)

    q, k = inputs(in_dims)
    batchrules.check(joined, q.transpose(-3, -2).contiguous(), k, in_dims=in_dims)


def test_nan_and_fully_masked_rows_stay_in_their_slice():
    q, k, v, mask = inputs([0] * 4)
    k[0, 0, 0, 0], mask[1, 2] = torch.nan, -1
    batchrules.check(gradients(attention), q, k, v, mask > 0)


@pytest.mark.parametrize("in_dims", [(0, 0, 0, 0), (0, None, None, None), (None, None, None, 0)])
def test_a_mask_that_requires_grad(in_dims):
    batchrules.check(gradients(attention, 4), *inputs(in_dims), in_dims=in_dims)
    assert_backward_outside_equals_loop(attention, inputs(in_dims), in_dims)


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("mask_dim", [0, None])
def test_one_kernel_call_each_way_and_nothing_quadratic(n, mask_dim):
    length = 256
    qkv = torch.randn(3, B, n, 2, length, E)
    padding = torch.randn(*(() if mask_dim is None else (B,)), n, 1, 1, length)

    def expanded(q, k, v, mask):
        return attention(q, k, v, mask.expand(n, 2, length, length))

    with Storages() as seen:
        vmap(gradients(expanded), (0, 0, 0, mask_dim))(*qkv, padding)
    assert seen.attention_calls == 2
    assert seen.largest <= qkv.nbytes


def test_shared_keys_are_not_copied_per_slice():
    cache = torch.randn(2, HEADS, 64, E)
    with Storages() as seen:
        vmap(lambda q: attention(q, cache, cache))(torch.randn(8, 2, HEADS, 1, E))
    assert seen.largest <= cache.nbytes


@pytest.mark.parametrize("in_dims", subsets(4))
@pytest.mark.parametrize("randomness", ["different", "same"])
def test_dropout_obeys_randomness(in_dims, randomness):
    # With the identity for values, the result is the weights, and its gradient their column sums.
    q, k, _, mask = inputs([None] * 4)
    one = (q, k, torch.eye(S).double().expand(2, HEADS, S, S), mask > -1)
    args = [x if d is None else torch.stack([x] * B) for x, d in zip(one, in_dims, strict=True)]

    def run(q, k, v, mask):
        out, pull = vjp(lambda v: attention(q, k, v, mask, dropout_p=0.5), v)
        return out, pull(torch.ones_like(out))[0], attention(q, k, v, mask, dropout_p=0.5)

    out, value_grad, without_grad = vmap(run, in_dims, randomness=randomness)(*args)
    torch.testing.assert_close(value_grad[..., 0], out.sum(-2))
    for dropped in (out, without_grad):
        torch.testing.assert_close(dropped, 2 * attention(*one) * (dropped != 0))
        assert 0.3 < (dropped != 0).double().mean() < 0.6
        assert torch.equal(dropped[0] == 0, dropped[1] == 0) == (randomness == "same")


def test_dropout_under_two_vmaps():
    dropped = functools.partial(attention, dropout_p=0.5)
    for _ in range(2):
        dropped = vmap(dropped, randomness="different")
    out = dropped(*(x.expand(2, 2, *x.shape) for x in inputs([None] * 3)))
    assert len(out.flatten(2).flatten(0, 1).unique(dim=0)) == 4


def test_dropout_needs_a_choice_of_randomness():
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(lambda *qkv: attention(*qkv, dropout_p=0.5))(*inputs([0] * 3))


def test_one_graph_for_all_sizes():
    fn = gradients(lambda *qkv: attention(*qkv, is_causal=True))
    compiled = torch.compile(vmap(fn), backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, shape in [("default", (3, 2, 4, 5, 6)), ("fail_on_recompile", (7, 3, 2, 9, 6))]:
        args = [rand(*shape) for _ in range(3)]
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*args), batchrules.loop(fn)(*args))


# The CUDA kernels, called as scaled_dot_product_attention calls them.


def flash(q, k, v, bias, p=0.0):
    return aten._scaled_dot_product_flash_attention(q, k, v, p, True)[0] + bias.sum()


def efficient(q, k, v, bias, p=0.0):
    aligned = F.pad(bias, (0, 8 - S))[..., :S].expand(*q.shape[:3], S)
    return aten._scaled_dot_product_efficient_attention(q, k, v, aligned, v.requires_grad, p)[0]


def cudnn(q, k, v, bias, p=0.0):
    out = aten._scaled_dot_product_cudnn_attention(q, k, v, bias.detach(), v.requires_grad, p)[0]
    return out + bias.sum()


cuda_kernels = pytest.mark.parametrize("kernel", [flash, efficient, cudnn])


@cuda_kernels
@pytest.mark.parametrize("mask_shape", [(L, S), (2, 1, 1, S)])
def test_cuda_kernels_through_stand_ins(kernel, mask_shape):
    with cuda_attention():
        for in_dims in subsets(4):
            args = inputs(in_dims, mask_shape=mask_shape)
            for count in (3, 4):
                batchrules.check(gradients(kernel, count), *args, in_dims=in_dims)
            assert_backward_outside_equals_loop(kernel, args, in_dims)


@cuda_kernels
@pytest.mark.parametrize("n", [1, 2])
def test_cuda_kernels_take_batched_cotangents(kernel, n):
    with cuda_attention():
        qkv = [x.requires_grad_() for x in inputs([None] * 3, n)]
        out = kernel(*qkv, torch.zeros(L, S))
        batchrules.check(
            lambda v: torch.autograd.grad(out, qkv, v, retain_graph=True), rand(B, *out.shape)
        )


@cuda_kernels
@pytest.mark.parametrize("in_dims", [(0, 0, 0), (0, None, None)])
def test_no_merge_passes_the_launch_limit(kernel, in_dims):
    def attend(q, k, v):
        return kernel(q, k, v, torch.zeros(L, S))

    shapes = [(2, 1, length, 1) for length in (L, S, S)]
    pairs = zip(in_dims, shapes, strict=True)
    args = [rand(*(() if dim is None else (33000,)), *shape) for dim, shape in pairs]
    ends = [x if dim is None else x[[0, -1]] for x, dim in zip(args, in_dims, strict=True)]
    with cuda_attention():
        found = vmap(gradients(attend), in_dims)(*args)
        expected = batchrules.loop(gradients(attend), in_dims)(*ends)
    torch.testing.assert_close(tuple(x[[0, -1]] for x in found), expected)


@cuda_kernels
def test_cuda_backward_draws_the_forward_dropout_again(kernel):
    def run(q, k, v):
        out, pull = vjp(lambda v: kernel(q, k, v, torch.zeros(L, S), 0.5), v)
        return out.sum(), (pull(torch.ones_like(out))[0] * v).sum()  # Linear in v.

    in_dims = (0, None, None)
    with cuda_attention():
        torch.testing.assert_close(*vmap(run, in_dims, randomness="different")(*inputs(in_dims)))
        with pytest.raises(RuntimeError, match="randomness"):
            vmap(run, in_dims)(*inputs(in_dims))


@cuda_kernels
@pytest.mark.stock
def test_cotangents_that_share_a_fused_dropout_are_left_to_the_fallback(kernel):
    with cuda_attention(), batchrules.installed():
        out, pull = vjp(lambda *qkv: kernel(*qkv, torch.zeros(L, S), 0.5), *inputs([None] * 3))
        with pytest.warns(UserWarning, match="performance drop"):
            batchrules.check(pull, rand(B, *out.shape))


@cuda_kernels
def test_cuda_kernels_on_fake_tensors(kernel):
    in_dims = (0, None, 0, None)
    with FakeTensorMode():
        args = inputs(in_dims)
        shapes = [x.shape for x in vmap(gradients(kernel), in_dims)(*args)]
    assert shapes == [(B, 2, HEADS, length, E) for length in (L, S, S)]


@needs_cuda
@pytest.mark.parametrize("in_dims", [(0, 0, 0, 0), (0, None, None, None), (None, 0, 0, 0)])
@pytest.mark.parametrize(
    "backend",
    [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION],
)
def test_on_a_gpu(backend, in_dims):
    shapes = [(2, HEADS, 64, 64)] * 3 + [(2, 1, 64, 64)]
    args = [
        torch.randn(*(() if dim is None else (B,)), *shape, device="cuda", dtype=torch.float16)
        for dim, shape in zip(in_dims, shapes, strict=True)
    ]

    def fn(q, k, v, mask):
        is_flash = backend == SDPBackend.FLASH_ATTENTION
        return attention(q, k, v, None if is_flash else mask, is_causal=is_flash)

    with sdpa_kernel(backend):
        batchrules.check(gradients(fn), *args, in_dims=in_dims, rtol=1e-2, atol=1e-2)
