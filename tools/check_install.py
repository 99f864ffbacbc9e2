"""Install the committed tree in each way that a user might, and run the demo on each install.

A wheel, an sdist and a git+file:// URL are each tried with and without a C++ compiler, in a new
virtual environment outside the checkout. It gets torch once, and batchrules anew for each way.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NO_COMPILER = {"CC": "no-such-compiler", "CXX": "no-such-compiler"}
HEADERS_SHIPPED = (
    "from batchrules.authoring.cpp_rules import _INCLUDE as folder; import sys; "
    "sys.exit([name for name in sys.argv[1:] if not (folder / name).is_file()] or None)"
)


class Sandbox:
    """A folder that holds a clone, an environment with torch, and a copy of the demo."""

    def __init__(self, folder: Path, torch: str) -> None:
        self.folder, self.clone, self.bin = folder, folder / "clone", folder / "venv" / "bin"
        self.run("git", "clone", "-q", ROOT, self.clone)
        self.demo = shutil.copy(self.clone / "examples" / "demo.py", folder)
        venv.create(self.bin.parent, with_pip=True)
        self.pip("install", f"torch=={torch}", "build")

    def run(self, *command: object, env: dict[str, str] | None = None) -> str:
        clean = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "BATCHRULES"))}
        words = list(map(str, command))
        done = subprocess.run(
            words, cwd=self.folder, env=clean | (env or {}), capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"failed: {' '.join(words)}\n{done.stdout}{done.stderr}")
        return done.stdout

    def pip(self, *arguments: object, env: dict[str, str] | None = None) -> None:
        self.run(self.bin / "pip", *arguments, env=env)

    def build(self) -> tuple[Path, Path]:
        """The wheel, which is built from the sdist, and the sdist."""
        dist = self.folder / "dist"
        self.run(self.bin / "python", "-m", "build", "--outdir", dist, self.clone)
        return next(dist.glob("*.whl")), next(dist.glob("*.tar.gz"))

    def try_out(self, requirement: object, env: dict[str, str]) -> str:
        """Install, run the demo and uninstall. Returns what ``info`` says of the kernels."""
        # A cached wheel would hide the build.
        self.pip("install", "--no-cache-dir", requirement, env=env)
        self.run(self.bin / "python", self.demo, env=env)
        include = self.clone / "batchrules" / "native" / "include"
        headers = [path.relative_to(include) for path in include.rglob("*.h")]
        self.run(self.bin / "python", "-c", HEADERS_SHIPPED, *headers)
        info = self.run(self.bin / "batchrules", "info", env=env).splitlines()
        self.pip("uninstall", "-y", "batchrules")
        label = "native kernels"
        return next(line.removeprefix(label).strip() for line in info if line.startswith(label))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", required=True, help="the release of torch to install")
    with tempfile.TemporaryDirectory(prefix="batchrules-") as folder:
        sandbox = Sandbox(Path(folder), parser.parse_args().torch)
        wheel, sdist = sandbox.build()
        ways = {"wheel": wheel, "sdist": sdist, "git URL": f"git+{sandbox.clone.as_uri()}"}
        for way, requirement in ways.items():
            for compiler, env in (("with", {}), ("without", NO_COMPILER)):
                kernels = sandbox.try_out(requirement, env)
                print(f"{way:7}  {compiler:7} a compiler  the demo ran on {kernels}", flush=True)
                if kernels.startswith("C++") != (way == "wheel" or not env):
                    sys.exit("failed: the kernels must be in use exactly if they could be built")


if __name__ == "__main__":
    main()
