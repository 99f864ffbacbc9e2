"""Why a run was dropped, and so what comes next."""

from __future__ import annotations

from dataclasses import dataclass, field

from batchrules.core.places import Place, calling_line


class Dropped(BaseException):
    """Unwinds a run. It is no ``Exception``, so that the program's own handlers let it pass."""


@dataclass
class Verdict:
    cause: str
    place: Place = field(default_factory=calling_line, kw_only=True)


@dataclass
class Split(Verdict):
    """The slices disagree. Those with equal ``keys`` run again together."""

    keys: list[str]


@dataclass
class Again(Verdict):
    """The group runs again, with what was added to the hints."""


@dataclass
class Restart(Verdict):
    """The hints have changed in a way that voids the finished groups too."""


@dataclass
class Loop(Verdict):
    """The program cannot be batched. Without a ``way_out``, the loop is merely faster."""

    way_out: str | None


@dataclass
class OuterLoop(Loop):
    """The slices of the stock vmap at ``level``, around this one, disagree."""

    level: int
