"""Factored gradients under ``batchrules.vmap`` and ``explain``."""

import pytest
import torch
from torch.func import grad
from torch.testing import assert_close

import batchrules
from examples import dp_sgd
from tests.factored.helpers import BATCH, by_factors, by_loop, is_factored, made_dense, small_model
from tests.factored.test_spellings import OF_ONE_SAMPLE


@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize("out_dim", [0, -1])
def test_groups_that_took_different_branches_stay_factored(out_dim, chunk_size):
    loss, weights, ids, x = small_model(batch=6)
    lengths = torch.tensor([2, 1, 2, 2, 1, 1])

    def padded_loss(weights, ids, x, length):
        return loss(weights, ids[:1], x[:1]) if length == 1 else loss(weights, ids, x)

    mapped = batchrules.vmap(grad(padded_loss), (None, 0, 0, 0), out_dim, chunk_size=chunk_size)
    with batchrules.factored(), batchrules.strict(), made_dense() as events:
        grads = {k: g.movedim(out_dim, 0) for k, g in mapped(weights, ids, x, lengths).items()}
    wanted = by_loop(padded_loss, weights, ids, x, lengths)
    assert events == []
    assert {name for name, g in grads.items() if not is_factored(g)} == {"bias"}
    for job in (lambda g: g.flatten(1).norm(dim=1), lambda g: g.sum(0), lambda g: g):
        assert_close(*({name: job(g) for name, g in each.items()} for each in (grads, wanted)))


@pytest.mark.parametrize("name", OF_ONE_SAMPLE)
def test_job_inside_our_vmap(name):
    job, (loss, weights, *data) = OF_ONE_SAMPLE[name], small_model()
    samples = zip(*by_loop(loss, weights, *data).values(), strict=True)
    wanted = [sum(parts) for parts in zip(*(job(list(each)) for each in samples), strict=True)]
    with batchrules.factored(), batchrules.strict(), made_dense() as events:
        results = batchrules.vmap(lambda *x: job([*grad(loss)(weights, *x).values()]))(*data)
        got = [result.sum(0) for result in results]
    assert events == []
    assert_close(got, wanted, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("in_place", [False, True])
def test_our_vmap_over_factored_gradients(in_place):
    model = small_model()
    ours, dense = by_factors(*model)["tied"], by_loop(*model)["tied"]
    bound = dense.flatten(1).norm(dim=1).mean().item()

    def clipped(g):
        if g.norm() <= bound:
            return g
        return g.div_(g.norm()) if in_place else g / g.norm()

    assert_close(batchrules.vmap(clipped)(ours), torch.stack([clipped(g) for g in dense]))
    assert_close(ours, dense)


def dense_rows(report):
    return {(row.op, row.source, row.bytes, row.backward) for row in report if row.kind == "dense"}


def test_explain_says_what_made_a_gradient_dense():
    model = small_model()
    wanted = by_loop(*model)
    with batchrules.explain() as report:
        grads = by_factors(*model)
        norms = {name: g.flatten(1).norm(dim=1) for name, g in grads.items()}
        signs = grads["tied"].sign()
        grads["table"].numpy()
    size = wanted["tied"].nbytes
    assert dense_rows(report) == {
        ("aten::sign", 'signs = grads["tied"].sign()', size, False),
        ("Tensor.numpy", 'grads["table"].numpy()', size, False),
    }
    assert "2 made a factored gradient dense" in repr(report)
    assert is_factored(grads["linear"])
    assert_close(signs, wanted["tied"].sign())
    assert_close(norms, {name: g.flatten(1).norm(dim=1) for name, g in wanted.items()})


def test_explain_blames_the_forward_line_of_a_second_use():
    def loss(weights, x):
        penalty = weights["w"].square().sum()
        return (x @ weights["w"]).sin().sum() + penalty

    with batchrules.explain() as report:
        grads = by_factors(loss, {"w": torch.randn(16, 24)}, torch.randn(BATCH, 2, 16))
    source = 'penalty = weights["w"].square().sum()'
    assert dense_rows(report) == {("aten::add.Tensor", source, grads["w"].nbytes, True)}


def test_the_dp_sgd_example_stays_factored():
    with batchrules.explain() as report:
        dp_sgd.train(steps=1)
    assert any("'factored'" in row.advice for row in report)
    assert dense_rows(report) == set()
