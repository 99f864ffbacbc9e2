"""One line of a report."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "fallback", "loop", "copy", "served", "raised", "split", "rerun", "plain_loop", "dense"
]


@dataclass(frozen=True)
class Row:
    """The calls of one op from one source line that vmap served in one way.

    ``kind`` is "fallback" (no rule, so PyTorch looped), "loop" (a rule made one kernel call per
    slice), "copy" (a rule copied a shared operand per slice), "served" (by batchrules, with
    neither fault) or "raised". ``seconds`` and ``bytes`` are what the kernels took and allocated
    in all. For a ``backward`` op the line is that of its forward.

    ``batchrules.vmap`` adds "split" (into ``group_sizes``), "rerun" and "plain_loop". Their
    ``seconds`` are those of the dropped runs, or of the loop.

    "dense" is an op that wrote out ``bytes`` of a gradient which ``factored()`` held as factors.
    """

    op: str
    kind: Kind
    calls: int
    seconds: float
    bytes: int
    filename: str
    lineno: int
    source: str
    backward: bool
    advice: str
    group_sizes: tuple[int, ...] = ()
