"""The workloads under the loop, stock vmap and batchrules."""

import statistics
from collections.abc import Iterator

import torch

from tools.benchmark.measure import Contender, race
from tools.benchmark.small_jobs import JOBS
from tools.benchmark.table import Row, chosen, megabytes, ratio
from tools.benchmark.workloads import WORKLOADS, Workload

GROWTH = 10


class LoopRaises(Exception):
    """Stock PyTorch cannot run even one slice, as torch 2.11 cannot some Jacobians."""


def contenders_for(job: Workload) -> tuple[dict[str, Contender], str | None]:
    """Those that equal the loop, which runs without the rules; and stock's fault, if any."""
    loop, stock = Contender(job.looped), Contender(job.vmapped)
    ours = Contender(job.vmapped, with_rules=True)
    with loop.turn():
        try:
            expected = job.looped()
        except RuntimeError as error:
            raise LoopRaises from error
    if fault := ours.fault(expected):
        raise AssertionError(f"vmap with batchrules {fault if fault == 'raises' else 'is wrong'}")
    fault = stock.fault(expected)
    return {"loop": loop, **({} if fault else {"stock": stock}), "ours": ours}, fault


def speed(pattern: str) -> Iterator[Row]:
    """Time and peak memory of each workload."""
    gains = []
    for name in chosen(WORKLOADS, pattern):
        try:
            contenders, fault = contenders_for(WORKLOADS[name]())
        except LoopRaises:
            yield {"workload": name, "loop / ours": "raises"}
            continue
        times = race(contenders)
        if not fault:
            gains.append(times["stock"] / times["ours"])
        yield {
            "workload": name,
            "ours, ms": f"{times['ours'] * 1e3:.2f}",
            "loop / ours": ratio(times["loop"] / times["ours"]),
            "stock / ours": fault or ratio(gains[-1]),
            "stock, MB": "" if fault else megabytes(contenders["stock"].peak()),
            "ours, MB": megabytes(contenders["ours"].peak()),
        }
    if len(gains) > 1:
        yield {
            "workload": "geometric mean",
            "stock / ours": ratio(statistics.geometric_mean(gains)),
        }


def small(pattern: str) -> Iterator[Row]:
    """Small jobs that stock batches well already, with the rules and without."""
    for name in chosen(JOBS, pattern):
        run = JOBS[name](torch.func.vmap)
        times = race({"stock": Contender(run), "ours": Contender(run, with_rules=True)})
        yield {
            "job": name,
            "ours, ms": f"{times['ours'] * 1e3:.2f}",
            "stock / ours": ratio(times["stock"] / times["ours"]),
        }


def scaling(pattern: str) -> Iterator[Row]:
    """How time and peak memory grow when each workload's batch is ten times as large."""
    for name in chosen(WORKLOADS, pattern):
        yield {"workload": name, **growth(WORKLOADS[name]())}


def growth(job: Workload, seconds_per_turn: float | None = None) -> Row:
    small, large = (Contender(j.vmapped, with_rules=True) for j in (job, job.repeated(GROWTH)))
    times = race({"small": small, "large": large}, seconds_per_turn)
    return {
        f"time at {GROWTH}x batch": ratio(times["large"] / times["small"]),
        f"memory at {GROWTH}x batch": ratio(large.peak() / max(small.peak(), 1)),
    }
