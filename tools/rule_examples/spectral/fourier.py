import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand


@example(aten.fft_ihfft2, aten.fft_ihfftn)
def image(op, n):
    return Call(op, rand(n, n))


@example(aten.stft.default)
def uncentered(op, n):
    return Call(op, rand(n * n // 2), n, n // 2, n, rand(n), return_complex=True)


@example(aten.stft.center)
def uncentered_signals(op, n):
    return Call(op, rand(2, n * n // 4), n, n // 2, n, rand(n), False, return_complex=True)


@example(aten.stft.center)
def two_signals(op, n):
    return Call(op, rand(2, n * n // 4 + 2), n, n // 2, n, rand(n), return_complex=True)


@example(aten.istft)
def spectrogram(op, n):
    frames = rand(n // 2 + 1, n, dtype=torch.complex128)
    return Call(op, frames, n, n // 2, n, torch.hamming_window(n, dtype=torch.float64))
