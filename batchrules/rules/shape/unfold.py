"""The backward of ``Tensor.unfold``, which adds overlapping windows up. ``istft`` uses it too."""

from torch import Tensor

from batchrules import native
from batchrules.authoring import Batched, Family, aten

family = Family("unfold")

# The CPU kernel gathers element by element. Adding up a few layers of the windows is faster.
# A layer is one element of each window, or one step of it where steps are long.
_MOST_LAYERS = 8
_LONG_STEP = 16


@family.rule(aten.unfold_backward)
def unfold_backward(grad: Batched, shape: list[int], dim: int, size: int, step: int) -> Batched:
    windows = grad.move()
    if not shape:
        return Batched(windows.sum(-1))
    # The last dim of ``grad`` runs along a window, and is none of the input's.
    shape, dim = [grad.batch_size, *shape], grad.physical_dim(dim - 1 if dim < 0 else dim)
    # Windows that lie apart in long runs of memory are a plain copy, which ATen does best.
    is_copy = dim == len(shape) - 1 and (step == size or step > size >= _LONG_STEP)
    if (
        step > 0
        and not is_copy
        and native.serves_directly(windows)
        and _has_windows(windows, shape, dim, size, step)
    ):
        return Batched(native.windows.summed(windows, shape, lambda x: x.unfold(dim, size, step)))
    width = step if step >= _LONG_STEP else 1
    if grad.device.type == "cpu" and 0 < step < size <= _MOST_LAYERS * width:
        return Batched(_add_layers(windows, shape, dim, step, width))
    return Batched(aten.unfold_backward(windows, shape, dim, size, step))


def _has_windows(windows: Tensor, shape: list[int], dim: int, size: int, step: int) -> bool:
    """Whether they are all that ``unfold`` makes. The op also takes fewer."""
    if dim >= len(shape) or not 0 < size <= shape[dim]:
        return False
    return windows.shape == (*shape[:dim], (shape[dim] - size) // step + 1, *shape[dim + 1 :], size)


def _add_layers(windows: Tensor, shape: list[int], dim: int, step: int, width: int) -> Tensor:
    """Cut the windows into layers of ``width`` elements, within which they do not overlap."""
    length, count = shape[dim], windows.size(dim)
    steps = windows.new_zeros(*shape[:dim], (length + step - 1) // step, step, *shape[dim + 1 :])
    for index, layer in enumerate(windows.movedim(-1, dim + 1).split(width, dim + 1)):
        shift, offset = divmod(index * width, step)
        steps.narrow(dim, shift, count).narrow(dim + 1, offset, layer.size(dim + 1)).add_(layer)
    return steps.flatten(dim, dim + 1).narrow(dim, 0, length).contiguous()
