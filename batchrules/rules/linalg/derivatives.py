"""``solve`` and the determinants.

PyTorch's tangents take the saved LU factors for constants. They are right, but their own
derivatives are silently wrong. The factorization and the solve, called apart, have all derivatives.
"""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Family, OpOverload, ask, aten

family = Family("derivatives")


@family.rewrite(aten.linalg_solve.default, aten.linalg_solve_ex.default, with_op=True)
def solve(op: OpOverload, a: Tensor, b: Tensor, *, left: bool, **options: bool) -> Any:
    if not (_is_square(a) and b.numel() and ask.tangent_is_differentiated(a, b)):
        return NotImplemented
    fused = op(a.detach(), b.detach(), left=left, **options)  # Refuses what eager does.
    factors, pivots, _ = torch.linalg.lu_factor_ex(a)
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    x = torch.linalg.lu_solve(factors, pivots, b[..., None] if is_vector else b, left=left)
    x = x[..., 0] if is_vector else x
    return x if isinstance(fused, Tensor) else (x, fused[1])


@family.rewrite(aten.linalg_det.default, aten.det.default, with_op=True)
def det(op: OpOverload, a: Tensor) -> Any:
    if not (_is_square(a) and ask.tangent_is_differentiated(a)):
        return NotImplemented
    sign, diagonal = _factors_of_determinant(a)
    return sign * diagonal.cumprod(-1)[..., -1]


@family.rewrite(aten.linalg_slogdet.default, aten.slogdet.default, aten.logdet, with_op=True)
def log_det(op: OpOverload, a: Tensor) -> Any:
    if not (_is_square(a) and ask.tangent_is_differentiated(a)):
        return NotImplemented
    sign, diagonal = _factors_of_determinant(a)
    sign = sign * (diagonal.sgn() if a.is_complex() else diagonal.detach().sgn()).prod(-1)
    size = diagonal.abs().log().sum(-1)
    return sign.log() + size if op is aten.logdet.default else (sign, size)


def _factors_of_determinant(a: Tensor) -> tuple[Tensor, Tensor]:
    """The sign of the row swaps, and the diagonal of U."""
    factors, pivots, _ = torch.linalg.lu_factor_ex(a)
    swaps = (pivots != torch.arange(1, a.size(-1) + 1, device=a.device)).sum(-1)
    return (1 - 2 * (swaps % 2)).to(a.dtype), factors.diagonal(dim1=-2, dim2=-1)


def _is_square(a: Tensor) -> bool:
    """Anything else is left to PyTorch, to refuse or to answer with an empty result."""
    is_solvable = a.dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)
    return is_solvable and a.dim() >= 2 and a.size(-1) == a.size(-2) and a.numel() > 0
