import pytest
import torch
from torch.func import vmap

from tests.helpers import rand

COPIES = [torch.Tensor.float, torch.clone, torch.zeros_like]


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize(
    ("layout", "shape"),
    [(torch.channels_last, (2, 3, 4, 5)), (torch.channels_last_3d, (2, 3, 4, 5, 2))],
)
def test_each_slice_is_channels_last(copy, layout, shape):
    xs = rand(*shape, 3)
    ys = vmap(lambda x: copy(x, memory_format=layout), -1)(xs)
    for x, y in zip(xs.unbind(-1), ys, strict=True):
        torch.testing.assert_close(y, copy(x, memory_format=layout), check_stride=True)


@pytest.mark.parametrize("copy", COPIES)
def test_the_batch_does_not_count_towards_the_rank(copy):
    with pytest.raises(RuntimeError, match="rank 4"):
        vmap(lambda x: copy(x, memory_format=torch.channels_last))(rand(2, 3, 4, 5))
