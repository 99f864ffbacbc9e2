"""The runner for a GPU machine outlives a crash, keeps its time limit, and reports both."""

from tools.gpu_check import plugin
from tools.gpu_check.parts import run_tests


def run(tmp_path, monkeypatch, source, seconds=60):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_planted.py").write_text(source)
    return run_tests([str(tmp_path), f"--rootdir={tmp_path}"], tmp_path / "part.log", seconds)


def test_the_tests_after_a_crash_still_run(tmp_path, monkeypatch):
    source = """
import os
def test_before(): pass
def test_crash(): os._exit(1)
def test_wrong(): raise ValueError("a planted fault")
def test_after(): pass
"""
    report = run(tmp_path, monkeypatch, source)
    assert not report.is_clean
    assert report.text.startswith("1 crashed, 1 failed, 2 passed")
    assert "crashed: `test_planted.py::test_crash`" in report.text
    assert "ValueError: a planted fault" in report.text


def test_a_part_that_passes_is_clean(tmp_path, monkeypatch):
    assert run(tmp_path, monkeypatch, "def test_right(): pass").is_clean
    assert plugin.read(tmp_path / "part.jsonl") == {"test_planted.py::test_right": ("passed", "")}


def test_a_part_that_runs_out_of_time_is_not_clean(tmp_path, monkeypatch):
    report = run(tmp_path, monkeypatch, "import time\ndef test_slow(): time.sleep(600)", seconds=2)
    assert not report.is_clean
    assert "no time left" in report.text
    assert "crashed" not in report.text
