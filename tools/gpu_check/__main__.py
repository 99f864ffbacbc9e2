"""Run the suite on a GPU, riskiest part first, then the benchmark. Nothing is installed."""

import argparse
import platform
import sys
from pathlib import Path

import torch

from tools.gpu_check.parts import run_benchmark, run_tests

_OP_INFO = "tests/op_info/test_transforms.py"
TESTS = {
    "seed-ops": [
        "tests/rules/sampling/test_grid_sample.py",
        "tests/rules/sampling/test_affine_grid.py",
        "tests/rules/distance/test_pairwise.py",
    ],
    "cuda-kernels": ["tests/rules", "-k", "on_a_gpu or on_cuda"],
    "examples": ["tests/test_every_rule.py"],
    "probes": ["tests/harm/test_every_example.py"],
    "programs": ["tests/programs"],
    "factored": ["tests/factored"],
    "modules": ["tests/models/test_module_db.py"],
    "op-info": [f"{_OP_INFO}::test_vmap"],
    "op-info-gradients": [f"{_OP_INFO}::test_vmapvjp"],
}
PARTS = [*TESTS, "benchmark"]


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--minutes", type=float, default=9, help="the limit for each part")
    parser.add_argument("--out", type=Path, default=Path("build/gpu_check"))
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device cpu rehearses without one")

    card = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    setting = f"torch {torch.__version__}, Python {platform.python_version()}, on {card}"
    device, seconds, is_clean = f"--device={options.device}", 60 * options.minutes, True
    options.out.mkdir(parents=True, exist_ok=True)
    for part in options.parts or PARTS:
        log = options.out.resolve() / f"{part}.log"
        log.unlink(missing_ok=True)
        if part == "benchmark":
            report = run_benchmark([device, "--threads=1"], log, seconds)
        elif part == "cuda-kernels":  # These put each tensor where its kernel wants it.
            report = run_tests(TESTS[part], log, seconds)
        else:
            report = run_tests([*TESTS[part], device], log, seconds)
        text = f"## {part}\n\n{setting}\n\n{report.text}\n"
        log.with_suffix(".md").write_text(text)
        print(text, flush=True)
        is_clean &= report.is_clean
    return 0 if is_clean else 1


if __name__ == "__main__":
    sys.exit(main())
