"""Making a call in a run, such that nothing it writes outlives the run if that is dropped."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from batchrules._torch import layers, wrappers
from batchrules.programs import calls, captured, cells, errors, fresh, ledger, picks
from batchrules.programs.calls import Args, Function, Kwargs
from batchrules.programs.run import Run
from batchrules.programs.verdicts import Loop, Restart


def call(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Any call that writes only if a keyword says so."""
    if kwargs:
        if kwargs.get("inplace") or kwargs.get("out") is not None:
            return write(run, func, args, kwargs)
        _note_generator(run, kwargs)
    if run.hints.is_careful and run.is_open():
        return fresh.note(run, _carefully(run, func, args, kwargs, []), func, args, kwargs)
    try:
        result = func(*args, **kwargs)
    except Exception as error:
        result = recover(run, error, func, args, kwargs)
    return fresh.note(run, result, func, args, kwargs)


def write(
    run: Run, func: Function, args: Args, kwargs: Kwargs, targets: list[Tensor] | None = None
) -> Any:
    if not run.is_open():
        return func(*args, **kwargs)
    targets = calls.targets(func, args, kwargs) if targets is None else targets
    if not targets:
        return call(run, func, args, kwargs)
    if kwargs.get("out") is not None:
        return _write_result(run, func, args, kwargs, targets)
    _note_generator(run, kwargs)
    for target in targets:
        if run.batches(target):
            run.arguments.before_write(run, target)
        elif site := run.fresh.get(wrappers.memory_of(target)):
            draws_apart = run.randomness == "different" and not run.is_sequential
            is_random = draws_apart and calls.fills_at_random(func, kwargs)
            if is_random or any(_differs(run, x) for x in calls.operands(args, kwargs)):
                fresh.batch_from_birth(
                    run, site, "each slice writes its own data into a new tensor"
                )
        else:
            require_care(run)
            entry = ledger.entry_for(run, func, args, kwargs)
            if entry is not None and uses_ledger(run, target):
                for operand in calls.tensors_in(args[1:]):
                    run.state.operand(run, operand)
                ledger.enter(run, target, entry)
                return target
            run.state.before_write(run, target, list(calls.operands(args, kwargs)))
    result = _carefully(run, func, args, kwargs, targets)
    if run.picks:
        _carry_over(run, {wrappers.memory_of(target) for target in targets})
    return result


