"""Parsing the command line."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from batchrules.command import UsageError, listings, scripts


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see '{self.prog} --help')\n")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return options.command(options)
    except UsageError as error:
        options.parser.error(str(error))
    except BrokenPipeError:  # As in `batchrules ops | head`. The flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="batchrules", description="Make torch.func.vmap right and fast.")
    commands = parser.add_subparsers(required=True, metavar="{run,explain,ops,info}")

    def add(name: str, command: object, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(command=command, parser=subparser)
        return subparser

    run = add("run", scripts.run, "run a script with the rules installed")
    explain = add("explain", scripts.explain, "run a script, then report what slows its vmaps")
    for subparser in (run, explain):
        subparser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
        subparser.add_argument(
            "--exclude",
            action="append",
            default=[],
            metavar="NAME",
            help="leave this op or family of rules to PyTorch; may be repeated",
        )
        subparser.add_argument(
            "--vmap", action="store_true", help="give the script batchrules.vmap for torch's vmap"
        )
        subparser.add_argument(
            "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
        )
        subparser.add_argument("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    run.add_argument("--strict", action="store_true", help="make a fallback or a loop an error")
    explain.add_argument("--stock", action="store_true", help="do not install the rules")

    ops = add("ops", listings.ops, "show who serves an op: batchrules, PyTorch or the fallback")
    ops.add_argument(
        "pattern", nargs="?", default="", metavar="PATTERN", help="part of a name, or a glob"
    )
    ops.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this module first, for its ops and rules; may be repeated",
    )
    add("info", listings.info, "show versions, and whether the native kernels are in use")
    return parser
