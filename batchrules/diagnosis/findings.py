"""From the record of a call to the rows of a report: what happened, and what to do about it."""

from __future__ import annotations

import linecache
from dataclasses import dataclass, field

from batchrules._torch import dispatcher
from batchrules.core import dispatch, registry
from batchrules.diagnosis import waste
from batchrules.diagnosis.calls import Call, KernelCall
from batchrules.diagnosis.rows import Kind, Row
from batchrules.diagnosis.source_lines import SourceLines

_REMEDIES = {
    "fallback": "Write a @batchrules.rule for it, or use ops that have one.",
    "loop": "Write a @batchrules.rule that makes one call for the whole batch.",
    "copy": "Write a @batchrules.rule that leaves the shared operand as it is, and merges the "
    "batch into a dim of the others.",
}
_DENSE = "It needs every entry of a factored gradient. If you can, sum over the samples first."
_DENSE_IN_BACKWARD = (
    "The weight is also used here, in a way that has no factors. A penalty on the weights can be "
    "added to the gradients instead of the loss."
)


@dataclass
class _Finding:
    call: Call
    kind: Kind
    kernels: list[KernelCall] = field(default_factory=list)


def rows_for(call: Call, lines: SourceLines) -> list[Row]:
    """A row for each notable call in the tree. Each kernel's cost goes to the nearest one."""
    findings: list[_Finding] = []
    culprit = _first_to_raise(call)

    def visit(call: Call, owner: _Finding | None) -> None:
        kind = _kind_of(call)
        if call.error is not None and kind != "fallback":
            kind = "raised" if call is culprit else None
        # Nested vmaps see one call several times.
        if kind and not (owner and (owner.call.op, owner.kind) == (call.op, kind)):
            owner = _Finding(call, kind)
            findings.append(owner)
        if owner:
            owner.kernels += call.kernels
        for inner in call.inner:
            visit(inner, owner)

    visit(call, None)
    if not findings:
        return []
    (filename, lineno), backward = lines.current()
    return [
        Row(
            op=finding.call.op.name(),
            kind=finding.kind,
            calls=1,
            seconds=sum(kernel.seconds for kernel in finding.kernels),
            bytes=sum(kernel.bytes for kernel in finding.kernels),
            filename=filename,
            lineno=lineno,
            source=linecache.getline(filename, lineno).strip(),
            backward=backward,
            advice=finding.call.error or _advice(finding.call, finding.kind),
        )
        for finding in findings
    ]


def row_for_dense(cause: str, size: int, seconds: float, lines: SourceLines) -> Row:
    (filename, lineno), backward = lines.current()
    source = linecache.getline(filename, lineno).strip()
    advice = _DENSE_IN_BACKWARD if backward else _DENSE
    return Row(cause, "dense", 1, seconds, size, filename, lineno, source, backward, advice)


def _first_to_raise(call: Call) -> Call | None:
    if not call.error:
        return None
    passed_on = call.inner and call.inner[-1].error == call.error
    return _first_to_raise(call.inner[-1]) if passed_on else call


def _kind_of(call: Call) -> Kind | None:
    """None for a call that PyTorch's own rule served well."""
    if call.is_older_loop:
        return "fallback"
    if call.level is not None:
        if call.answered_by is None and _fell_back(call):
            return "fallback"
        if waste.loops_over_slices(call):
            return "loop"
        if waste.copies_shared_operand(call):
            return "copy"
    return "served" if call.answered_by else None


def _fell_back(call: Call) -> bool:
    if call.declined_by:
        return dispatch.falls_back(call.op)
    return not dispatcher.has_batching_kernel(call.op)


def _advice(call: Call, kind: Kind) -> str:
    if call.answered_by:
        name = call.answered_by.family or call.answered_by.name
        rule = f"{'batchrules' if call.answered_by.is_ours else 'your'} {call.answered_by.kind}"
        if kind == "served":
            return f"Nothing to do: {rule} '{name}' served it."
        return f"This is {rule} '{name}'. {_REMEDIES[kind]}"
    if call.declined_by:
        return f"The rule '{call.declined_by.name}' declined these arguments. {_REMEDIES[kind]}"
    if call.is_older_loop and call.op.namespace == "aten":
        return "Call batchrules.install(), and exclude neither this op nor 'older_vmap'."
    registry.load_families()
    has_rule = any(entry.op == call.op for entry in registry.entries())
    if not dispatch.is_installed():
        if has_rule:
            return "Call batchrules.install(), which has a rule for it."
        if call.op.namespace == "aten":
            return "Call batchrules.install(). If this row stays, write a @batchrules.rule."
    elif has_rule and not any(entry.op == call.op for entry in dispatch.active_entries()):
        return "It has a rule, which install(exclude=...) leaves out."
    return _REMEDIES[kind]
