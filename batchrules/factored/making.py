"""From a rule's operands to a factored tensor, through any outer vmaps and plain autograd."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._torch import layers
from batchrules.core.batched import Batched
from batchrules.factored import places
from batchrules.factored.form import Stored
from batchrules.factored.matrix import Matrix
from batchrules.factored.stacks import Dense, Stack
from batchrules.factored.sums import Sum
from batchrules.factored.tensor import Factored
from batchrules.factored.terms import Lookup, Outer, Patches, Term, patches_of
from batchrules.factored.view import View

# Below this many entries in all samples together, writing them costs less than the bookkeeping.
FEWEST_ENTRIES = 2**14
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def pays(held: int, shape: Sequence[int], *operands: Batched) -> bool:
    """Whether factors of ``held`` entries per sample should stand for a gradient of ``shape``."""
    entries, first = math.prod(shape), operands[0]
    return (
        0 < held < entries
        and entries * first.batch_size * math.prod(layers.vmap_sizes()) >= FEWEST_ENTRIES
        and first.dtype in _DTYPES
        and first.device.type in ("cpu", "cuda")  # The guard on norms needs float64.
        and all(x.dtype == first.dtype and x.device == first.device for x in operands)
        and all(_is_ordinary(x.value) for x in operands)
        # Another transform would differentiate or rewrite every entry.
        and set(layers.transforms()) <= {"Vmap"}
        and not layers.in_forward_mode()
    )


def from_outer(left: Tensor, right: Tensor, shape: Sequence[int]) -> Batched:
    """The factors are (batch, groups, positions, m or n). ``shape`` is that of one gradient."""
    return Batched(_below_vmaps(_Outer, [left, right], shape))


def from_patches(left: Tensor, pixels: Tensor, taps: Tensor, shape: Sequence[int]) -> Batched:
    """As ``from_outer``, for the right factor ``patches_of(with_padding(pixels), taps)``."""
    return Batched(_below_vmaps(_Patches, [left, pixels], shape, taps))


def from_lookup(rows: Tensor, entries: Tensor, shape: Sequence[int]) -> Batched:
    """The rows are (batch, 1, positions), and the entries have the table's width after that."""
    return Batched(_below_vmaps(_Lookup, [rows, entries], shape))


def from_entries(values: Batched) -> Batched:
    """The same values, as a tensor that can be a part of a factored one."""
    return Batched(_below_vmaps(_Entries, [values.expand()], values.shape))


def with_padding(pixels: Tensor) -> Tensor:
    """A copy with one more pixel, of zeros."""
    return F.pad(pixels, (0, 0, 0, 1))


def is_factored(operand: Batched) -> bool:
    plain = layers.plain(operand.value)
    return isinstance(plain, Factored)


def _is_ordinary(tensor: Tensor) -> bool:
    plain = layers.plain(tensor)
    is_real = layers.owns_dense_memory(plain) and layers.has_values(plain)
    return is_real or isinstance(plain, Factored)


def _below_vmaps(function: Any, tensors: Sequence[Tensor], *rest: Any) -> Tensor:
    """Each outer vmap that batches one of the tensors adds a leading dim to all."""
    level = layers.current_level()
    if level is None:
        run = function.apply if layers.records_grad(*tensors) else function.forward
        return run(*tensors, *rest)
    factors = [Batched(*layers.unwrap(t, level), layers.vmap_sizes()[-1]) for t in tensors]
    is_shared = all(factor.is_shared for factor in factors)

    def below() -> Tensor:
        inner = [factor.value if is_shared else factor.expand() for factor in factors]
        return _below_vmaps(function, inner, *rest)

    result = layers.run_below(layers.keys_below(keep_autocast=False), below, (), {})
    return result if is_shared else layers.wrap(result, 0, level)


class _Product(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:2], *inputs[3:])


class _Outer(_Product):
    @staticmethod
    def forward(left: Tensor, right: Tensor, shape: Sequence[int]) -> Tensor:
        term = Outer(_snapshot(left, 3), _snapshot(right, 3))
        sides = left.size(-3), left.size(-1), right.size(-1)
        return _tensor(term, sides, left.shape[:-3], shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        left, right = ctx.saved_tensors
        grad = grad.reshape(*left.shape[:-2], left.size(-1), right.size(-1))
        wants_left, wants_right, _ = ctx.needs_input_grad
        return right @ grad.mT if wants_left else None, left @ grad if wants_right else None, None


class _Patches(_Product):
    @staticmethod
    def forward(left: Tensor, pixels: Tensor, shape: Sequence[int], taps: Tensor) -> Tensor:
        term = Patches(_snapshot(left, 3), with_padding(pixels.detach()).flatten(0, -4), taps)
        sides = left.size(-3), left.size(-1), pixels.size(-1) * taps.size(1)
        return _tensor(term, sides, left.shape[:-3], shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        left, pixels, taps = ctx.saved_tensors
        grad = grad.reshape(*left.shape[:-2], left.size(-1), -1)
        by_tap = torch.unflatten(left @ grad, -1, (pixels.size(-1), -1)).mT.flatten(-3, -2)
        padded = with_padding(pixels)
        padded_grad = torch.zeros_like(padded).index_add(-2, taps.flatten(), by_tap)
        return patches_of(padded, taps) @ grad.mT, padded_grad[..., :-1, :], None, None


class _Lookup(_Product):
    @staticmethod
    def forward(rows: Tensor, entries: Tensor, shape: Sequence[int]) -> Tensor:
        term = Lookup(_snapshot(rows, 2), _snapshot(entries, 3), shape[0])
        return _tensor(term, (1, *shape), rows.shape[:-2], shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, entries = ctx.saved_tensors
        return None, grad.unsqueeze(-3).gather(-2, rows.unsqueeze(-1).expand_as(entries)), None


class _Entries(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, shape: Sequence[int]) -> Tensor:
        batch = values.shape[: values.dim() - len(shape)]
        rows = _snapshot(values, len(shape)).flatten(1)
        return _holding(Dense(rows[:, None, None]), batch, shape, values.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def _snapshot(factor: Tensor, ndim: int) -> Tensor:
    """A copy, since the user or autograd may write to the original. All samples are in dim 0."""
    shape = factor.shape[-ndim:]
    return factor.new_empty(factor.shape).copy_(factor.detach()).view(-1, *shape)


def _tensor(
    term: Term, sides: tuple[int, ...], batch: Sequence[int], shape: Sequence[int]
) -> Factored:
    stack = Sum([term], len(term.left), sides, term.right.device)
    return _holding(stack, batch, shape, term.dtype)


def _holding(
    stack: Stack, batch: Sequence[int], shape: Sequence[int], dtype: torch.dtype
) -> Factored:
    matrix, whole = Matrix.of(stack), (*batch, *shape)
    strides = tuple(stride for _, stride in places.contiguous(whole))
    return Factored.holding(View(Stored(matrix, matrix.width), whole, strides, 0, dtype))
