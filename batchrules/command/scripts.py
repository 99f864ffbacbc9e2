"""``run`` and ``explain``: running a script as ``python`` would."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.util
import os
import runpy
import sys
import types
from pathlib import Path

import torch

import batchrules
from batchrules.command import UsageError


def run(options: argparse.Namespace) -> int:
    target = _prepare(options)
    _install(options)
    return _execute(target, options.is_module, strict=options.strict)


def explain(options: argparse.Namespace) -> int:
    target = _prepare(options)
    if options.stock and options.vmap:
        raise UsageError("--vmap needs the rules, so it does not go with --stock")
    if not options.stock:
        _install(options)
    importlib.import_module("torch._dynamo")  # So that explain can turn compiling off.
    with batchrules.explain() as report:
        try:
            return _execute(target, options.is_module)
        finally:
            print(f"\n{report}")


def _install(options: argparse.Namespace) -> None:
    try:
        batchrules.install(options.exclude)
    except ValueError as error:
        raise UsageError(error) from None
    if options.vmap:
        torch.vmap = torch.func.vmap = batchrules.vmap


def _prepare(options: argparse.Namespace) -> str:
    """Check what is to be run, and give it the ``argv`` and import path that it expects."""
    argv = options.argv[1:] if options.argv[:1] == ["--"] else options.argv
    if not argv:
        raise UsageError("name the script to run")
    target = argv[0]
    sys.argv = list(argv)
    if options.is_module:
        sys.path[0] = os.getcwd()
        if not _is_importable(target):
            raise UsageError(f"there is no module {target!r}")
        return target
    if os.path.isdir(target):
        raise UsageError(f"{target!r} is a folder: name a script, or a package after -m")
    if not os.access(target, os.R_OK):
        raise UsageError(f"cannot open {target!r}")
    sys.path[0] = os.path.dirname(os.path.realpath(target))
    return target


def _is_importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def _execute(target: str, is_module: bool, strict: bool = False) -> int:
    """The exit status. A script's own ``SystemExit`` passes through."""
    try:
        with batchrules.strict() if strict else contextlib.nullcontext():
            if is_module:
                runpy.run_module(target, run_name="__main__", alter_sys=True)
            else:
                _run_as_main(os.path.abspath(target))
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 1
    return 0


def _run_as_main(path: str) -> None:
    """``runpy`` would change ``sys.argv[0]``, and drop the module while its threads still run."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
