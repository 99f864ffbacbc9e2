"""``searchsorted`` among few edges. It is no op, and takes what ``serves_directly`` accepts."""

from __future__ import annotations

import torch
from torch import Tensor

from batchrules.native import library
from batchrules.native.op import batch_of, dense_rows, serves_directly

# Each value meets every edge. ``python -m tools.benchmark --picks`` is the sweep behind this.
_MOST_EDGES = 256


def searchsorted(edges: Tensor, x: Tensor, right: bool) -> Tensor | None:
    """Of two matrices, either of which may be one row for all. None leaves it to ATen."""
    if not (edges.dim() == x.dim() == 2 and serves_directly(edges, x) and library.lanes()):
        return None
    if not (edges.numel() and x.numel() and edges.size(1) <= min(_MOST_EDGES, 8 * x.size(1))):
        return None
    # Among edges that are out of order, the result depends on which of them a search looks at.
    if not (edges[:, :-1] <= edges[:, 1:]).all():
        return None
    out = x.new_empty(batch_of(edges, x), x.size(1), dtype=torch.int64)
    library.call("searchsorted", out, edges, dense_rows(x), right)
    return out
