"""``sequential``: call a function once per slice, in the midst of the transforms around it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from batchrules._torch import autograd_graph, layers, randomness
from batchrules.programs import draws
from batchrules.programs.run import one_slice_at_a_time
from batchrules.programs.slicing import Stack, Unstack, marker_for

P = ParamSpec("P")
R = TypeVar("R")


def sequential(fn: Callable[P, R]) -> Callable[P, R]:
    """Make vmap call ``fn`` on one slice after another, while the code around it stays batched.

    ``fn`` may branch on values and use shapes that depend on them, but must return the same
    shapes for every slice. It takes and returns pytrees, may close over tensors, and is
    differentiable. It loops over each vmap that batches one of its arguments; with none, it is
    just ``fn``.
    """

    @functools.wraps(fn, updated=())
    def looped(*args: P.args, **kwargs: P.kwargs) -> R:
        tensors = (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        sizes = {level: size for x in tensors for level, size in layers.batch_sizes(x).items()}
        if not sizes:
            return fn(*args, **kwargs)
        level = min(sizes)
        return _Loop(level, sizes[level]).run(looped, args, kwargs)

    return looped


class _Loop(TorchFunctionMode):
    """One loop over one vmap. As a mode, it also slices the tensors that the body closes over."""

    def __init__(self, level: int, batch_size: int) -> None:
        super().__init__()
        self.level, self.count, self.index = level, max(batch_size, 1), 0
        self.marker = marker_for(level, batch_size)
        self.first_node = autograd_graph.next_node_number()
        self.slices: dict[Tensor, Sequence[Tensor]] = {}
        self.seeds = draws.seeds_for(level)

    def run(self, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outputs = []
        for index in range(self.count):
            self.index = index
            slice_args, slice_kwargs = self.current_slice((args, kwargs))
            with self.random_state(), one_slice_at_a_time(self.level), self:
                output = body(*slice_args, **slice_kwargs)
            outputs.append(self.current_slice(output))
        name = getattr(body, "__name__", "fn")
        leaves, spec = zip(*map(pytree.tree_flatten, outputs), strict=True)
        _require_alike(name, "structures", [pytree.treespec_pprint(each) for each in spec])
        stacked = [self.stack(name, column) for column in zip(*leaves, strict=True)]
        return pytree.tree_unflatten(stacked, spec[0])

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = self.current_slice((args, kwargs or {}))
        return func(*args, **kwargs)

    def current_slice(self, tree: Any) -> Any:
        leaves, spec = pytree.tree_flatten(tree)
        sliced = [self.slice_of(x) if isinstance(x, Tensor) else x for x in leaves]
        unchanged = all(a is b for a, b in zip(leaves, sliced, strict=True))
        return tree if unchanged else pytree.tree_unflatten(sliced, spec)

    def slice_of(self, tensor: Tensor) -> Tensor:
        if tensor not in self.slices:
            # A shared tensor is sliced too if each slice is due a gradient of it.
            if not (
                self.level in layers.batch_levels(tensor)
                or autograd_graph.tracked_before(tensor, self.first_node, self.level)
            ):
                return tensor
            self.slices[tensor] = Unstack.apply(self.marker, tensor)
        return self.slices[tensor][self.index]

    @contextlib.contextmanager
    def random_state(self) -> Iterator[None]:
        setting = randomness.setting(self.level)
        rewinds = bool(self.seeds) or (setting == "same" and self.index < self.count - 1)
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        with contextlib.ExitStack() as context:
            context.enter_context(torch.random.fork_rng(devices, enabled=rewinds))
            for generator in draws.default_generators() if self.seeds else ():
                generator.manual_seed(self.seeds[self.index])
            if setting == "different":
                context.enter_context(randomness.unbatched(self.level))
            yield

    def stack(self, name: str, column: Sequence[Any]) -> Any:
        if not all(isinstance(leaf, Tensor) for leaf in column):
            _require_alike(name, "values", [_text_if_tensor(leaf) for leaf in column])
            return column[0]
        _require_alike(name, "shapes", [tuple(leaf.shape) for leaf in column])
        return Stack.apply(self.marker, *column)


def _text_if_tensor(leaf: Any) -> Any:
    return "a tensor" if isinstance(leaf, Tensor) else leaf


def _require_alike(name: str, what: str, per_slice: Sequence[Any]) -> None:
    for index, other in enumerate(per_slice):
        if other is not per_slice[0] and other != per_slice[0]:
            raise RuntimeError(
                f"sequential({name}) returned different {what}: {per_slice[0]} for slice 0, but "
                f"{other} for slice {index}. vmap can stack only tensors of one shape: pad them, "
                "or return a mask."
            )
