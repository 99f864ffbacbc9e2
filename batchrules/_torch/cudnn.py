"""Keeping recurrent modules from preparing a transform's wrappers for cuDNN.

With new weights on a GPU, ``forward`` asks each for its ``data_ptr``, which a wrapper lacks. It
does so only for tensors that ``cudnn.is_acceptable``, and nothing else in PyTorch asks that.
"""

import torch
from torch import Tensor

_ORIGINAL = torch.backends.cudnn.is_acceptable


def _is_acceptable(tensor: Tensor) -> bool:
    return not torch._C._functorch.is_functorch_wrapped_tensor(tensor) and _ORIGINAL(tensor)


def refuse_wrappers(refuses: bool) -> None:
    old, new = (_ORIGINAL, _is_acceptable) if refuses else (_is_acceptable, _ORIGINAL)
    if torch.backends.cudnn.is_acceptable is old:
        torch.backends.cudnn.is_acceptable = new
