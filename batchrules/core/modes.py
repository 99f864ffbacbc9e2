"""A view's dims as sizes and strides, apart from any tensor."""

from collections.abc import Iterable

# A size and a stride. A list of them is outermost first.
Mode = tuple[int, int]
Modes = tuple[Mode, ...]


def coalesced(modes: Iterable[Mode]) -> Modes:
    """The same entries in the same order, in the fewest modes."""
    result: list[Mode] = []
    for size, stride in modes:
        if result and result[-1][1] == size * stride:
            result[-1] = (result[-1][0] * size, stride)
        elif size != 1:
            result.append((size, stride))
    return tuple(result)
