"""Convolutions with few channels on one side, as in a network's first and last layers.

oneDNN fills its vectors with channels, and the C++ kernels fill theirs with the places of a row.
``python -m tools.benchmark --picks convolution`` is the sweep behind the choice.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from batchrules import native
from batchrules.authoring import Batched, Family, aten, only, per_sample
from batchrules.rules.conv.convolution import Window, bias_gradient
from batchrules.rules.sizes import WORTH_PYTHON

family = Family("convolution")

# The kernels win where the channels would fill at most this share of the lanes that places fill.
_MOST_FILL = 5 / 8
# oneDNN has a forward kernel for few inputs. It loses only where each sum is about this short.
_SHORT_SUM = 36
# The kernels copy an image once for each position modulo the stride.
_LONGEST_STRIDE = 2
_FEWEST_FOR_ONEDNN = 16


@family.rule(
    aten.convolution.default,
    replaces="is several times slower for few channels",
    when=native.BUILT
    & only.cpu("input")
    & only.batched("input")
    & only.large(WORTH_PYTHON, "input"),
)
def narrow_convolution(x: Batched, weight: Batched, bias: Batched | None, *options: Any) -> Any:
    window = _window(x, weight, *options)
    if window is None:
        return NotImplemented
    outputs, inputs = weight.shape[:2]
    length = window.places(x.shape[2:])[-1]
    is_short = math.prod(weight.shape[1:]) <= _SHORT_SUM and _fill(length) >= 3 / 4
    if not (_are_few(outputs, length) or (is_short and _are_few(inputs, length))):
        return NotImplemented
    if bias is not None and bias.shape != (outputs,):
        return NotImplemented
    if not _suit_kernels(x, weight, bias) or x.batch_size * x.shape[0] < torch.get_num_threads():
        return NotImplemented
    added = None if bias is None else bias.move()
    return Batched(native.convolution.forward(x.move(), weight.move(), added, window[1:]))


@family.rule(
    aten.convolution_backward.default,
    replaces="is several times slower for few channels",
    when=native.BUILT & only.cpu("input") & only.batched("grad_output") & only.large(WORTH_PYTHON),
)
def narrow_convolution_backward(
    grad: Batched, x: Batched, weight: Batched, bias_sizes: list[int] | None, *rest: Any
) -> Any:
    *options, wanted = rest
    window = _window(x, weight, *options)
    if window is None:
        return NotImplemented
    places, channels = window.places(x.shape[2:]), min(weight.shape[:2])
    takes_x = wanted[0] and set(window.stride) == {1} and _are_few(channels, x.shape[-1])
    # One tap makes a plain matrix product, and each sum ends in a costly step across the lanes.
    is_long = math.prod(window.size) > 1 and _fill(places[-1]) > 1 / 2
    takes_weight = wanted[1] and is_long and _are_few(channels, places[-1])
    if not (
        (takes_x or takes_weight)
        and grad.shape == (x.shape[0], weight.shape[0], *places)
        and grad.batch_size >= torch.get_num_threads()
        and _suit_kernels(x, weight, grad)
    ):
        return NotImplemented
    of_x = of_weight = of_bias = None
    left = [wanted[0] and not takes_x, wanted[1] and not takes_weight, False]
    if any(left):
        operands = grad, x, weight, bias_sizes
        of_x, of_weight, _ = per_sample(aten.convolution_backward, *operands, *options, left)
    grads = grad.move().contiguous()
    if takes_x:
        of_x = Batched(native.convolution.image_gradient(grads, weight.move(), window[1:]))
    if takes_weight:
        found = native.convolution.weight_gradient(grads, x.move(), window.size, window[1:])
        of_weight = Batched(found)
    if wanted[2]:
        of_bias = bias_gradient(grad)
    return of_x, of_weight, of_bias


def _window(x: Batched, weight: Batched, *options: Any) -> Window | None:
    """None for the convolutions that the kernels lack, and for those that ATen refuses."""
    *moves, transposed, output_padding, groups = options
    shape = weight.shape
    if transposed or groups != 1 or not x.ndim == len(shape) in (3, 4):
        return None
    if not all(isinstance(size, int) for size in (*x.shape, *shape)):
        return None
    if min(shape[:2]) > _MOST_FILL * native.lanes():
        return None
    window = Window.of(weight, *moves)
    is_served = (
        window.fits(x, weight)
        and list(output_padding) in ([0], [0] * len(window.size))
        and max(window.stride) <= _LONGEST_STRIDE
        and math.prod(window.size) <= native.convolution.MOST_TAPS
    )
    return window if is_served and not _is_plain_product(x, window) else None


def _is_plain_product(x: Batched, window: Window) -> bool:
    """For one tap on one thread ATen calls BLAS, and pays for no blocks of channels."""
    is_pointwise = {*window.size, *window.stride, *window.dilation, torch.get_num_threads()} == {1}
    return is_pointwise and x.batch_size * x.shape[0] < _FEWEST_FOR_ONEDNN


def _fill(length: int) -> float:
    """The share of their vectors' lanes that rows of this length fill."""
    return length / (length + -length % native.lanes())


def _are_few(channels: int, length: int) -> bool:
    return channels <= _MOST_FILL * _fill(length) * native.lanes()


def _suit_kernels(x: Batched, weight: Batched, other: Batched | None) -> bool:
    """An image or a weight in another layout would pass that on to the results."""
    values = (operand.value for operand in (x, weight, other) if operand is not None)
    are_bare = native.serves_directly(*values)
    return are_bare and x.move()[0].is_contiguous() and weight.move()[0].is_contiguous()
