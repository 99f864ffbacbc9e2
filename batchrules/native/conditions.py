"""For ``when``, in rules that have nothing to offer but a C++ kernel."""

from __future__ import annotations

import torch

from batchrules.core.conditions import Condition, every_size, settled
from batchrules.native import library


def _has_untuned_mkl() -> bool:
    """MKL takes slow paths on AMD's CPUs, as for ``exp``, ``tanh`` and thin products."""
    best = library.best()
    return (
        isinstance(best, library.Library) and best.is_on_amd and torch.backends.mkl.is_available()
    )


# Without the kernels such a rule is not installed, and so costs other calls nothing.
BUILT: Condition = settled(lambda: isinstance(library.best(), library.Library))
UNTUNED_MKL = BUILT & (every_size.is_on | settled(_has_untuned_mkl))
