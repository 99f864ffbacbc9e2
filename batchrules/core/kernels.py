"""The kernels that stand between the dispatcher and the rules, and do what all rules need."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from batchrules._torch import dispatcher, layers
from batchrules._torch.dispatcher import Kernel, OpOverload
from batchrules.core import empty_batch, functionalized, layout, overlap, promotion, rare, results
from batchrules.core.batched import Batched
from batchrules.core.expressions import Expression, Question, expression, joined
from batchrules.core.registry import Entry, Function
from batchrules.core.signature import Signature, items_at, signature
from batchrules.native import plumbing


class Stack:
    """The entries that serve one op, in the order tried. Replaced whole, so needs no lock."""

    entries: tuple[Entry, ...] = ()
    # From a call's ``args`` and ``kwargs`` to the entries whose conditions hold.
    concerned: Question

    def __init__(self) -> None:
        self.concerned = _concerned(()).compiled()

    def serve(self, entries: tuple[Entry, ...]) -> None:
        if entries != self.entries:
            self.entries, self.concerned = entries, _concerned(entries).compiled()


def _concerned(entries: tuple[Entry, ...]) -> Expression:
    def among(entries: Iterable[Entry]) -> Expression:
        each = [
            expression("{} if {} else ()", (entry,), entry.when.holds if entry.when else True)
            for entry in entries
        ]
        return joined("+", each) if each else Expression("()")

    # The tracer cannot follow the sizes that ours read off wrappers.
    others = among(entry for entry in entries if not entry.is_ours)
    return expression("{} if {}() else {}", others, layers.is_jit_tracing, among(entries))


# While set, every rule and rewrite is called as ``watcher(entry, *args, **kwargs)``.
watcher: Function | None = None


def _function_of(entry: Entry) -> Function:
    watch = watcher
    return entry.function if watch is None else functools.partial(watch, entry)


def rule_kernel(op: OpOverload, stack: Stack, previous: Kernel) -> Kernel:
    sig, (operand_of, wrap, next_ticket, lift, put_back) = signature(op), plumbing.steps()
    # Eager autocasts the ops inside a composite, and not those inside a fused kernel.
    keep_autocast = dispatcher.is_composite(op)
    has_dense_results = layout.has_dense_results(op)

    def kernel(keyset: Any, /, *given: Any, **given_kwargs: Any) -> Any:
        entries = stack.concerned(given, given_kwargs)
        if not entries:
            return _pass_by(previous, sig, keyset, given, given_kwargs)
        level = layers.current_level()
        if level is None:
            raise RuntimeError(
                f"{op.name()} got a tensor that escaped from vmap. Return the tensor from the "
                "mapped function instead of storing it outside."
            )
        args, kwargs = sig.complete(given, given_kwargs)
        operands = _unwrap_in_place(operand_of, sig, level, args, kwargs)
        for operand in operands:
            if operand.dim is not None:
                batch_size = operand.batch_size
                break
        else:
            with layers.without_batching():
                return op(*given, **given_kwargs)
        for operand in operands:
            operand.batch_size = batch_size

        ticket = next_ticket()
        if not ticket and dispatcher.awaits_autocast(keyset):
            return dispatcher.call_autocast(op, keyset, given, given_kwargs)
        counts = None
        if sig.written:
            wrapped = sig.complete(given, given_kwargs)
            _refuse_shared_targets(sig, *wrapped)
            overlap.refuse(sig, *wrapped)
            counts = rare.write_counts(sig, *wrapped)

        is_odd = batch_size == 0 or (len(operands) > 1 and promotion.has_rival_scalar(operands))
        for entry in entries:
            try:
                if is_odd or not ticket or (sig.written and functionalized.may_lose_layout(sig)):
                    keys = layers.keys_below(keep_autocast)
                    call = (entry, keys, operands if is_odd else None, args, kwargs)
                    result = layers.run_below(keys, _call_adapted, call, {})
                else:
                    try:  # Ctrl-C can raise after any call, but not just before ``put_back``.
                        lift()
                        result = _function_of(entry)(*args, **kwargs)
                    finally:
                        put_back(ticket)
            except RuntimeError as error:
                wrapped = sig.complete(given, given_kwargs)
                if rare.is_left_to_pytorch(entry, error, counts, sig, *wrapped):
                    continue
                raise
            if result is NotImplemented:
                continue
            if has_dense_results and entry.is_ours and not entry.replaces:
                result = layout.without_gaps(result)
            if sig.has_one_new_result and type(result) is Batched:
                return results.wrap_one(wrap, entry, result, batch_size, level)
            return results.wrap_all(wrap, entry, result, batch_size, level, given, given_kwargs)
        return _delegate(previous, sig, keyset, *sig.complete(given, given_kwargs))

    return kernel


def _unwrap_in_place(
    operand_of: Callable[[Tensor, int], Batched],
    sig: Signature,
    level: int,
    args: list[Any],
    kwargs: dict[str, Any],
) -> list[Batched]:
    """Put a ``Batched`` for each tensor, and list them. A Python number may be in one's place."""
    operands = []
    for slot in sig.tensors:
        holder: Any = kwargs if type(slot) is str else args
        item = holder[slot]
        if isinstance(item, Tensor):
            item = holder[slot] = operand_of(item, level)
            operands.append(item)
        elif isinstance(item, list):
            items = [operand_of(x, level) if isinstance(x, Tensor) else x for x in item]
            operands += (x for x in items if isinstance(x, Batched))
            holder[slot] = items
    return operands


