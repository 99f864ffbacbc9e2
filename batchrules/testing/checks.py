"""Comparing one vmap call with the loop, and saying where they part."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules._torch import grad_calls
from batchrules.core import dispatch
from batchrules.testing import arbiter
from batchrules.testing.reference import dims_per_leaf, loop


def check(
    fn: Callable[..., Any],
    *args: Any,
    in_dims: Any = 0,
    rtol: float | None = None,
    atol: float | None = None,
    vmap: Callable[..., Any] | None = None,
) -> None:
    """Raise AssertionError unless ``vmap(fn, in_dims)(*args)`` equals the loop over slices.

    Compares values, shapes and dtypes, of the results and of the arguments after the call.
    Both sides run on copies. The tolerances are those of ``torch.testing.assert_close``.
    ``vmap`` is ``torch.func.vmap``, unless ``batchrules.vmap`` is given. Where gradients of
    ``torch.func.grad`` differ, the error says which side finite differences agree with.
    """
    check_nested(fn, args, [in_dims], name=name_of(fn), rtol=rtol, atol=atol, vmap=vmap)


def check_nested(
    fn: Callable[..., Any],
    args: Sequence[Any],
    levels: Sequence[Any],
    *,
    name: str,
    rtol: float | None = None,
    atol: float | None = None,
    reference: Callable[..., Any] | None = None,
    vmap: Callable[..., Any] | None = None,
) -> None:
    """``check`` for vmaps within vmaps; ``levels`` holds the ``in_dims``, outermost first."""
    mapped, looped = _tensors_only(fn), _tensors_only(reference or fn)
    for in_dims in reversed(levels):
        mapped, looped = (vmap or torch.func.vmap)(mapped, in_dims), loop(looped, in_dims)
    vmap_args, loop_args = (
        pytree.tree_map_only(Tensor, strided_copy, tuple(args)) for _ in range(2)
    )

    def failure(problem: str, blames_loop: bool = False) -> AssertionError:
        shapes = pytree.tree_map(describe, list(args))
        hint = "" if dispatch.is_installed() else "\nbatchrules.install() has not been called."
        headline = f"vmap of {name} differs from the loop over slices"
        return AssertionError(
            f"{headline}{', and it is the loop that is off' if blames_loop else ''}\n"
            f"  in_dims:   {' of '.join(map(str, levels))}\n"
            f"  arguments: {str(shapes).replace(chr(39), '')}\n{problem}{hint}"
        )

    expected = looped(*loop_args)
    try:
        actual = mapped(*vmap_args)
    except Exception as error:
        raise failure(f"The loop works, but vmap raised {type(error).__name__}: {error}") from error
    if actual.keys() != expected.keys():
        raise failure(f"vmap gave tensors for {list(actual)}, the loop for {list(expected)}")

    pairs: list[tuple[str, Tensor, Tensor, int | None]]
    pairs = [(label, actual[label], expected[label], 0) for label in expected]
    after = zip(
        pytree.tree_leaves_with_path(vmap_args),
        pytree.tree_leaves(loop_args),
        dims_per_leaf(tuple(levels[0]) if isinstance(levels[0], list) else levels[0], vmap_args),
        strict=True,
    )
    for (path, got), wanted, dim in after:
        if isinstance(got, Tensor):
            pairs.append((f"argument{pytree.keystr(path)}, after the call,", got, wanted, dim))
    for label, got, wanted, dim in pairs:
        if difference := _difference(got, wanted, dim, rtol, atol):
            problem, index = difference
            verdict = None
            if label in expected and index is not None and len(levels) == 1:
                calls, results = _observe_slice(_tensors_only(fn), args, levels[0], index)
                verdict = arbiter.judge(calls, results[label], got[index])
            if verdict:
                raise failure(f"{label} {problem}\n{verdict.reason}", verdict.blames_loop)
            raise failure(f"{label} {problem}")


def _observe_slice(
    fn: Callable[..., Any], args: Sequence[Any], in_dims: Any, index: int
) -> tuple[list[grad_calls.GradCall], dict[str, Tensor]]:
    """Run the loop again, for one slice's calls of ``grad`` and its results."""
    seen, numbers = [], itertools.count()

    def observing(*sample: Any) -> tuple[()]:
        if next(numbers) == index:
            with grad_calls.observed() as calls:
                seen.append((calls, fn(*sample)))
        return ()

    loop(observing, in_dims)(*pytree.tree_map_only(Tensor, strided_copy, tuple(args)))
    return seen[0]


def name_of(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__name__", None) or repr(fn)


def _tensors_only(fn: Callable[..., Any]) -> Callable[..., dict[str, Tensor]]:
    """vmap cannot return the None of an absent gradient, so results go by label."""

    def labelled(*args: Any) -> dict[str, Tensor]:
        leaves = pytree.tree_leaves_with_path(fn(*args))
        return {f"result{pytree.keystr(path)}": leaf for path, leaf in leaves if leaf is not None}

    return labelled


def strided_copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides, gaps and broadcasts included."""
    source = tensor.detach()
    if source.layout != torch.strided or source.is_contiguous() or not source.numel():
        copy = source.clone()
    else:
        shape, strides = source.shape, source.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        copy = source.as_strided((span,), (1,)).clone().as_strided(shape, strides)
    return copy.requires_grad_(tensor.requires_grad)


def describe(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    is_strided = leaf.layout == torch.strided and not leaf.is_contiguous()
    dtype = str(leaf.dtype).removeprefix("torch.")
    return f"{dtype}{list(leaf.shape)}{' (non-contiguous)' if is_strided else ''}"


def _difference(
    got: Tensor, wanted: Tensor, dim: int | None, rtol: float | None, atol: float | None
) -> tuple[str, int | None] | None:
    """What differs, and the first slice in which it does."""

    def mismatch(a: Tensor, b: Tensor) -> str | None:
        try:
            torch.testing.assert_close(a, b, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            return str(error)
        return None

    if got.shape != wanted.shape:
        return f"has shape {tuple(got.shape)}, but {tuple(wanted.shape)} in the loop", None
    if got.dtype != wanted.dtype:
        return f"has dtype {got.dtype}, but {wanted.dtype} in the loop", None
    whole = mismatch(got, wanted)
    if whole is None:
        return None
    slices = () if dim is None else zip(got.unbind(dim), wanted.unbind(dim), strict=True)
    for index, (a, b) in enumerate(slices):
        if problem := mismatch(a, b):
            return f"first differs in slice {index}:\n{problem}", index
    return f"differs:\n{whole}", None
