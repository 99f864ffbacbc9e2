"""A pytest plugin that keeps a journal, so that a new process can go on after a crash."""

import importlib.util
import json
import sys
import types
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

# The exit status of a run that stopped because its process could no longer use the GPU.
DEVICE_LOST = 75


def read(path: Path) -> dict[str, tuple[str, str]]:
    """The latest state of each test, and its message."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {test: (state, message) for test, state, message in map(json.loads, lines)}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, required=True)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Journal(config.getoption("journal")))
    if importlib.util.find_spec("expecttest") is None:
        # PyTorch's databases of ops and modules import it for a base class that we never use.
        placeholder: Any = types.ModuleType("expecttest")
        placeholder.TestCase, placeholder.ACCEPT = unittest.TestCase, False
        sys.modules["expecttest"] = placeholder


class Journal:
    """A test is "not reached", then "crashed" for as long as it runs, then has its outcome."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def _write(self, test: str, state: str, message: str = "") -> None:
        with self._path.open("a") as file:
            print(json.dumps([test, state, message]), file=file)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        tried = {test for test, (state, _) in read(self._path).items() if state != "not reached"}
        items[:] = [item for item in items if item.nodeid not in tried]
        for item in items:
            self._write(item.nodeid, "not reached")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write(report.nodeid, "failed", _gist(report))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(nodeid, "crashed")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write(report.nodeid, report.outcome, _gist(report) if report.failed else "")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Iterator[None]:
        """After a device-side assert, every later CUDA call of the process fails."""
        result = yield
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                pytest.exit("the GPU is lost to this process", DEVICE_LOST)
        return result


def _gist(report: pytest.TestReport | pytest.CollectReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    message = crash.message if crash else report.longreprtext.rpartition("\n")[2]
    return " ".join(message.split())[:300]
