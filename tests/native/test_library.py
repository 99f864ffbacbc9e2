"""Choosing a build, and doing without one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import batchrules
from batchrules import native
from batchrules.native import library, recipe
from tests.helpers import rand
from tests.native.helpers import kernels_run


@pytest.fixture
def fresh_start():
    """Make the next call look for the kernels again."""
    library.best.cache_clear()
    yield
    library.best.cache_clear()


def assert_python_rules_serve(reason):
    assert native.status().startswith("Python rules") and reason in native.status()
    with kernels_run() as names:
        batchrules.check(torch.cdist, rand(2, 9, 4), rand(2, 10, 4))
    assert not names


def test_the_build_in_use_is_the_fastest_that_the_cpu_runs():
    assert native.status() == f"C++ ({library.instruction_sets()[0]})"


@pytest.mark.parametrize(
    ("capability", "expected"),
    [("AVX512", "avx512"), ("AVX2", "avx2"), ("DEFAULT", "baseline"), ("SVE256", "baseline")],
)
def test_no_instruction_set_is_beyond_atens(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert library.instruction_sets()[0] == expected


def test_a_slower_build_stands_in_for_a_missing_one(fresh_start, monkeypatch, tmp_path):
    (tmp_path / "baseline.abi3.so").symlink_to(library.directory() / "baseline.abi3.so")
    monkeypatch.setenv(library.DIRECTORY, str(tmp_path))
    assert native.status() == "C++ (baseline)"


def test_the_environment_turns_the_kernels_off(fresh_start, monkeypatch):
    monkeypatch.setenv("BATCHRULES_NATIVE", "0")
    assert_python_rules_serve("BATCHRULES_NATIVE")
    with pytest.raises(RuntimeError, match="cannot run batchrules::pdist: BATCHRULES_NATIVE"):
        torch.ops.batchrules.pdist(rand(3, 2), 2.0)


def test_a_missing_build(fresh_start, monkeypatch, tmp_path):
    monkeypatch.setenv(library.DIRECTORY, str(tmp_path))
    assert_python_rules_serve("not built")


def test_a_file_that_is_no_library(fresh_start, monkeypatch, tmp_path):
    (tmp_path / "baseline.abi3.so").write_text("not a library")
    monkeypatch.setenv(library.DIRECTORY, str(tmp_path))
    assert_python_rules_serve("do not load")


def test_a_build_of_other_sources(fresh_start, monkeypatch):
    sources = recipe.sources()
    monkeypatch.setattr(recipe, "sources", lambda _: sources[1:])
    assert_python_rules_serve("other sources")


def test_compiled_graphs_are_cached_by_whether_there_are_kernels():
    def cache_tag():
        batchrules.uninstall()
        batchrules.install()
        return torch.compiler.config.cache_key_tag

    with native.disabled():
        without = cache_tag()
    assert cache_tag() != without


def test_the_build_succeeds_without_a_compiler(monkeypatch, tmp_path):
    for variable in ("CC", "CXX"):
        monkeypatch.setenv(variable, str(tmp_path / "absent"))
    command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    assert not list(tmp_path.rglob("*.so"))
