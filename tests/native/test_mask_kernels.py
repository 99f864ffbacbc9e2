"""Moving elements by a mask equals ATen's ``masked_select`` and ``masked_scatter``."""

import pytest
import torch
from torch.func import vmap
from torch.testing import assert_close

import batchrules
from batchrules.native import masks
from tests.native.helpers import kernels_run, leading_dims, on_more_threads, relaid, seeded
from tests.native.helpers import slice_by_slice as by_slices

pytestmark = [
    pytest.mark.usefixtures("every_build"),
    pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str),
]


def problem(rng, dtype):
    size, other = rng.choice([0, 1, 2, 17, 40]), rng.choice([0, 1, 5, 50])
    of_x, of_mask, of_source = leading_dims(rng, 3)
    x, source = (
        relaid(torch.randn(s, dtype=dtype), rng) for s in ([*of_x, size], [*of_source, other])
    )
    mask = (torch.rand(*of_mask, 2 * size) < rng.choice([0, 0.5, 1]))[..., ::2]
    return x, mask, source, torch.broadcast_shapes(of_x, of_mask, of_source)


def test_packing_fills_the_room_and_no_more(dtype):
    for rng in seeded(60):
        x, mask, room, batch = problem(rng, dtype)

        def expected(x, mask, room):
            return torch.cat([x[mask], torch.zeros_like(room)])[: len(room)]

        out = relaid(x.new_empty(*batch, room.size(-1)), rng)
        assert_close(masks.pack(out, x, mask), by_slices(expected, len(batch), x, mask, room))


def test_unpacking_reads_no_more_than_the_source_has(dtype):
    def expected(x, mask, source):
        return x.masked_scatter(mask & (mask.cumsum(0) <= len(source)), source)

    for rng in seeded(60):
        *operands, batch = problem(rng, dtype)
        out = operands[0].new_empty(*batch, operands[0].size(-1))
        assert_close(masks.unpack(out, *operands), by_slices(expected, len(batch), *operands))


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0), (-1, -1)], ids=str)
@pytest.mark.parametrize("shapes", [[(4, 5), (4, 5)], [(4, 5), (5,)], [(5,), (4, 5)], [(), ()]])
def test_the_rules_equal_the_loop(in_dims, shapes, dtype):
    def select(x, mask):
        source = torch.arange(20, dtype=x.dtype)
        return x.masked_select(mask), x.masked_scatter(mask, source), mask.nonzero()

    mask = torch.rand(shapes[1]) < 0.6
    shuffled = [mask.flatten()[torch.randperm(mask.numel())].view_as(mask) for _ in range(9)]
    for x in (values := 9 * torch.randn(9, *shapes[0], dtype=dtype), values.int(), values.long()):
        pairs = zip((x, torch.stack(shuffled)), in_dims, strict=True)
        args = [t[0] if dim is None else t.movedim(0, dim).contiguous() for t, dim in pairs]
        with kernels_run() as names:
            actual = vmap(select, in_dims)(*args)
        assert "unpacked" in names
        assert_close(actual, batchrules.loop(select, in_dims)(*args), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(2**14,), (130, 129), (33, 1, 32, 17)], ids=str)
def test_nonzero_of_many_large_masks(shape, dtype):
    ranks = torch.rand(*shape, 9, dtype=dtype).flatten(0, -2).argsort(0).view(*shape, 9)
    with kernels_run() as names:
        actual = vmap(torch.nonzero, -1)(ranks < 9000)
    assert names == ["packed"]
    assert_close(actual, batchrules.loop(torch.nonzero, -1)(ranks < 9000))


def test_operands_that_do_not_fit_are_refused(dtype):
    x, mask = torch.zeros(2, 3, dtype=dtype), torch.ones(2, 3, dtype=torch.bool)
    for bad in [(x, x.half(), mask), (x, x, x), (x, x[:, :2], mask), (x[:1], x, mask)]:
        with pytest.raises(RuntimeError):
            masks.pack(*bad)
    with pytest.raises(RuntimeError, match="one length"):
        masks.unpack(x[:, :2], x, mask, x)


def test_bits_do_not_depend_on_the_threads(dtype):
    x, mask = torch.randn(37, 9999, dtype=dtype), torch.rand(37, 9999) < 0.5
    on_more_threads(lambda: [masks.pack(x.clone(), x, mask), masks.unpack(x.clone(), x, mask, x)])
