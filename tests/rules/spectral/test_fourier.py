import pytest
import torch
from torch.func import grad

from batchrules import check
from batchrules.testing import check_derivatives
from tests.helpers import check_refusal, rand

window_dims = pytest.mark.parametrize("in_dims", [(1, None), (1, 0), (None, 0)])


def operands(signal, width, in_dims):
    """The batch is 3 long. Windows are positive, so that ``istft`` can undo them."""
    window = rand(3, width).exp()
    return (signal[:, 0] if in_dims[0] is None else signal), window[
        0 if in_dims[1] is None else ...
    ]


@window_dims
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("width", [8, 5])
def test_stft_and_its_gradients(in_dims, center, width):
    def power(x, window):
        return torch.stft(x, 8, 2, width, window, center, return_complex=True).abs().square()

    args = operands(rand(20, 3), width, in_dims)
    check(power, *args, in_dims=in_dims)
    check(grad(lambda *args: power(*args).sum(), (0, 1)), *args, in_dims=in_dims)


@pytest.mark.parametrize("shape", [(3, 20), (3, 2, 21)])
def test_stft_aligned_to_a_short_window(shape):
    def frames(x, window):
        return torch.stft(x, 8, 2, 4, window, False, return_complex=True, align_to_window=True)

    check(frames, rand(*shape), rand(3, 4))


@window_dims
@pytest.mark.parametrize("width", [8, 5])
@pytest.mark.parametrize("shape", [(5, 3, 4), (2, 3, 5, 4)])
def test_istft_and_its_gradients(in_dims, width, shape):
    def signal(frames, window):
        return torch.istft(frames, 8, 2, width, window)

    args = operands(rand(*shape, dtype=torch.complex128), width, in_dims)
    check(signal, *args, in_dims=in_dims)
    check(grad(lambda *args: signal(*args).square().sum(), (0, 1)), *args, in_dims=in_dims)


def test_derivatives_of_istft():
    frames = rand(3, 3, dtype=torch.complex128)
    check_derivatives(lambda x, w: torch.istft(x, 4, 2, window=w), frames, rand(4).exp())


@pytest.mark.parametrize("scales", [[1.0, 0.0], [0.0, 0.0]])
def test_istft_refuses_a_window_that_it_cannot_undo(scales):
    frames, windows = rand(2, 3, 3, dtype=torch.complex128), rand(2, 4) * torch.tensor([scales]).T
    check_refusal(lambda x, w: torch.istft(x, 4, 2, window=w), frames, windows)


def test_istft_refuses_a_vector():
    check_refusal(lambda x: torch.istft(x, 4), rand(3, 3, dtype=torch.complex128))
