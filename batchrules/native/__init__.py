"""C++ kernels for the CPU, which the rules call where they apply. Private to the package."""

from batchrules.native import (
    affine_grid,
    attention,
    convolution,
    distance,
    elementwise,
    extremes,
    layout,
    masks,
    norms,
    pooling,
    recurrent,
    rows,
    sampling,
    search,
    softmax,
    statistics,
    windows,
)
from batchrules.native.conditions import BUILT, UNTUNED_MKL
from batchrules.native.library import disabled, lanes, status
from batchrules.native.op import serves, serves_directly

__all__ = [
    "BUILT",
    "UNTUNED_MKL",
    "affine_grid",
    "attention",
    "convolution",
    "disabled",
    "distance",
    "elementwise",
    "extremes",
    "lanes",
    "layout",
    "masks",
    "norms",
    "pooling",
    "recurrent",
    "rows",
    "sampling",
    "search",
    "serves",
    "serves_directly",
    "softmax",
    "statistics",
    "status",
    "windows",
]
