"""One call of ``batchrules.vmap``: runs on ever smaller groups of slices, until all have ended."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules._torch import layers, randomness, stock_vmap, wrappers
from batchrules._torch.stock_vmap import Inputs
from batchrules.core import agreement, places
from batchrules.programs import cells, errors, events, joining, plain_loop
from batchrules.programs.arguments import Arguments
from batchrules.programs.draws import Generators, Tape
from batchrules.programs.run import Hints, Run, current_scope, open_runs, scope_beneath
from batchrules.programs.sequential import sequential
from batchrules.programs.state import Effects, State
from batchrules.programs.verdicts import Again, Dropped, Loop, OuterLoop, Restart, Split, Verdict
from batchrules.programs.watcher import Watcher

# Passes over the whole batch, each with what the one before it found out about the state.
_MOST_RESTARTS = 8
# A run costs about as much as this many slices of the loop, if the ops are small.
_RUN_COST = 4


@dataclass
class _Group:
    rows: Sequence[int]
    tape: Tape = field(default_factory=Tape)


class Call:
    def __init__(
        self,
        func: Callable[..., Any],
        inputs: Inputs,
        out_dims: Any,
        setting: str,
        hints: Hints,
        generators: Generators,
        first_row: int = 0,
    ) -> None:
        self.func, self.inputs, self.out_dims, self.setting = func, inputs, out_dims, setting
        self.hints, self.generators, self.first_row = hints, generators, first_row
        self.state = State(inputs.size)
        self.pending = [_Group(range(inputs.size))]
        self.finished: list[tuple[_Group, Any, Effects]] = []
        self.splits = 0

    def result(self) -> Any:
        verdict = self._finish_all()
        restarts = 0
        while isinstance(verdict, Restart) and (restarts := restarts + 1) < _MOST_RESTARTS:
            self._restart()
            verdict = self._finish_all()
        if isinstance(verdict, Restart):
            verdict = Loop(verdict.cause, cells.WAY_OUT, place=verdict.place)
        if isinstance(verdict, Loop):
            return self._loop(verdict)
        parts = [(group.rows, output) for group, output, _ in self.finished]
        effects = [effects for *_, effects in self.finished]
        self.finished.clear()
        is_whole = len(parts) == 1
        result = (
            parts[0][1] if is_whole else joining.of_groups(parts, self.out_dims, self.first_row)
        )
        if self.hints.is_careful or not is_whole:
            self.state.commit(effects, wrappers.depth() + 1)
        return result

    def _finish_all(self) -> Verdict | None:
        began = time.perf_counter()
        while self.pending:
            start = time.perf_counter()
            verdict = self._run(self.pending[-1])
            if verdict is None:
                continue
            seconds = time.perf_counter() - start
            sizes = self._split(verdict.keys) if isinstance(verdict, Split) else ()
            events.report(events.Event(verdict, seconds, sizes))
            if isinstance(verdict, Split):
                verdict = self._faster_loop(verdict)
            if verdict and not isinstance(verdict, Again):
                return verdict
        if not self.hints.is_careful:
            return None
        verdict = self.state.objection([effects for *_, effects in self.finished], self.hints)
        if verdict:
            events.report(events.Event(verdict, time.perf_counter() - began))
        return verdict

    def _run(self, group: _Group) -> Verdict | None:
        """Run the last of the pending groups. If it finishes, move it to the finished ones."""
        size, is_whole = len(group.rows), len(group.rows) == self.inputs.size
        rows = None if is_whole else list(group.rows)
        arguments = Arguments(self.inputs, rows, self.hints.copies_arguments)
        run = Run(
            size, self.setting, self.hints, arguments, self.state, group.tape, self.generators
        )
        if self.hints.is_careful:
            run.shadows = cells.Shadows(run.level, group.rows)
        if self.setting == "same":
            self.generators.rewind()
        group.tape.position = 0
        output = self._call_in(run)
        if run.verdict is None:
            effects = Effects(group.rows, arguments, run.page, run.shadows)
            self.finished.append((self.pending.pop(), output, effects))
        elif is_whole and not arguments.copies and arguments.changed():
            raise RuntimeError(
                "batchrules.vmap cannot run the function again: it has written to a mapped "
                "argument, by a call that was not known to write. Pass a clone of the argument "
                f"to that call. The reason to run again: {run.verdict.cause}."
            )
        return run.verdict

    def _call_in(self, run: Run) -> Any:
        def watched(*args: Any) -> Any:
            stock_vmap.push_function_mode(Watcher(run))
            try:
                output = self.func(*args)
            finally:
                stock_vmap.pop_function_mode()
            if self.hints.is_careful:  # The state itself may be returned.
                output = pytree.tree_map_only(Tensor, lambda x: self.state.operand(run, x), output)
            has_returned.append(True)
            return output

        watched.__name__ = stock_vmap.name_of(self.func)  # For stock's errors.
        has_returned: list[bool] = []
        before, outer = current_scope(), scope_beneath(run.level)
        if self.setting == "different":
            outer.tapes[run.level] = run.tape
        try:
            stock_vmap.set_scope(outer._replace(runs=(*outer.runs, run)))
            output = stock_vmap.run(watched, run.arguments.inputs, self.out_dims, self.setting)
        except Dropped:
            if run.verdict is None:
                raise
        except Exception as error:
            is_final = has_returned or randomness.is_refusal(error) or not run.size
            if run.verdict is None and (is_final or plain_loop.is_forbidden()):
                raise
            # If the error is the program's own, the loop raises it with the writes made until then.
            cause = f"it cannot be batched ({errors.summary(error)})"
            run.verdict = run.verdict or Loop(
                cause, errors.WAY_OUT, place=places.raising_line(error)
            )
        finally:
            stock_vmap.set_scope(before)
        if any(other.verdict for other in outer.runs):
            raise Dropped
        return None if run.verdict else output

    def _split(self, keys: list[str]) -> list[int]:
        group = self.pending.pop()
        members: dict[str, list[int]] = {}
        for position, key in enumerate(keys):
            members.setdefault(key, []).append(position)
        # The largest runs next: it shows soonest how far the splitting will go.
        for positions in sorted(members.values(), key=len):
            rows = [group.rows[position] for position in positions]
            self.pending.append(_Group(rows, group.tape.part(positions)))
        self.splits += 1
        return sorted(map(len, members.values()), reverse=True)

    def _faster_loop(self, split: Split) -> Loop | None:
        """The loop, if the slices go so many ways that it would win."""
        size = self.inputs.size
        sizes = sorted(len(group.rows) for group in self._groups())
        if len(sizes) <= 3 or plain_loop.is_forbidden():
            return None
        cause = f"the slices go at least {len(sizes)} ways"
        in_large_groups = sum(count for count in sizes if count >= 2 * _RUN_COST)
        is_scattered = (_RUN_COST + 1) * len(sizes) > size + 2 * in_large_groups
        if is_scattered or (not self.finished and len(self.pending[-1].rows) < _RUN_COST):
            return Loop(cause, None, place=split.place)
        # Each split repeats all that came before it, and these peel off a few slices at a time.
        is_peeling = self.splits > 6 + size / 32 and size - sizes[-1] < _RUN_COST * (len(sizes) - 1)
        if is_peeling and sum(len(group.rows) for group in self.pending) > size / 6:
            return Loop(f"{cause}, a few at a time", None, place=split.place)
        return None

    def _groups(self) -> list[_Group]:
        return [*self.pending, *(group for group, *_ in self.finished)]

    def _restart(self) -> None:
        if self.state.cells:  # Slices may go other ways from another state, on the same draws.
            self.pending = [_Group(range(self.inputs.size))]
            self.generators.rewind()
        else:
            self.pending = self._groups()
        self.finished, self.splits = [], 0

    def _loop(self, loop: Loop) -> Any:
        if loop.way_out and (plain_loop.is_forbidden() or not self.inputs.size):
            raise RuntimeError(
                f"batchrules.vmap would run the plain loop, {plain_loop.describe(loop)}"
            )
        start, groups = time.perf_counter(), self._groups()
        self.finished = []
        if isinstance(loop, OuterLoop) and self._is_batched_at(loop.level):
            result = sequential(self._again_on)(self.inputs.leaves)
        else:
            tapes = None
            if any(group.tape.was_read for group in groups):
                own = {r: (g.tape, at) for g in groups for at, r in enumerate(g.rows)}
                tapes = [tape.part([at], is_batched=False) for _, (tape, at) in sorted(own.items())]
            func = sequential(self.func) if isinstance(loop, OuterLoop) else self.func
            outputs = plain_loop.outputs_of(func, self.inputs, self.setting, self.generators, tapes)
            result = joining.of_slices(outputs, self.out_dims, self.first_row)
        events.report(events.Event(loop, time.perf_counter() - start, has_looped=True))
        if loop.way_out:
            scope_beneath(0).loops.append(loop)
        return result

    def _is_batched_at(self, level: int) -> bool:
        tensors = (leaf for leaf in self.inputs.leaves if isinstance(leaf, Tensor))
        return any(level in layers.batch_levels(tensor) for tensor in tensors)

    def _again_on(self, leaves: list[Any]) -> Any:
        inputs = self.inputs._replace(leaves=leaves)
        settings = self.out_dims, self.setting, self.hints, self.generators
        return Call(self.func, inputs, *settings).result()


def _hear(what: str, table: agreement.Table, agrees: bool) -> None:
    """Drop the outermost run whose slices differ."""
    runs = open_runs()
    for run in runs:
        run.tape.was_read |= run.tape.position > 0
    if agrees or not runs:
        return
    if any(run.verdict for run in runs):
        raise Dropped
    by_level = {run.level: run for run in runs}
    cause = f"the slices disagree on {what}"
    for level, size in table.sizes.items():
        own, keys = by_level.get(level), table.per_slice(level)
        if len(set(keys)) == 1:
            continue
        if own and own.size == size:
            own.drop(Split(cause, keys))
        inside = next((run for run in runs if run.level > level), None)
        if inside:
            way_out = "Make the outer vmap a batchrules.vmap too."
            inside.drop(
                OuterLoop(f"the slices of an outer vmap disagree on {what}", way_out, level)
            )


agreement.listener = _hear
