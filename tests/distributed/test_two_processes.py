"""Two gloo processes on loopback, started once by torchrun, against sums done in this one."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

from examples import dp_sgd
from tests.distributed.worker import SAMPLES
from tools.rule_examples.collectives.calls import LOOPBACK


def run_workers(folder):
    torchrun = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    done = subprocess.run(
        [sys.executable, "-m", *torchrun.split(), "-m", "tests.distributed.worker", folder],
        cwd=Path(__file__).parents[2],
        env={**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stderr
    assert "unwaited" not in done.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def dp_sgd_by_loop(steps):
    torch.manual_seed(0)
    model = dp_sgd.Classifier()
    for _ in range(steps):
        total = 0
        for sequence, label in zip(*dp_sgd.next_batch(), strict=True):
            loss = F.cross_entropy(model(sequence), label)
            gradient = parameters_to_vector(torch.autograd.grad(loss, model.parameters()))
            total += gradient / max(1, gradient.norm() / dp_sgd.CLIP)
        total += dp_sgd.NOISE * dp_sgd.CLIP * torch.randn_like(total)
        step = dp_sgd.LEARNING_RATE * total / dp_sgd.BATCH
        vector_to_parameters(parameters_to_vector(model.parameters()) - step, model.parameters())
    return model.state_dict()


def test_collectives_and_dp_sgd_equal_one_process(tmp_path):
    alone = dp_sgd.train(steps=3).state_dict()
    assert_close(alone, dp_sgd_by_loop(steps=3))
    total = SAMPLES.sum(0)
    for rank, seen in enumerate(run_workers(tmp_path)):
        results, sent = seen["collectives"]
        assert_close(results["all_reduce"], total)
        assert_close(results["all_gather"], torch.cat(tuple(SAMPLES), 2))
        assert_close(results["reduce_scatter"], total.chunk(2, 1)[rank])
        assert list(sent.values()) == [1, 1, 1], sent
        assert seen["examples checked"] > 10
        assert_close(seen["model"], alone)
