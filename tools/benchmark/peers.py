"""Other ways to get the same results: torch.compile of stock vmap, JAX and Opacus.

JAX and Opacus are optional; requirements-peers.txt pins them.
"""

import contextlib
import copy
import importlib.util
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from batchrules._torch import compile_caches
from tools.benchmark.jobs import contenders_for
from tools.benchmark.measure import Contender, Settings, race, settings
from tools.benchmark.table import Row, chosen, ratio
from tools.benchmark.workloads import WORKLOADS, Workload

Run = Callable[[], Any]

_SECONDS_TO_COMPILE = 45

# Summed over the batch, where the workloads' losses are of one sample.
_OPACUS_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cnn_group_norm": lambda out, y: F.cross_entropy(out, y, reduction="sum"),
    "lstm": lambda out, y: F.cross_entropy(out, y, reduction="sum"),
    "gru": lambda out, y: F.cross_entropy(out, y, reduction="sum"),
    "transformer_encoder": lambda out, y: (out - y).square().mean((0, 2)).sum(),
}


def peers(pattern: str) -> Iterator[Row]:
    """Each peer's time over ours. Compiling is not counted."""
    for name in chosen(WORKLOADS, pattern):
        # A compile that fails can leave PyTorch's state broken, so each gets its own process.
        try:
            with _pinned_process() as worker:
                row = worker.submit(_row, name, compiles=True).result()
        except _CompileFailed as failure:
            with _pinned_process() as worker:
                row = worker.submit(_row, name, compiles=False).result()
            row["torch.compile / ours"] = str(failure)
        yield row


def jax(pattern: str) -> Iterator[Row]:
    """JAX's time over ours, with no other peer. Compiling is not counted."""
    if importlib.util.find_spec("jax") is None:
        raise SystemExit("This table needs JAX: pip install -r requirements-peers.txt")
    with _pinned_process() as worker:
        for name in chosen(worker.submit(_jax_names).result(), pattern):
            yield worker.submit(_jax_row, name).result()


@contextlib.contextmanager
def _pinned_process() -> Iterator[ProcessPoolExecutor]:
    """A process with one core for each of torch's threads. JAX uses all the cores that it finds."""
    if not hasattr(os, "sched_setaffinity"):
        raise SystemExit("Peers are compared on the same cores, which needs Linux.")
    cores, threads = os.sched_getaffinity(0), torch.get_num_threads()
    spawn = multiprocessing.get_context("spawn")
    state = settings, threads, torch.get_default_device()
    os.sched_setaffinity(0, sorted(cores)[-threads:])  # It inherits this, before any pool starts.
    try:
        with ProcessPoolExecutor(1, spawn, _adopt, state) as worker:
            yield worker
    finally:
        os.sched_setaffinity(0, cores)


def _adopt(given: Settings, threads: int, device: torch.device) -> None:
    vars(settings).update(vars(given))
    torch.set_num_threads(threads)
    if device.type != "cpu":
        torch.set_default_device(device)


def _row(name: str, compiles: bool) -> Row:
    job = WORKLOADS[name]()
    ours = contenders_for(job)[0]["ours"]
    with ours.turn():
        expected = ours.run()
    runs = {
        "torch.compile": _compiled(job) if compiles else None,
        "JAX": _jax(name, job),
        "Opacus": _opacus(name, job),
    }
    rivals = {peer: Contender(run) for peer, run in runs.items() if run}
    faults = {peer: _fault_in_time(rival, expected) for peer, rival in rivals.items()}
    if fault := faults.get("torch.compile"):
        raise _CompileFailed(fault)
    with _compiled_graphs_kept():
        times = race({"ours": ours} | {p: r for p, r in rivals.items() if not faults[p]})
    cells = {p: faults[p] or ratio(times[p] / times["ours"]) for p in rivals}
    return {"workload": name} | {f"{peer} / ours": cells.get(peer, "") for peer in runs}


