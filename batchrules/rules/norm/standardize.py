"""The formula that every normalisation shares, in ops that have all derivatives."""

from torch import Tensor


def standardize(
    x: Tensor, dims: list[int], *, eps: float = 0.0, rstd: Tensor | None = None
) -> Tensor:
    """``x`` with mean 0 and variance 1 over ``dims``.

    Not every backward op is told ``eps``. It can give the ``rstd`` that was saved, which holds it.
    """
    centred = x - x.mean(dims, keepdim=True)
    variance = centred.square().mean(dims, keepdim=True)
    if rstd is None:
        return centred * (variance + eps).rsqrt()
    return centred * (rstd.detach() ** -2 + (variance - variance.detach())).rsqrt()
