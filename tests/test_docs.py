"""The demo runs, and so does every Python block of the docs: a page's blocks in order."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import batchrules
from batchrules import authoring, testing
from batchrules.core import registry

pytestmark = pytest.mark.stock
ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    """The page with all but its Python blanked out, so that line numbers stay."""
    parts = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```)", page.read_text())
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))


@pytest.fixture
def without_leftover_rules():
    registry.load_families()
    before = set(registry.declarations())
    yield
    registry.remove(set(registry.declarations()) - before)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_blocks(page).strip()], ids=lambda page: page.name
)
def test_code_blocks_run(page, without_leftover_rules, monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(compile(python_blocks(page), str(page), "exec"), {"__name__": page.stem})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    names = {*batchrules.__all__, *testing.__all__, *authoring.__all__, *authoring.ask.__all__}
    members = (name for kind in (authoring.Batched, authoring.Family) for name in dir(kind))
    names |= {name for name in members if not name.startswith("_")}
    spans = re.findall(r"`([\w.]+)[`(]", (ROOT / "docs" / "api.md").read_text())
    assert names - {part for span in spans for part in span.split(".")} == set()


def test_demo(capsys):
    try:
        runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    finally:
        torch.set_default_dtype(torch.float32)
    rows = capsys.readouterr().out.splitlines()[-3:]
    assert [row[40:].split()[0] for row in rows] == ["equal"] * 3
    assert all(row.endswith("x") == (row.split()[1] == "equal") for row in rows)
