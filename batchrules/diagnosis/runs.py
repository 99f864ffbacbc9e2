"""The rows of a report that tell of ``batchrules.vmap``'s runs."""

from __future__ import annotations

import linecache

from batchrules.diagnosis.rows import Kind, Row
from batchrules.programs.events import Event
from batchrules.programs.verdicts import Loop, Split


def rows_for_event(event: Event) -> list[Row]:
    verdict, sizes = event.verdict, tuple(event.group_sizes)
    cause = verdict.cause[:1].upper() + verdict.cause[1:]
    kind: Kind
    if isinstance(verdict, Split):
        kind, advice = "split", f"{cause}: groups of {_listed(sizes)}."
    elif isinstance(verdict, Loop) and event.has_looped:
        kind, advice = "plain_loop", f"{cause}. {verdict.way_out or 'The loop is faster for that.'}"
    else:
        kind, advice = "rerun", f"{cause}."
    filename, lineno = verdict.place
    source = linecache.getline(filename, lineno).strip()
    where = filename, lineno, source
    return [Row("batchrules.vmap", kind, 1, event.seconds, 0, *where, False, advice, sizes)]


def _listed(sizes: tuple[int, ...]) -> str:
    shown = ", ".join(map(str, sizes[:8]))
    return shown if len(sizes) <= 8 else f"{shown} and {len(sizes) - 8} more"
