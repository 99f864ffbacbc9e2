"""C++ kernels for the CPU, which the rules call where they apply. Private to the package."""

from batchrules.native import affine_grid, distance, recurrent, sampling, statistics
from batchrules.native.library import disabled, status
from batchrules.native.op import serves

__all__ = [
    "affine_grid",
    "disabled",
    "distance",
    "recurrent",
    "sampling",
    "serves",
    "statistics",
    "status",
]
