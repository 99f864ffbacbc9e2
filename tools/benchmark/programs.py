"""What ``batchrules.vmap`` costs: beside ``torch.func.vmap``, and beside the loop."""

import functools
from collections.abc import Iterator

import torch
from torch.func import functional_call, grad

import batchrules
from tools.benchmark.measure import Contender, race
from tools.benchmark.small_jobs import JOBS
from tools.benchmark.table import Row, chosen, ratio
from tools.benchmark.workloads import WORKLOADS, Workload

SLICES = 64


def unsplit(pattern: str) -> Iterator[Row]:
    """batchrules.vmap beside torch.func.vmap, both with the rules, where nothing splits."""
    for name in chosen([*WORKLOADS, *JOBS], pattern):
        sides = {}
        for side, vmap in (("torch", torch.func.vmap), ("ours", batchrules.vmap)):
            torch.manual_seed(0)
            run = JOBS[name](vmap) if name in JOBS else _bound(WORKLOADS[name](), vmap)
            sides[side] = Contender(run, with_rules=True)
        with sides["torch"].turn():
            expected = sides["torch"].run()
        assert expected is None or not sides["ours"].fault(expected)
        times = race(sides)
        yield {
            "job": name,
            "torch.func.vmap, ms": f"{times['torch'] * 1e3:.2f}",
            "batchrules.vmap / that": ratio(times["ours"] / times["torch"]),
        }


def splits(pattern: str) -> Iterator[Row]:
    """batchrules.vmap where the slices disagree."""
    for name in chosen(PROGRAMS, pattern):
        torch.manual_seed(0)
        job, uniform = PROGRAMS[name]()
        sides = {
            "loop": Contender(job.looped),
            "ours": Contender(_bound(job, batchrules.vmap), with_rules=True),
            "uniform": Contender(_bound(uniform, batchrules.vmap), with_rules=True),
        }
        with sides["ours"].turn():
            found = sides["ours"].run()
        torch.testing.assert_close(found, job.looped(), rtol=1e-3, atol=1e-4)
        times = race(sides)
        yield {
            "program": name,
            "runs": str(_count_runs(job)),
            "ours, ms": f"{times['ours'] * 1e3:.2f}",
            "loop / ours": ratio(times["loop"] / times["ours"]),
            "ours / a batch that agrees": ratio(times["ours"] / times["uniform"]),
        }


def _bound(job, vmap):
    return functools.partial(job.vmapped, vmap)


def _count_runs(job):
    calls = []
    counted = Workload(lambda *args: calls.append(None) or job.fn(*args), job.args, job.in_dims)
    with batchrules.installed():
        counted.vmapped(batchrules.vmap)
    return len(calls)


def _ten_ops(x):
    for _ in range(5):
        x = x.sin() + x
    return x


def _by_key(fn, keys):
    """The job, and the same with one key for all."""
    x = torch.randn(SLICES, 16)
    return [Workload(fn, (x, k), (0, 0)) for k in (keys, keys.max().expand(SLICES))]


def groups(count):
    """Twenty small ops, with the branch in their middle."""
    keys = torch.randperm(SLICES) % count
    return _by_key(lambda x, key: _ten_ops(_ten_ops(x) + int(key)), keys)


def own_trip_counts():
    def iterate(x, left):
        while left > 0:
            x, left = x.sin() + x, left - 1
        return x

    return _by_key(iterate, torch.randperm(SLICES))


def bert():
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=1000, num_hidden_layers=2, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def loss(weights, ids, mask, label):
        batch = {"input_ids": ids[None], "attention_mask": mask[None], "labels": label[None]}
        return functional_call(model, weights, (), batch).loss

    def job(lengths):
        mask = (torch.arange(32) < lengths).long()
        data = torch.randint(1, 1000, mask.shape) * mask, mask, torch.randint(2, (SLICES,))
        return Workload(grad(loss), (weights, *data), (None, 0, 0, 0))

    lengths = torch.randint(16, 37, (SLICES, 1))
    return job(lengths), job(lengths.clamp(max=31))


PROGRAMS = {
    **{f"{count} groups": functools.partial(groups, count) for count in (2, 4, 8, 16, 64)},
    "a while loop, of another length in each slice": own_trip_counts,
    "BERT gradients, padded and full rows": bert,
}
