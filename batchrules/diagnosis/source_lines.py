"""Finding the user's line for an op, which for a backward op is the line of its forward."""

from __future__ import annotations

import bisect
import functools
import os
import site
import sysconfig
import threading

from batchrules._torch import autograd_graph
from batchrules.core import places
from batchrules.core.places import Place


class SourceLines:
    """Remembers the line that made each of this thread's autograd nodes."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        # The nodes numbered below ``_ends[i]``, and not below the one before, are ``_places[i]``'s.
        self._ends = [autograd_graph.next_node_number()]
        self._places: list[Place | None] = [None]

    def note_new_nodes(self) -> None:
        end = autograd_graph.next_node_number()
        if end > self._ends[-1] and threading.get_ident() == self._thread:
            place, _ = self.current()
            if place == self._places[-1]:
                self._ends[-1] = end
            else:
                self._places.append(place)
                self._ends.append(end)

    def current(self) -> tuple[Place, bool]:
        """The line to blame for the running op, and whether that op is part of a backward pass."""
        node = autograd_graph.running_node_number()
        if node is None:
            return _calling_line(), False
        index = bisect.bisect_right(self._ends, node)
        forward = self._places[index] if index < len(self._places) else None
        return forward or _calling_line(), True


def _calling_line() -> Place:
    """The innermost line of the user's own files; failing that, of some other library."""
    own = (p for p in places.calling_lines() if not p.filename.startswith(_library_folders()))
    return next(own, None) or places.calling_line()


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    return tuple(os.path.join(folder, "") for folder in folders)
