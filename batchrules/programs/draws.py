"""Random numbers across reruns.

A rerun that drew again would bias a random branch, since slices are regrouped by what they drew.
So each run tapes its draws, and a rerun gets its own rows of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._torch import layers, randomness, wrappers
from batchrules._torch.dispatcher import OpOverload
from batchrules.core import dispatch, registry
from batchrules.core.signature import signature
from batchrules.programs.run import current_scope

_NATIVE_DROPOUT = torch.ops.aten.native_dropout.default


class Draw(NamedTuple):
    call: tuple[Any, ...]
    rows: Tensor
    dtype: torch.dtype


class Tape:
    def __init__(self, draws: Sequence[Draw] = (), is_batched: bool = True) -> None:
        self.draws, self.is_batched = list(draws), is_batched
        self.position, self.is_drawing = 0, False
        # Whether Python has seen a value that may depend on a draw.
        self.was_read = False

    def part(self, positions: Sequence[int], is_batched: bool = True) -> Tape:
        rows = list(positions)
        part = Tape([draw._replace(rows=draw.rows[rows]) for draw in self.draws], is_batched)
        part.was_read = self.was_read
        return part

    def serve(self, op: OpOverload, draw: Callable[[], Any], args: Any, level: int) -> Any:
        is_fill = self.is_batched and bool(signature(op).written)
        if is_fill and not wrappers.is_batched_at(args[0], level):
            return draw()  # It raises.
        call = (op, *(arg.shape if isinstance(arg, Tensor) else arg for arg in args))
        if self.position < len(self.draws) and self.draws[self.position].call == call:
            self.position += 1
            return self._replay(op, self.draws[self.position - 1], args, level)
        del self.draws[self.position :]
        result = draw()
        drawn = result[1] if op is _NATIVE_DROPOUT else result
        rows, dim = layers.unwrap(drawn, level)
        if dim is not None:
            kept = torch.bool if "bernoulli" in op.name() else rows.dtype
            self.draws.append(Draw(call, rows.movedim(dim, 0).to(kept, copy=True), rows.dtype))
            self.position += 1
        return result

    def _replay(self, op: OpOverload, draw: Draw, args: Any, level: int) -> Any:
        rows = draw.rows.to(draw.dtype, copy=True)
        drawn = layers.wrap(rows, 0, level) if self.is_batched else rows[0]
        if op is _NATIVE_DROPOUT:
            x, p, is_training = args
            scale = 1.0 if is_training is False else 1 / (1 - p) if p < 1 else 0.0
            return x * drawn * scale, drawn
        return args[0].copy_(drawn) if signature(op).written else drawn


def _see(op: OpOverload, draw: Callable[[], Any], args: Any) -> Any:
    scope, level = current_scope(), wrappers.depth()
    tape = scope and scope.tapes.get(level)
    if not tape or tape.is_drawing:
        return draw()
    tape.is_drawing = True
    try:
        return tape.serve(op, draw, args, level)
    finally:
        tape.is_drawing = False


def seeds_for(level: int) -> list[int]:
    """One for each slice of the vmap at ``level``, if that may be run again. A part that draws
    slice by slice is not taped, but these are."""
    scope = current_scope()
    if scope is None or level not in scope.tapes:
        return []
    with wrappers.without_function_modes(), wrappers.beneath(level + 1):
        seeds, levels = wrappers.by_level(torch.randint(2**62, (), device="cpu"))
    with wrappers.unseen():
        return seeds.tolist() if levels == [level] else []


def default_generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


_kernels: list[randomness.DrawKernels] = []


def start_taping() -> None:
    """The kernels take milliseconds to register, so they stay for as long as the rules do."""
    if not _kernels:
        with registry.lock:
            if not _kernels:
                _kernels.append(randomness.DrawKernels(_see))


def _stop_taping() -> None:
    while _kernels:
        _kernels.pop().remove()


dispatch.on_uninstall.append(_stop_taping)


class Generators:
    """The states that the random generators had when the call began."""

    def __init__(self, is_used: bool) -> None:
        self._states: dict[torch.Generator, Tensor] = {}
        for generator in default_generators() if is_used else ():
            self.note(generator)

    def note(self, generator: torch.Generator) -> None:
        if generator not in self._states:
            with wrappers.unseen():
                self._states[generator] = generator.get_state()

    def rewind(self) -> None:
        for generator, state in self._states.items():
            generator.set_state(state)
