"""``ops`` and ``info``."""

from __future__ import annotations

import argparse
import collections
import fnmatch
import importlib
import importlib.metadata
import os
import platform
import sys

import torch

from batchrules import native
from batchrules._torch import dispatcher, support
from batchrules._torch.dispatcher import OpOverload
from batchrules.command import UsageError
from batchrules.core import dispatch, registry
from batchrules.core.ops import short_name, suggest
from batchrules.core.registry import Entry
from batchrules.core.signature import signature
from batchrules.native import plumbing


def ops(options: argparse.Namespace) -> int:
    sys.path.insert(0, os.getcwd())
    for module in options.modules:
        try:
            importlib.import_module(module)
        except (ImportError, TypeError, ValueError) as error:
            raise UsageError(f"cannot import {module!r}: {error}") from None
    entries = collections.defaultdict(list)
    with dispatch.installed():
        for entry in dispatch.active_entries():
            entries[entry.op].append(entry)
    found = [op for op in _matching(options.pattern) if op in entries or signature(op).is_batchable]
    if not found:
        raise UsageError(f"no op matches {options.pattern!r}.{suggest(options.pattern)}")
    width = max(len(op.name()) for op in found)
    for op in found:
        print(f"{op.name():{width}}  {_server(op, entries[op])}")
    return 0


def _matching(pattern: str) -> list[OpOverload]:
    short = short_name(pattern).lower()
    glob = short if any(c in short for c in "*?[") else f"*{short}*"
    names = sorted(dispatcher.all_op_names())
    chosen = (name for name in names if fnmatch.fnmatchcase(short_name(name).lower(), glob))
    return [dispatcher.op_named(name) for name in chosen if dispatcher.is_defined(name)]


def _server(op: OpOverload, entries: list[Entry]) -> str:
    if entries:
        sources = (f"{e.kind} in {e.family}" if e.family else f"{e.kind} {e.name}" for e in entries)
        return f"batchrules  {', '.join(dict.fromkeys(sources))}"
    earlier_keys = dispatcher.REWRITE_KEY, dispatcher.AHEAD_OF_RULES_KEY
    is_served_early = any(dispatcher.has_kernel(op, key) for key in earlier_keys)
    return "PyTorch" if is_served_early or dispatcher.has_batching_kernel(op) else "fallback"


def info(options: argparse.Namespace) -> int:
    registry.load_families()
    served = {entry.op for entry in registry.entries()}
    newest = ".".join(map(str, support.NEWEST_TESTED))
    untested = (
        f" (untested: newer than {newest})" if support.RELEASE > support.NEWEST_TESTED else ""
    )
    facts = {
        "batchrules": _version(),
        "torch": torch.__version__ + untested,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "native kernels": native.status(),
        "plumbing": plumbing.status(),
        "ops served": len(served),
        "families": ", ".join(registry.families()),
    }
    for name, fact in facts.items():
        print(f"{name:14}  {fact}")
    return 0


def _version() -> str:
    try:
        return importlib.metadata.version("batchrules")
    except importlib.metadata.PackageNotFoundError:
        return "not installed; running from a source tree"