def _jax_names() -> list[str]:
    from tools.benchmark import jax_workloads

    return list(jax_workloads.PER_SAMPLE)


def _jax_row(name: str) -> Row:
    job = WORKLOADS[name]()
    ours, run = contenders_for(job)[0]["ours"], _jax(name, job)
    assert run is not None
    with ours.turn():
        expected = ours.run()
    if fault := Contender(run).fault(expected):
        return {"workload": name, "JAX / ours": fault}
    times = race({"ours": ours, "JAX": Contender(run)})
    return {
        "workload": name,
        **{f"{who}, ms": f"{seconds * 1e3:.2f}" for who, seconds in times.items()},
        "JAX / ours": ratio(times["JAX"] / times["ours"]),
    }


class _CompileFailed(Exception):
    pass


class _TimeIsUp(BaseException):
    """Not an ``Exception``, which a compiler would catch."""


def _fault_in_time(rival: Contender, expected: Any) -> str | None:
    """torch.compile unrolls each of stock's loops over the batch, which can take very long."""

    def give_up(*_: Any) -> None:
        raise _TimeIsUp

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_SECONDS_TO_COMPILE)
    try:
        return rival.fault(expected)
    except _TimeIsUp:
        return "timed out"
    finally:
        signal.alarm(0)


def _compiled(job: Workload) -> Run:
    compiled = torch.compile(torch.func.vmap(job.fn, job.in_dims))
    return lambda: compiled(*job.args)


@contextlib.contextmanager
def _compiled_graphs_kept() -> Iterator[None]:
    """Installing drops compiled graphs. This one is of stock vmap, and only ever runs as such."""
    with mock.patch.object(compile_caches, "invalidate"):
        yield


def _jax(name: str, job: Workload) -> Run | None:
    if importlib.util.find_spec("jax") is None:
        return None
    from tools.benchmark import jax_workloads

    return jax_workloads.jitted(name, job)


def _opacus(name: str, job: Workload) -> Run | None:
    if name not in _OPACUS_LOSSES or importlib.util.find_spec("opacus") is None:
        return None
    from opacus import GradSampleModule

    model = copy.deepcopy(job.model)
    params, x, target = job.args
    batch_first = not isinstance(model, nn.TransformerEncoderLayer)
    if not batch_first:  # With the batch first, Opacus's attention gives other values.
        model.self_attn.batch_first = False
        x, target = (tensor.transpose(0, 1).contiguous() for tensor in (x, target))
    model = _with_opacus_layers(model)
    wrapped = GradSampleModule(model, batch_first=batch_first, loss_reduction="sum", strict=False)

    def run() -> dict[str, Tensor]:
        wrapped.zero_grad(set_to_none=True)
        _OPACUS_LOSSES[name](wrapped(x), target).backward()
        found = {key: p.grad_sample for key, p in model.named_parameters(remove_duplicate=False)}
        for kind in ("weight", "bias"):  # Opacus's attention keeps its three projections apart.
            if f"self_attn.in_proj_{kind}" in params:
                parts = [found[f"self_attn.{role}linear.{kind}"] for role in "qkv"]
                found[f"self_attn.in_proj_{kind}"] = torch.cat(parts, 1)
        return {key: found[key] for key in params}

    return run


def _with_opacus_layers(model: nn.Module) -> nn.Module:
    """Opacus has recurrent and attention layers of its own, to use in the place of PyTorch's."""
    from opacus.layers import DPGRU, DPLSTM
    from opacus.validators import ModuleValidator

    rnn = getattr(model, "rnn", None)
    if rnn is not None:
        kind = DPLSTM if isinstance(rnn, nn.LSTM) else DPGRU
        model.rnn = kind(rnn.input_size, rnn.hidden_size, batch_first=True)
        model.rnn.load_state_dict(rnn.state_dict())
    return ModuleValidator.fix(model)
