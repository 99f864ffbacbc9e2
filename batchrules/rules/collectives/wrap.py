"""The op that makes a collective's result wait on first use. Imported once that op is defined.

A transform's wrapper would hide the tensor subclass that waits, so the wait comes at once.
"""

import torch
from torch import Tensor

from batchrules.core.registry import rewrite
from batchrules.rules.collectives.names import WRAP


@rewrite(WRAP)
def wait_at_once(x: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(x)
