"""Where gradients differ, ``check`` says which side finite differences agree with."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, grad_and_value

import batchrules
from batchrules.authoring import ask
from tests.helpers import rand


def skewed_sine(in_loop, in_vmap):
    """Its backward is so many times the right one."""

    class Sine(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.sin())
        setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(*inputs))

        @staticmethod
        def backward(ctx, cotangent):
            skew = in_vmap if ask.under_vmap() else in_loop
            return cotangent * ctx.saved_tensors[0].cos().conj() * skew

    return Sine.apply


def message(fn, *args, **options):
    with pytest.raises(AssertionError) as failure:
        batchrules.check(fn, *args, **options)
    return str(failure.value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize(
    ("skews", "verdict"),
    [
        ((1, 1.05), "side with the loop"),
        ((1.05, 1), "side with vmap"),
        ((torch.nan, 1), "side with vmap"),
        ((1, torch.nan), "side with the loop"),
        ((2, 3), "side with neither"),
    ],
)
def test_the_side_that_is_off_is_named(skews, verdict, dtype):
    sine, weight = skewed_sine(*skews), rand(3, 3, dtype=dtype)  # It bars double precision.
    found = message(grad(lambda x: (weight @ sine(x)).real.sum()), rand(4, 3, dtype=dtype))
    assert verdict in found
    assert ("it is the loop that is off" in found.splitlines()[0]) == (verdict == "side with vmap")


def test_a_gradient_is_found_among_other_results_and_arguments():
    sine = skewed_sine(2, 1)

    def loss(x, weights, *, scale):
        return (weights["a"] * x + sine(weights["b"] * x)).sum() * scale, x

    def step(weights, x):
        gradients, (value, _) = grad_and_value(loss, (0, 1), has_aux=True)(x, weights, scale=2)
        return {"value": value, "weights": gradients[1]}

    found = message(step, {"a": rand(3), "b": rand(3)}, rand(4, 3), in_dims=(None, 0))
    assert "result['weights']['b']" in found
    assert "side with vmap" in found


@pytest.mark.parametrize(("skews", "is_blamed"), [((2, 1), True), ((1, 2), False)])
def test_a_result_that_is_computed_from_the_gradient(skews, is_blamed):
    sine = skewed_sine(*skews)
    found = message(lambda x: grad(lambda x: sine(x).sum())(x).norm(), torch.randn(4, 3))
    assert ("it is the loop that is off" in found) == is_blamed


def test_nothing_is_said_where_no_gradient_is_taken():
    assert "inite differences" not in message(lambda x: x + ask.under_vmap(), rand(4, 3))


def test_nothing_is_said_of_a_difference_that_rounding_hides():
    sine, weight = skewed_sine(1, 1.001), torch.randn(3, 3)
    found = message(grad(lambda x: (weight @ sine(x)).sum() + 1e6), torch.randn(4, 3))
    assert "inite differences" not in found


def test_eager_is_blamed_for_its_backward_of_batch_norm_on_a_permuted_image():
    mean = torch.randn(4)

    def loss(image):
        normalized = F.batch_norm(image.permute(2, 3, 0, 1), mean, mean.exp())
        return normalized.contiguous().sin().sum()

    images = torch.randn(3, 5, 6, 1, 4)
    if torch.allclose(grad(loss)(images[0]), torch.func.vmap(grad(loss))(images)[0]):
        pytest.skip("this torch has mended the kernel")
    assert "side with vmap" in message(grad(loss), images)
