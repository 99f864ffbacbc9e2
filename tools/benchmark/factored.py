"""``batchrules.factored()`` against a plain backward pass, dense gradients and Opacus."""

import importlib.util
import statistics
from collections.abc import Iterator

import torch

import batchrules
from tools.benchmark.gradients import jobs
from tools.benchmark.gradients.ghost import ghost_clipping
from tools.benchmark.gradients.jobs import JOBS, MODELS, Job, Run
from tools.benchmark.gradients.tasks import Task
from tools.benchmark.measure import Contender, race
from tools.benchmark.table import Row, chosen, megabytes, ratio


def speed(pattern: str) -> Iterator[Row]:
    """Whole jobs under factored(), beside a plain backward pass and stock vmap."""
    gains = []
    for name in chosen(JOBS, pattern):
        task, run = _built(JOBS[name])
        stock, plain = Contender(run, has_one_turn=True), Contender(task.plain)
        ours = _checked(run, like=stock)
        times = race({"ours": ours, "plain": plain, "stock": stock})
        gains.append(times["stock"] / times["ours"])
        yield {
            "job": name,
            "ours, ms": f"{times['ours'] * 1e3:.1f}",
            "ours / plain": ratio(times["ours"] / times["plain"]),
            "stock / ours": ratio(gains[-1]),
            "plain, MB": megabytes(plain.peak()),
            "ours, MB": megabytes(ours.peak()),
            "stock, MB": megabytes(stock.peak()),
        }
    if len(gains) > 1:
        yield {"job": "geometric mean", "stock / ours": ratio(statistics.geometric_mean(gains))}


def every_entry(pattern: str) -> Iterator[Row]:
    """What factored() costs a job that needs every entry, beside the rules without it."""
    for name in chosen(MODELS, pattern):
        _, run = _built(Job(jobs.largest_entries, MODELS[name]))
        dense = Contender(run, with_rules=True)
        yield {"model": name, **_beside(_checked(run, like=dense), dense, "dense")}


def ghost(pattern: str) -> Iterator[Row]:
    """Clipping under factored(), beside Opacus's ghost clipping."""
    if importlib.util.find_spec("opacus") is None:
        raise SystemExit("This table needs Opacus: pip install -r requirements-peers.txt")
    for name in chosen(MODELS, pattern):
        task, run = _built(Job(jobs.clip_outside, MODELS[name]))
        ours, opacus = _factored(run), Contender(ghost_clipping(task))
        with ours.turn():
            expected = _as_one_vector(run)()
        fault = Contender(_as_one_vector(opacus.run)).fault(expected)
        row = {"Opacus / ours": fault} if fault else _beside(ours, opacus, "Opacus")
        yield {"model": name, **row}


def _as_one_vector(run: Run) -> Run:
    """Weight by weight, a gradient that is zero but for rounding would never agree."""
    return lambda: torch.cat([total.flatten() for total in run().values()])


def _built(job: Job) -> tuple[Task, Run]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        task = job.task()
        return task, job.work(task)


def _factored(run: Run) -> Contender:
    return Contender(run, with_rules=True, context=batchrules.factored)


def _checked(run: Run, like: Contender) -> Contender:
    with like.turn():
        expected = like.run()
    ours = _factored(run)
    if fault := ours.fault(expected):
        raise AssertionError(f"factored() {fault if fault == 'raises' else 'is wrong'}")
    return ours


def _beside(ours: Contender, rival: Contender, name: str) -> Row:
    times = race({"ours": ours, name: rival})
    return {
        "ours, ms": f"{times['ours'] * 1e3:.1f}",
        f"{name} / ours": ratio(times[name] / times["ours"]),
        "ours, MB": megabytes(ours.peak()),
        f"{name}, MB": megabytes(rival.peak()),
    }
