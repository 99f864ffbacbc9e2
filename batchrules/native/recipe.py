"""What the C++ kernels are built from, and how. ``setup.py`` reads this without torch."""

import hashlib
from pathlib import Path

DIRECTORY = Path(__file__).resolve().parent / "cpp"
PLUMBING = DIRECTORY / "plumbing"

# The kernels say themselves where to fuse a multiply and an add: some must round as ATen does.
FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
]

# One library is built for each, the fastest first. Only x86-64 has more than the baseline.
INSTRUCTION_SETS = {
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
    "avx2": ["-mavx2", "-mfma"],
    "baseline": [],
}


def sources(directory: Path = DIRECTORY) -> list[Path]:
    return sorted([*directory.glob("*.cpp"), *directory.glob("*.h")])


def source_digest(directory: Path = DIRECTORY) -> int:
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources(directory))).digest()
    return int.from_bytes(digest[:8], "big")
