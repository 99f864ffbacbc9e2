"""Following a thread's ops down through the transforms, to the kernels that do the work."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from batchrules._torch import interception, layers
from batchrules._torch.dispatcher import Kernel, OpOverload
from batchrules.core import kernels, older_vmap, promotion
from batchrules.core.registry import Entry
from batchrules.core.signature import signature
from batchrules.diagnosis.calls import Call, KernelCall, batched_call, regions, tensors_in
from batchrules.diagnosis.findings import row_for_dense, rows_for
from batchrules.diagnosis.report import Report
from batchrules.diagnosis.rows import Row
from batchrules.diagnosis.runs import rows_for_event
from batchrules.diagnosis.source_lines import SourceLines
from batchrules.programs import errors
from batchrules.programs.events import Event


@contextlib.contextmanager
def explain() -> Iterator[Report]:
    """Report how vmap serves the ops that this thread calls in the ``with`` block.

    The report lists the ops that fell back to a loop, the rules that loop or copy a shared operand
    per slice, the ops that batchrules served or that raised, where ``batchrules.vmap`` split
    or ran again, and what made a factored gradient dense, costliest first. It works with the rules
    installed or not. The code runs slower meanwhile; an op's time is that of its kernels alone.
    """
    report = Report()
    with contextlib.ExitStack() as undo:
        recorder = interception.state()
        if recorder is None:
            recorder = _Recorder()
            vmap_kernels = undo.enter_context(_hooks)
            vmap_kernels.cover_new_ops()
            undo.enter_context(interception.before_each_vmap(vmap_kernels.cover_new_ops))
            undo.enter_context(interception.watching_thread(recorder, recorder.see_kernel))
        recorder.reports.append(report)
        undo.callback(recorder.reports.remove, report)
        yield report


class _OpenCalls(threading.local):
    def __init__(self) -> None:
        self.stack: list[Call] = []


class _Recorder:
    """Serves the ``explain`` blocks of one thread, and the autograd threads that work for it."""

    def __init__(self) -> None:
        self.reports: list[Report] = []
        self.lines = SourceLines()
        self.open = _OpenCalls()

    def see_op(self, op: OpOverload, proceed: Kernel, args: Any, kwargs: dict[str, Any]) -> Any:
        level = layers.current_level()
        call = None if level is None else batched_call(op, tensors_in((args, kwargs)), level)
        if call is None:
            return proceed(*args, **kwargs)
        with self.recording(call):
            result = proceed(*args, **kwargs)
            call.results = regions(result)
            return result

    def see_entry(self, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
        stack = self.open.stack
        is_open = entry.kind == "rule" and bool(stack) and stack[-1].op == entry.op
        with contextlib.nullcontext() if is_open else self.recording(Call(entry.op)):
            call = stack[-1]
            call.answered_by = entry
            result = entry.function(*args, **kwargs)
            if result is NotImplemented:
                call.answered_by, call.declined_by = None, entry
            return result

    def see_kernel(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        self.lines.note_new_nodes()
        if not self.open.stack:
            return op(*args, **kwargs)
        inputs = regions((args, kwargs))
        _wait_for_accelerator((args, kwargs))
        start = time.perf_counter()
        result = op(*args, **kwargs)
        _wait_for_accelerator(result)
        seconds = time.perf_counter() - start
        self.open.stack[-1].kernels.append(KernelCall(op, seconds, inputs, regions(result)))
        return result

    def see_event(self, event: Event) -> None:
        self._add(rows_for_event(event))

    def see_dense(self, cause: str, size: int, seconds: float) -> None:
        self._add([row_for_dense(cause, size, seconds, self.lines)])

    @contextlib.contextmanager
    def recording(self, call: Call) -> Iterator[None]:
        stack = self.open.stack
        stack.append(call)
        try:
            yield
        except BaseException as error:
            call.error = errors.summary(error) if isinstance(error, Exception) else ""
            raise
        finally:
            stack.pop()
            if stack:
                stack[-1].inner.append(call)
            else:
                self._add(rows_for(call, self.lines))

    def _add(self, rows: list[Row]) -> None:
        for report in self.reports:
            report._add(rows)


def _see_op(op: OpOverload, proceed: Kernel, args: Any, kwargs: dict[str, Any]) -> Any:
    sig = signature(op)
    args, kwargs = promotion.numbers_as_tensors(sig, *sig.complete(args, kwargs))
    recorder = interception.state()
    if recorder is None or not layers.is_batching():
        return proceed(*args, **kwargs)
    return recorder.see_op(op, proceed, args, kwargs)


def _see_entry(entry: Entry, /, *args: Any, **kwargs: Any) -> Any:
    recorder = interception.state()
    if recorder is None:
        return entry.function(*args, **kwargs)
    return recorder.see_entry(entry, args, kwargs)


def _see_older_loop(op: OpOverload, loop: Kernel, args: Any, kwargs: dict[str, Any]) -> Any:
    recorder = interception.state()
    if recorder is None:
        return loop(*args, **kwargs)
    with recorder.recording(Call(op, is_older_loop=True)):
        return loop(*args, **kwargs)


def _wait_for_accelerator(nested: Any) -> None:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return
    for tensor in tensors_in(nested):
        if tensor.device.type == accelerator.type and layers.has_values(tensor):
            torch.accelerator.synchronize(tensor.device)


class _Hooks:
    """The hooks that all threads share. They are in place while any thread records."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> interception.VmapKernels:
        with self._lock:
            if not self._users:
                self._undo.enter_context(interception.compiling_off())
                self._kernels = interception.VmapKernels(_see_op)
                self._undo.callback(self._kernels.remove)
                self._undo.enter_context(older_vmap.watched())
                kernels.watcher, older_vmap.watcher = _see_entry, _see_older_loop
            self._users += 1
            return self._kernels

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                kernels.watcher = older_vmap.watcher = None
                self._undo.close()
                del self._kernels


_hooks = _Hooks()
