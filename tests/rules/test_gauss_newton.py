import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "gauss_newton.py"


def test_the_example_recovers_its_warps(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert errors[-1] < 1e-5 < 1e-2 < errors[0]