def reshape(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if calls.sets_own_data(func, args):
        return None
    if is_old(run, args[0]) and id(args[0]) not in run.detached and run.is_open():
        cause = f"{calls.name_of(func)} changes a tensor from before the call"
        run.drop(Loop(cause, cells.WAY_OUT))
    return call(run, func, args, kwargs)


def get_item(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    base, key = args
    if isinstance(key, int | slice) or not list(calls.tensors_in([key])):
        return call(run, func, args, kwargs)
    key = picks.exposed(key)
    picked = call(run, func, (base, key), kwargs)
    if picks.gives_view_in_loop(key) and run.batches(picked):
        fixed, _ = calls.replaced(lambda index: wrappers.down_to_batching(index.clone()), [key], {})
        run.picks.append(picks.Pick(picked, base, fixed[0]))
    return picked


def set_item(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    return write(run, func, (args[0], picks.exposed(args[1]), args[2]), kwargs)


def is_old(run: Run, tensor: Tensor) -> bool:
    """Whether its memory is from before the call, and shared by all slices."""
    return not run.batches(tensor) and wrappers.memory_of(tensor) not in run.fresh


def require_care(run: Run) -> None:
    if run.is_sequential:
        run.drop(Loop("a sequential part writes to a tensor from before the call", cells.WAY_OUT))
    if not run.hints.is_careful:
        run.hints.is_careful = True
        run.drop(Restart("all slices write to one tensor"))


def uses_ledger(run: Run, target: Tensor) -> bool:
    return not run.hints.reads_statistics and wrappers.memory_of(target) not in run.state.cells


def _differs(run: Run, operand: Tensor) -> bool:
    """From slice to slice."""
    state = run.state
    return (
        run.batches(operand)
        or id(operand) in state.differentiated
        or (bool(state.cells) and wrappers.memory_of(operand) in state.cells)
    )


def _note_generator(run: Run, kwargs: Kwargs) -> None:
    if kwargs.get("generator") is not None:
        run.generators.note(kwargs["generator"])


def _carefully(run: Run, func: Function, args: Args, kwargs: Kwargs, targets: list[Tensor]) -> Any:
    """Make the call on the stand-ins of its operands, and trace it if it depends on a cell."""
    stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def stand_in(operand: Tensor) -> Tensor:
        if id(operand) not in stand_ins:
            stand_ins[id(operand)] = operand, run.state.operand(run, operand)
        return stand_ins[id(operand)][1]

    if run.hints.is_careful:
        args, kwargs = calls.replaced(stand_in, args, kwargs)
        targets = [stand_in(target) for target in targets]
    trace = run.shadows.trace if run.shadows and run.state.cells else None
    step = trace and trace.before(args, kwargs, targets)
    try:
        result = captured.write(func, args, kwargs) if targets else func(*args, **kwargs)
    except Exception as error:
        result = recover(run, error, func, args, kwargs)
    if trace and step:
        trace.after(step, func, result, targets)
    # As in ``self.count += 1``, whose result takes the place of the target.
    return next((given for given, used in stand_ins.values() if used is result), result)


def recover(run: Run, error: Exception, func: Function, args: Args, kwargs: Kwargs) -> Any:
    is_unbatched_fill = "inplace randomness on an unbatched" in str(error)
    if is_unbatched_fill and not calls.may_write(func) and run.is_open():
        # A function such as gumbel_softmax fills a tensor like its input, out of the mode's sight.
        args, kwargs = calls.replaced(
            lambda x: x if run.batches(x) else run.per_slice(x), args, kwargs
        )
        try:
            return func(*args, **kwargs)
        except Exception as again:
            error = again
    errors.examine(run, error, func, args, kwargs)


def _write_result(run: Run, func: Function, args: Args, kwargs: Kwargs, out: list[Tensor]) -> Any:
    """vmap has no ``out=``."""
    others = {name: value for name, value in kwargs.items() if name != "out"}
    if not list(calls.operands(args, others)):
        others = {"dtype": out[0].dtype, "device": out[0].device, **others}  # A factory.
    results = list(calls.tensors_in([call(run, func, args, others)]))
    for target, result in zip(out, results, strict=True):
        is_refused = layers.records_grad(result, target) or not torch.can_cast(
            result.dtype, target.dtype
        )
        if is_refused or result.shape != target.shape:
            way_out = "Use the result that it returns."
            run.drop(Loop(f"{calls.name_of(func)} resizes or refuses its out=", way_out))
    for target, result in zip(out, results, strict=True):
        write(run, Tensor.copy_, (target, result), {})
    return kwargs["out"]


def _carry_over(run: Run, written: set[int]) -> None:
    """Update what the loop has as views of the memory that was just written."""
    run.picks = [pick for pick in run.picks if pick.is_in_use()]
    for pick in list(run.picks):
        is_source = wrappers.memory_of(pick.picked) in written
        if is_source or wrappers.memory_of(pick.base) in written:
            # Set aside, so that the write does not come back to it.
            run.picks = [other for other in run.picks if other is not pick]
            if is_source:
                write(run, Tensor.__setitem__, (pick.base, pick.key, pick.picked), {})
            else:
                pick.picked.copy_(call(run, Tensor.__getitem__, (pick.base, pick.key), {}))
                _refresh_picks_of(run, pick.picked)
            run.picks.append(pick)


def _refresh_picks_of(run: Run, base: Tensor) -> None:
    for pick in run.picks:
        if wrappers.memory_of(pick.base) == wrappers.memory_of(base):
            pick.picked.copy_(pick.base[pick.key])
            _refresh_picks_of(run, pick.picked)
