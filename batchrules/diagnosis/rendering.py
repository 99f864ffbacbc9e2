"""A report as a table, for a terminal or a notebook. Names and source lines stay mere text."""

from __future__ import annotations

import collections
import html
import os
from collections.abc import Sequence

from batchrules.diagnosis.rows import Row

_HEADINGS = ("op", "kind", "calls", "time", "allocated", "where")
_NUMERIC = {"calls", "time", "allocated"}
_NOTHING = "No op fell back, looped or copied under vmap, and batchrules served none."
_SUMMARY = {
    "fallback": "fell back to a loop",
    "loop": "looped inside a rule",
    "copy": "copied a shared operand per slice",
    "served": "served by batchrules",
    "raised": "raised",
    "split": "split into groups",
    "rerun": "ran again",
    "plain_loop": "ran as the plain loop",
    "dense": "made a factored gradient dense",
}


def as_text(rows: Sequence[Row]) -> str:
    if not rows:
        return _NOTHING
    table = [_HEADINGS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]

    def align(cells: Sequence[str]) -> str:
        columns = zip(cells, widths, _HEADINGS, strict=True)
        padded = (c.rjust(w) if name in _NUMERIC else c.ljust(w) for c, w, name in columns)
        return "  ".join(padded).rstrip()

    lines = [align(_HEADINGS)]
    for row, cells in zip(rows, table[1:], strict=True):
        lines += [align(cells), *(f"    {note}" for note in _notes(row) if note)]
    return "\n".join([*lines, "", _summary(rows)])


def as_html(rows: Sequence[Row]) -> str:
    if not rows:
        return f"<p>{_NOTHING}</p>"
    headings = (*_HEADINGS, "source", "what to do")

    def line(tag: str, cells: Sequence[str]) -> str:
        parts = []
        for name, cell in zip(headings, cells, strict=True):
            side = "right" if name in _NUMERIC else "left"
            # A notebook typesets $...$ as mathematics, except in code.
            text = html.escape(cell) if tag == "th" else f"<code>{html.escape(cell)}</code>"
            parts.append(f'<{tag} style="text-align: {side}">{text}</{tag}>')
        return f"<tr>{''.join(parts)}</tr>"

    body = "\n".join(line("td", (*_cells(row), *_notes(row))) for row in rows)
    return (
        f"<table>\n<thead>{line('th', headings)}</thead>\n<tbody>\n{body}\n</tbody>\n</table>\n"
        f"<p>{_summary(rows)}</p>"
    )


def _cells(row: Row) -> tuple[str, ...]:
    where = f"{_short_path(row.filename)}:{row.lineno}{' (backward)' if row.backward else ''}"
    cells = row.op, row.kind, str(row.calls), f"{row.seconds * 1e3:.2f} ms", _size(row.bytes), where
    return tuple(map(_printable, cells))


def _notes(row: Row) -> tuple[str, str]:
    return _printable(row.source), "" if row.kind == "served" else _printable(row.advice)


def _summary(rows: Sequence[Row]) -> str:
    calls: collections.Counter[str] = collections.Counter()
    for row in rows:
        calls[row.kind] += row.calls
    counts = (f"{calls[kind]} {what}" for kind, what in _SUMMARY.items() if calls[kind])
    return f"Calls: {', '.join(counts)}."


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} GB"


def _short_path(filename: str) -> str:
    return filename.removeprefix(os.path.join(os.getcwd(), ""))


def _printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
