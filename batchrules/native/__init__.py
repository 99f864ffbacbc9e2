"""C++ kernels for the CPU, which the rules call where they apply. Private to the package."""

from batchrules.native import (
    affine_grid,
    distance,
    elementwise,
    extremes,
    recurrent,
    rows,
    sampling,
    statistics,
    windows,
)
from batchrules.native.library import disabled, status
from batchrules.native.op import serves, serves_directly

__all__ = [
    "affine_grid",
    "disabled",
    "distance",
    "elementwise",
    "extremes",
    "recurrent",
    "rows",
    "sampling",
    "serves",
    "serves_directly",
    "statistics",
    "status",
    "windows",
]
