"""The copy in ``reshape`` and ``contiguous``, of patches and other tiles that lie apart.

ATen's CPU kernel sets up a loop for each matrix of the last two dims, which outweighs a small one.
"""

from typing import Any

import torch

from batchrules import native
from batchrules.authoring import Batched, Family, aten, only
from batchrules.rules.sizes import WORTH_PYTHON

family = Family("copies")

# ``python -m tools.benchmark --picks copy`` is the sweep behind these.
_LONGEST_RUN, _LARGEST_TILE = 12, 64


@family.rule(
    aten.clone,
    replaces="is several times slower for small tiles on the CPU",
    when=native.BUILT
    & only.equal("memory_format", torch.contiguous_format)
    & only.large(WORTH_PYTHON)
    & only.cpu("self")
    & only.strided("self"),
)
def copy_of_tiles(x: Batched, *, memory_format: torch.memory_format) -> Any:
    if not native.serves_directly(x.value):
        return NotImplemented
    whole = x.move()
    tiles = native.layout.merged(whole)
    if tiles.dim() < 3 or tiles.size(-1) > _LONGEST_RUN or tiles.shape[-2:].numel() > _LARGEST_TILE:
        return NotImplemented
    return Batched(native.layout.by_blocks(tiles).view(whole.shape))