class _RunningRewrites(threading.local):
    entries: tuple[Entry, ...] = ()


_running = _RunningRewrites()


def rewrite_kernel(op: OpOverload, stack: Stack, previous: Kernel) -> Kernel:
    sig = signature(op)

    def kernel(keyset: Any, /, *given: Any, **given_kwargs: Any) -> Any:
        entries = stack.concerned(given, given_kwargs)
        if not entries:
            return _pass_by(previous, sig, keyset, given, given_kwargs)
        if dispatcher.awaits_autocast(keyset):
            return dispatcher.call_autocast(op, keyset, given, given_kwargs)
        args, kwargs = sig.complete(given, given_kwargs)
        counts = None
        if sig.written:
            overlap.refuse(sig, args, kwargs)
            counts = rare.write_counts(sig, args, kwargs)
        running = _running.entries
        for entry in entries:
            if entry in running:  # It is calling its own op.
                continue
            try:
                _running.entries = (*running, entry)
                result = _function_of(entry)(*args, **kwargs)
            except RuntimeError as error:
                if rare.is_left_to_pytorch(entry, error, counts, sig, args, kwargs):
                    continue
                raise
            finally:
                _running.entries = running
            if result is not NotImplemented:
                return results.check_rewritten(entry, sig, result)
        return _delegate(previous, sig, keyset, args, kwargs)

    return kernel


def _call_adapted(
    entry: Entry,
    keys: layers.Keys,
    odd_operands: list[Batched] | None,
    args: list[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Call a rule, also for an empty batch, a 0-d operand of another dtype, or under autocast."""
    sig, function = signature(entry.op), _function_of(entry)
    if functionalized.may_lose_layout(sig):
        function = functionalized.keeping_layouts(sig, function)
    if odd_operands:
        is_empty = odd_operands[0].batch_size == 0
        if promotion.has_rival_scalar(odd_operands) and not (is_empty and entry.takes_empty_batch):
            function = promotion.as_in_eager(sig, function)
        if is_empty and not entry.takes_empty_batch:
            function = empty_batch.on_stand_in(function)
    if keys.paused_autocast is None:
        return function(*args, **kwargs)
    with _AutocastOnly(entry.op, keys):
        return function(*args, **kwargs)


class _AutocastOnly(TorchFunctionMode):
    """Autocast is off in a rule, but reaches inside the rule's own op, as it does in eager."""

    def __init__(self, op: OpOverload, keys: layers.Keys) -> None:
        super().__init__()
        self.name, self.keys = op.overloadpacket.__name__, keys

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "").split(".")[0] != self.name:
            return func(*args, **(kwargs or {}))
        with layers.resumed_autocast(self.keys):
            return func(*args, **(kwargs or {}))


def _refuse_shared_targets(sig: Signature, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Every vmap that batches an operand must batch each tensor that the op writes to."""
    tensors = (t for t in items_at(sig.tensors, args, kwargs) if isinstance(t, Tensor))
    levels = set().union(*map(layers.batch_levels, tensors))
    for slot in sig.written:
        if any(layers.batch_levels(t) != levels for t in items_at((slot,), args, kwargs)):
            raise RuntimeError(
                f"vmap: {sig.op.name()} cannot write in place into '{sig.names[slot]}', which is "
                "not batched while another argument is: all slices would write to the same "
                "memory. Use batchrules.vmap in place of torch.func.vmap, or the out-of-place op, "
                "or make the target from a batched tensor, as in x.new_zeros(...)."
            )


def _pass_by(
    previous: Kernel, sig: Signature, keyset: Any, given: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Hand on a call that concerns no entry. Looking for numbers first would slow each one."""
    try:
        return previous(keyset, *given, **kwargs)
    except RuntimeError:
        args, kwargs = sig.complete(given, kwargs)
        if not promotion.has_number(sig, args, kwargs):
            raise
    return _delegate(previous, sig, keyset, args, kwargs)


def _delegate(
    previous: Kernel, sig: Signature, keyset: Any, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    args, kwargs = promotion.numbers_as_tensors(sig, args, kwargs)
    return previous(keyset, *args, **kwargs)
