"""All that a file of rules imports, the library's own files too. See docs/api.md."""

from batchrules._torch.autograd_graph import forward_mode_enabled
from batchrules._torch.backwards import gradients, with_backward
from batchrules._torch.dispatcher import OpOverload, decompose
from batchrules._torch.functions import apply_flat
from batchrules._torch.layers import peel, without_autocast
from batchrules._torch.support import RELEASE as TORCH_RELEASE
from batchrules._torch.tangents import with_tangent
from batchrules._torch.values import outside_transforms, overwrite, require
from batchrules.authoring import ask, only
from batchrules.authoring.arguments import map_tensors, named_arguments, operands_of
from batchrules.authoring.family import Family
from batchrules.authoring.patterns import (
    broadcast_batch,
    merge_first_dim,
    merged_for_writing,
    per_sample,
)
from batchrules.authoring.refusal import refuse, rehearse
from batchrules.authoring.writing import assign
from batchrules.core.batched import Batched
from batchrules.core.empty_batch import on_stand_in
from batchrules.core.layout import laid_out_like
from batchrules.core.ops import aten, overloads
from batchrules.core.results import map_batched

__all__ = [
    "TORCH_RELEASE",
    "Batched",
    "Family",
    "OpOverload",
    "apply_flat",
    "ask",
    "assign",
    "aten",
    "broadcast_batch",
    "decompose",
    "forward_mode_enabled",
    "gradients",
    "laid_out_like",
    "map_batched",
    "map_tensors",
    "merge_first_dim",
    "merged_for_writing",
    "named_arguments",
    "on_stand_in",
    "only",
    "operands_of",
    "outside_transforms",
    "overloads",
    "overwrite",
    "peel",
    "per_sample",
    "refuse",
    "rehearse",
    "require",
    "with_backward",
    "with_tangent",
    "without_autocast",
]
