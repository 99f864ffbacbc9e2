"""One of the two processes that test_two_processes.py starts. Saves what it saw to a folder."""

import collections
import importlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.func import grad, jvp, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import batchrules
from batchrules.testing import check_rule

SAMPLES = torch.arange(2 * 3 * 4 * 2, dtype=torch.float64).view(2, 3, 4, 2)  # By rank, then slice.


def collectives_in_vmap(rank):
    """The Python API's results, with the batch along another dim on each rank."""
    functional = importlib.import_module("torch.distributed._functional_collectives")
    group = dist.group.WORLD

    def communicate(x):
        return {
            "all_reduce": functional.all_reduce(x, "sum", group),
            "all_gather": functional.all_gather_tensor(x.contiguous(), 1, group),
            "reduce_scatter": functional.reduce_scatter_tensor(x, "sum", 0, group),
        }

    x = SAMPLES[rank].clone().requires_grad_()
    with torch.profiler.profile() as profile:
        results = vmap(communicate, 2 * rank)(x.movedim(0, 2 * rank).contiguous())
    sent = collections.Counter(e.name for e in profile.events() if e.name.startswith("c10d::"))

    def loss(x):
        rows = functional.all_to_all_single(x, [1, 1] if rank == 0 else [3, 3], [1, 3], group)
        return sum(y.sin().sum() * (rank + 1) for y in (*communicate(x).values(), rows))

    slices = [each.requires_grad_() for each in SAMPLES[rank].clone().unbind()]
    by_autograd = torch.stack([torch.autograd.grad(loss(each), each)[0] for each in slices])
    gradients = vmap(grad(loss))(x.detach()), *torch.autograd.grad(vmap(loss)(x).sum(), x)
    assert_close(gradients, (by_autograd, by_autograd))
    assert_close(vmap(lambda x: jvp(communicate, (x * x,), (x,))[1])(x.detach()), results)
    return tree_map(torch.Tensor.detach, results), dict(sent)


def check_every_rule(rank):
    from tools import rule_examples

    importlib.import_module("tools.rule_examples.collectives.calls")
    for example in rule_examples._examples:
        call = example.call(rule_examples.SMALL)
        check_rule(call.function, *tree_map(lambda x: x * (rank + 1) + rank, call.args))
    return len(rule_examples._examples)


if __name__ == "__main__":
    from examples import dp_sgd

    batchrules.install()
    assert "torch.distributed._functional_collectives" not in sys.modules
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    with batchrules.strict():
        seen = {
            "collectives": collectives_in_vmap(rank),
            "examples checked": check_every_rule(rank),
            "model": dp_sgd.train(steps=3).state_dict(),
        }
    torch.save(seen, Path(sys.argv[1]) / f"{rank}.pt")
    dist.barrier()  # A gloo thread that frees our last tensor while Python exits would abort it.
    dist.destroy_process_group()
