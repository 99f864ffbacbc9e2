"""Batching rules that make ``torch.func.vmap`` right and fast."""

from batchrules import authoring, testing
from batchrules.authoring.cpp_rules import load_cpp
from batchrules.core.batched import Batched
from batchrules.core.dispatch import install, installed, uninstall
from batchrules.core.registry import rewrite, rule
from batchrules.diagnosis.recorder import explain
from batchrules.diagnosis.strict import strict
from batchrules.factored.scope import factored
from batchrules.programs.mapping import vmap
from batchrules.programs.plain_loop import LoopWarning
from batchrules.programs.sequential import sequential
from batchrules.testing.checks import check
from batchrules.testing.reference import loop

__all__ = [
    "Batched",
    "LoopWarning",
    "authoring",
    "check",
    "explain",
    "factored",
    "install",
    "installed",
    "load_cpp",
    "loop",
    "rewrite",
    "rule",
    "sequential",
    "strict",
    "testing",
    "uninstall",
    "vmap",
]
