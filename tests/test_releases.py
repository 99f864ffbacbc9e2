"""Every place that names the supported releases names the same ones."""

import re
from pathlib import Path

import pytest
import tomllib

from batchrules._torch.support import NEWEST_TESTED

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
JOBS = re.findall(
    r'torch: "2\.(\d+)\.\d+", python: "(3\.\d+)"', (ROOT / ".github/workflows/test.yml").read_text()
)
MINORS = [int(minor) for minor, _ in JOBS]
PYTHONS = sorted({python for _, python in JOBS})


def test_the_workflow_runs_every_release_up_to_the_newest_tested():
    assert list(range(MINORS[0], MINORS[-1] + 1)) == MINORS
    assert (2, MINORS[-1]) == NEWEST_TESTED


def test_the_metadata_names_the_workflows_range():
    oldest = f"torch>=2.{MINORS[0]}"
    assert PROJECT["dependencies"] == [oldest]
    assert PROJECT["optional-dependencies"]["supported"] == [f"{oldest},<2.{MINORS[-1] + 1}"]
    assert PROJECT["requires-python"] == f">={PYTHONS[0]}"
    assert re.findall(r"Python :: ([\d.]+)", " ".join(PROJECT["classifiers"])) == PYTHONS


@pytest.mark.parametrize("page", ["README.md", "docs/installing.md"])
def test_the_docs_name_the_workflows_range(page):
    text = " ".join((ROOT / page).read_text().split())
    assert f"torch 2.{MINORS[0]} to 2.{MINORS[-1]}, on Python {' and '.join(PYTHONS)}" in text
