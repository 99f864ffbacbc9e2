"""The calls by which a run gets from the state that it reads to the state that it leaves.

Replayed slice by slice, they predict what state each slice starts from. The prediction is checked
by the next pass, so a trace that misses something costs time and never a wrong result.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from batchrules._torch import layers, wrappers
from batchrules.core.results import map_instances
from batchrules.programs import calls
from batchrules.programs.calls import Args, Function, Kwargs

# What lies further than this from the state is taken as given: replaying it would be the loop.
_LONGEST_CHAIN = 24


@dataclass
class _Given:
    """An operand that does not depend on the state."""

    tensor: Tensor


@dataclass
class _Derived:
    # Held so that its id and its memory are not used again.
    tensor: Tensor
    distance: int
    # For a view of the state itself: the memory, and the arguments of ``as_strided``.
    view: tuple[int, Any] | None = None


class _Step(NamedTuple):
    func: Function
    call: tuple[Args, Kwargs]
    reads: set[int]
    results: list[Tensor]
    targets: list[Tensor]


class Trace:
    def __init__(self, level: int) -> None:
        self.level = level
        self.derived: dict[int, _Derived] = {}
        self.given: dict[int, list[_Given]] = {}
        self.steps: list[_Step] = []

    def note_view(self, view: Tensor, memory: int, layout: Any) -> None:
        self.derived[id(view)] = _Derived(view, 0, (memory, layout))

    def before(self, args: Args, kwargs: Kwargs, targets: list[Tensor]) -> Any:
        """What ``after`` needs of a call that is about to be made; None if it is not traced."""
        operands = list(calls.operands(args, kwargs))
        sources = [self.derived[id(x)] for x in operands if id(x) in self.derived]
        distance = max((source.distance + 1 for source in sources), default=0)
        is_wanted = distance <= _LONGEST_CHAIN or any(id(x) in self.derived for x in targets)
        is_inner = sources and any(layers.batch_levels(x) - {self.level} for x in operands)
        call = None
        if sources and is_wanted and not is_inner:
            call = calls.replaced(self._stand_in, args, kwargs), sources, distance
        for target in targets:
            for given in self.given.pop(wrappers.memory_of(target), ()):
                given.tensor = given.tensor.detach().clone()
        return call

    def after(self, before: Any, func: Function, result: Any, targets: list[Tensor]) -> None:
        call, sources, distance = before
        results = list(calls.tensors_in([result]))
        for tensor in (*results, *targets):
            self.derived.setdefault(id(tensor), _Derived(tensor, distance))
        reads = {wrappers.memory_of(source.tensor) for source in sources}
        self.steps.append(_Step(func, call, reads, results, targets))

    def _stand_in(self, operand: Tensor) -> _Given | _Derived:
        if id(operand) in self.derived:
            return self.derived[id(operand)]
        given = _Given(operand)
        self.given.setdefault(wrappers.memory_of(operand), []).append(given)
        return given

    def prune(self, wanted: Collection[int]) -> None:
        """Keep the steps that lead to what the ``wanted`` memory ends as."""
        needed, kept = set(wanted), []
        for step in reversed(self.steps):
            if any(wrappers.memory_of(x) in needed for x in (*step.results, *step.targets)):
                needed |= step.reads
                kept.append(step)
        self.steps = kept[::-1]

    def replay(self, position: int, state: dict[int, Tensor]) -> None:
        """Update the flat ``state`` as the slice at ``position`` in the run would."""
        values: dict[int, Tensor] = {}

        def value_of(item: _Given | _Derived) -> Tensor:
            if isinstance(item, _Derived) and id(item.tensor) in values:
                return values[id(item.tensor)]
            if isinstance(item, _Derived) and item.view:
                memory, layout = item.view
                return values.setdefault(id(item.tensor), state[memory].as_strided(*layout))
            plain, levels = wrappers.by_level(item.tensor)
            own = plain[position] if levels else plain
            return own.clone() if step.targets else own

        for step in self.steps:
            args, kwargs = map_instances((_Given, _Derived), value_of, step.call)
            result = step.func(*args, **kwargs)
            written = calls.targets(step.func, args, kwargs) if step.targets else []
            values.update(zip(map(id, step.targets), written, strict=False))
            values.update(zip(map(id, step.results), calls.tensors_in([result]), strict=False))
