"""What a factored tensor can do without going dense.

Each function takes an op's arguments, with a ``View`` for each tensor that is still factored. It
returns views or ordinary tensors, or raises ``Unfit``. Composite ops arrive in parts, and under
vmap with the batch dim in place, so these few serve many spellings.
"""

from batchrules.factored.ops import entrywise, joining, products, reductions  # noqa: F401
from batchrules.factored.ops.table import FUNCTIONS
from batchrules.factored.ops.writes import WRITES, write

__all__ = ["FUNCTIONS", "WRITES", "write"]
