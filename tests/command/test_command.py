import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import batchrules
from batchrules import native
from batchrules.command.main import main

pytestmark = [pytest.mark.stock, pytest.mark.filterwarnings("ignore:There is a performance drop")]

SCAN = "import torch\ntorch.func.vmap(lambda x: x.cumsum_(0))(torch.ones(2, 3))\n"


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Run the command in this process, in an empty folder. Gives status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    monkeypatch.setattr(sys, "path", ["launcher", *sys.path])

    def run(*argv, **files):
        for name, text in files.items():
            Path(f"{name}.py").write_text(textwrap.dedent(text))
        try:
            status = main(argv)
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_a_script_keeps_its_arguments_imports_and_exit_status(tmp_path):
    (tmp_path / "neighbour.py").write_text(SCAN)
    script = tmp_path / "job.py"
    script.write_text("import sys, neighbour\nprint(__name__, sys.argv[1:])\nsys.exit(7)")
    arguments = ["--strict", "-h", "--", "a b", "-m"]
    done = subprocess.run(
        [sys.executable, "-m", "batchrules", "run", "--strict", script, *arguments],
        env={**os.environ, "PYTHONPATH": str(Path(batchrules.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (7, f"__main__ {arguments}\n"), done.stderr


def test_a_script_is_the_main_module_as_under_python(command, tmp_path):
    job = """
        import pickle, sys
        def f(x: int): ...
        print(__file__, sys.argv[0], pickle.loads(pickle.dumps(f)).__annotations__["x"] is int)
    """
    assert command("run", "job.py", job=job) == (0, f"{tmp_path / 'job.py'} job.py True\n", "")


def test_vmap_gives_a_script_the_vmap_that_regroups(command, monkeypatch):
    for owner in (torch, torch.func):
        monkeypatch.setattr(owner, "vmap", owner.vmap)
    job = """
        import torch
        from torch.func import vmap
        print(vmap(lambda x: x if x > 0 else -x)(torch.tensor([1, -2])).tolist())
    """
    assert command("run", "job.py", job=job)[0] == 1
    assert command("run", "--vmap", "job.py") == (0, "[1, 2]\n", "")
    assert "split into groups" in command("explain", "--vmap", "job.py")[1]
    assert command("explain", "--vmap", "--stock", "job.py")[0] == 2


def test_a_module_runs_too(command):
    job = "import sys; print(__name__, sys.argv[1:])"
    assert command("run", "-m", "some_job", "-x", some_job=job) == (0, "__main__ ['-x']\n", "")


@pytest.mark.parametrize(("job", "last"), [("1 / 0", "ZeroDivisionError"), ("(", "SyntaxError")])
def test_a_failing_script_gets_its_own_traceback_only(command, job, last):
    status, _, errors = command("run", "job.py", job=job)
    assert status == 1
    assert errors.count('File "') == errors.count("job.py") == 1
    assert errors.splitlines()[-1].startswith(last)


def test_strict_and_exclude(command):
    status, _, errors = command("run", "--strict", "--exclude", "scan", "job.py", job=SCAN)
    assert status == 1
    assert "aten::cumsum_" in errors
    assert "batchrules.strict()" in errors


@pytest.mark.parametrize(("flags", "kind"), [([], "served"), (["--stock"], "fallback")])
def test_explain_prints_the_report_even_if_the_script_exits(command, flags, kind):
    status, output, _ = command("explain", *flags, "job.py", job=SCAN + "raise SystemExit(3)")
    assert status == 3
    row = output.strip().splitlines()[1].split()
    assert (row[0], row[1], row[-1]) == ("aten::cumsum_", kind, "job.py:2")


def servers(output):
    return dict(line.split()[:2] for line in output.splitlines())


def test_ops_says_who_serves_each(command):
    status, output, _ = command("ops")
    found = servers(output)
    assert status == 0
    assert found["aten::cumsum_"] == found["aten::gru.input"] == "batchrules"
    assert found["aten::sin"] == found["aten::outer"] == found["aten::normal_"] == "PyTorch"
    assert found["aten::hspmm"] == "fallback"
    assert "aten::sin.out" not in found


def test_ops_takes_part_of_a_name_or_a_glob(command):
    assert "aten::logcumsumexp" in servers(command("ops", "CumSum")[1])
    assert list(servers(command("ops", "torch.ops.aten.cumsum?")[1])) == ["aten::cumsum_"]


def test_ops_imports_a_library_for_its_ops_and_rules(command):
    library = """
        import batchrules, torch
        for name in ("ruled", "bare"):
            torch.library.define(f"listed::{name}", "(Tensor x) -> Tensor")
        registration = batchrules.rule("listed::ruled")(lambda x: x)
    """
    _, output, _ = command("ops", "--import", "listed_library", "listed::", listed_library=library)
    sys.modules.pop("listed_library").registration.remove()
    assert servers(output) == {"listed::bare": "fallback", "listed::ruled": "batchrules"}


def test_info(command):
    status, output, _ = command("info")
    assert status == 0
    assert torch.__version__ in output
    assert native.status() in output


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required"),
        (["walk"], "invalid choice"),
        (["run"], "name the script"),
        (["explain", "absent.py"], "cannot open 'absent.py'"),
        (["run", "."], "is a folder"),
        (["run", "-m", "absent.module"], "no module"),
        (["run", "--fast", "job.py"], "unrecognized"),
        (["run", "--exclude", "scam", "job.py"], "Did you mean 'scan'"),
        (["ops", "cumsun"], "Did you mean 'cumsum'"),
        (["ops", "--import", "absent"], "cannot import"),
    ],
)
def test_a_mistake_gets_one_line_of_help(command, argv, message):
    status, output, errors = command(*argv, job="print('ran')")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
