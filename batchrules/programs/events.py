"""Telling ``explain`` what became of the runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from batchrules._torch import interception
from batchrules.programs.verdicts import Verdict


class Event(NamedTuple):
    verdict: Verdict
    # What the dropped run took, or the loop.
    seconds: float
    group_sizes: Sequence[int] = ()
    has_looped: bool = False


def report(event: Event) -> None:
    recorder = interception.state()
    if recorder is not None:
        recorder.see_event(event)
