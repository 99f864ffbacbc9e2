"""What the catalogues list."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn


class Case(NamedTuple):
    name: str
    library: str
    kind: str
    build: Callable[[], nn.Module]
    # The model's keyword arguments for so many samples. A key that is a number is a position.
    inputs: Callable[[int], dict[Any, torch.Tensor]]
    dtype: torch.dtype = torch.float64


def images(side, key=0):
    return lambda count: {key: torch.randn(count, 3, side, side)}
