import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from tests.helpers import rand

LAYERS = {
    "max_pool": lambda x: F.max_pool2d(x, 2),
    "avg_pool1d": lambda x: F.avg_pool1d(x[0], 2),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x, 2),
    "bicubic": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "nearest-exact": lambda x: F.interpolate(x, scale_factor=2, mode="nearest-exact"),
    "reflect": lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "unfold": lambda x: F.unfold(x, 2),
    "rfft": lambda x: torch.fft.irfft(torch.fft.rfft(x)),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_results_and_gradients_keep_the_shape_of_a_slice(layer):
    x = rand(2, 4, 4, 4)
    nothing = x[None][:0]
    assert vmap(layer)(nothing).shape == (0, *layer(x).shape)
    assert vmap(grad(lambda x: layer(x).sum()))(nothing).shape == nothing.shape


def test_an_ensemble_of_no_convolutions():
    x, weights = rand(1, 2, 5, 5), rand(0, 4, 2, 3, 3)
    assert vmap(F.conv2d, (None, 0))(x, weights).shape == (0, 1, 4, 3, 3)
    gradients = vmap(grad(lambda w, x: F.conv2d(x, w).sum(), (0, 1)), (0, None))(weights, x)
    assert [gradient.shape for gradient in gradients] == [weights.shape, (0, *x.shape)]
