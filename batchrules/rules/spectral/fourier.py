"""Fourier transforms that PyTorch has no rule for."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules.authoring import (
    Batched,
    Family,
    OpOverload,
    ask,
    aten,
    decompose,
    on_stand_in,
    per_sample,
    refuse,
)

family = Family("spectral")

family.composite(aten.fft_ihfft2, aten.fft_ihfftn, aten.stft.center)


@family.rewrite(aten.stft.default)
def uncentered_stft(
    x: Tensor, n_fft: int, hop: int | None, width: int | None, window: Tensor | None, *args: Any
) -> Tensor:
    """What ``torch.stft`` calls, having done the centering itself."""
    if not ask.under_vmap():
        return NotImplemented
    return aten.stft.center(x, n_fft, hop, width, window, False, "constant", *args)


@family.rewrite(aten.stft.center)
def stft(
    x: Tensor,
    n_fft: int,
    hop: int | None,
    width: int | None,
    window: Tensor | None,
    center: bool,
    pad_mode: str,
    *args: Any,
) -> Tensor:
    """Steer clear of two steps in PyTorch's definition, which ``grad`` would get to first."""
    if not ask.under_vmap():
        return NotImplemented
    aligns_to_window = args[-1]
    if window is not None and window.shape == (width,) and 0 < window.size(0) < n_fft:
        # It pads a short window by writing into zeros that are not batched.
        missing = n_fft - window.size(0)
        ends = missing // 2, missing - missing // 2
        window, width = F.pad(window, ends), n_fft
        if aligns_to_window and not center:
            x = F.pad(x[None], ends, pad_mode)[0]
    if not center:  # Otherwise padding makes this copy.
        # It cuts frames with ``as_strided``, which needs the batch outermost in memory.
        x = x.clone(memory_format=torch.contiguous_format)
    return aten.stft.center(x, n_fft, hop, width, window, center, pad_mode, *args)


@family.rule(aten.istft, with_op=True, takes_empty_batch=True)
def istft(
    op: OpOverload,
    x: Batched,
    n_fft: int,
    hop: int | None,
    width: int | None,
    window: Batched | None,
    *args: Any,
) -> Batched:
    if not x.batch_size:
        if window is not None and not window.is_shared:  # Zeros are no window that it takes.
            window = Batched(window.value.new_ones(window.shape), None)
        return on_stand_in(istft)(op, Batched(x.expand()), n_fft, hop, width, window, *args)
    if window is not None and not window.is_shared:
        return per_sample(decompose, op, x, n_fft, hop, width, window, *args)
    if x.ndim not in (2, 3):
        return refuse(op, x, n_fft, hop, width, window, *args)
    shared = None if window is None else window.value
    signals = op(x.move(ndim=3).flatten(0, 1), n_fft, hop, width, shared, *args)
    return Batched(signals) if x.ndim == 2 else Batched.split(signals, 0, x.batch_size)
