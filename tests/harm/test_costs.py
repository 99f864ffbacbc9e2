"""Calls that could cost far more than in the loop. Bytes and elements stand for the time."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, hessian, vmap
from torch.testing import assert_close

from batchrules import loop
from tests.helpers import rand, served
from tools.memory import peak_bytes


def check_memory(f, *args):
    assert_close(vmap(f)(*args), loop(f)(*args), rtol=1e-4, atol=1e-4)
    assert peak_bytes(lambda: vmap(f)(*args)) < 3 * peak_bytes(lambda: loop(f)(*args))


def test_a_constant_cdist_under_hessian_is_left_to_its_kernel():
    x = torch.randn(30, 16)
    with served() as seen:
        hessian(lambda w: (w * torch.cdist(x, x, 1.0).sum(1)).sin().sum())(torch.randn(30))
    assert not [entry for entry in seen if "cdist" in entry.op.name()]


def test_a_frozen_lstm_under_grad_is_left_to_its_kernel():
    lstm, x = nn.LSTM(4, 4).requires_grad_(False), torch.randn(20, 1, 4)
    with served() as seen:
        got = grad(lambda w: (lstm(x)[0] @ w).sum())(torch.randn(4))
    assert not seen
    assert_close(got, lstm(x)[0].sum((0, 1)))


def test_embedding_bag_scaled_by_frequency_shares_its_table():
    bag = nn.EmbeddingBag(30000, 32, scale_grad_by_freq=True)
    indices = torch.randint(30000, (32, 4, 10))
    assert_close(vmap(bag)(indices), loop(bag)(indices))
    assert peak_bytes(lambda: vmap(bag)(indices)) < bag.weight.nbytes / 4


def test_conv_tbc_does_not_copy_its_input_for_each_tap():
    weight, bias = torch.randn(63, 8, 32), torch.randn(32)
    check_memory(lambda x: torch.conv_tbc(x, weight, bias, 31), torch.randn(8, 100, 4, 8))


def test_take_does_not_copy_a_strided_input():
    def f(x, index):
        return x.T.take(index)

    x, index = torch.randn(4, 300, 300), torch.randint(999, (4, 10))
    assert_close(vmap(f)(x, index), loop(f)(x, index))
    assert peak_bytes(lambda: vmap(f)(x, index)) < x[0].nbytes / 10


def test_segment_reduce_shares_its_data():
    def f(lengths):
        return torch.segment_reduce(data, "mean", lengths=lengths)

    data, lengths = torch.randn(500, 200), torch.tensor([[n, 500 - n] for n in range(1, 17)])
    assert_close(vmap(f)(lengths), loop(f)(lengths))
    assert peak_bytes(lambda: vmap(f)(lengths)) < data.nbytes


@pytest.mark.parametrize("is_padded", [True, False])
def test_ctc_loss_shares_its_log_probabilities(is_padded):
    def f(labels):
        labels = labels if is_padded else labels.flatten()[:7]
        return F.ctc_loss(log_probs, labels, [20, 15], [4, 3], blank=5, reduction="none")

    log_probs, labels = rand(20, 2, 1000).log_softmax(-1), torch.randint(3, (16, 2, 4))
    assert_close(vmap(f)(labels), loop(f)(labels))
    assert peak_bytes(lambda: vmap(f)(labels)) < log_probs.nbytes
