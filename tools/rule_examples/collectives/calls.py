import contextlib
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.utils._pytree import tree_map

from tools.rule_examples import Call, example, rand

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@contextlib.contextmanager
def group_of_one():
    # Joining a group would also put the rank before every later traceback.
    with mock.patch.dict(os.environ, LOOPBACK), mock.patch("sys.excepthook"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def collective(*names):
    spaces = "_c10d_functional", "_c10d_functional_autograd"
    return example(*(f"{ns}::{name}" for ns in spaces for name in names), context=group_of_one)


def waited(op, *options):
    def call(x):
        return tree_map(functional.wait_tensor, op(x, *options, dist.group.WORLD.group_name))

    return call


def with_gradient(function):
    def call(x):
        result, pull_back = torch.func.vjp(function, x)
        return function(x), pull_back(tree_map(torch.square, result))

    return call


def counts(*shape):
    """For the ops that have no derivative."""
    return torch.randint(100, shape)


def operands(op, n, make=rand):
    return [make(n, n + 1), make(n)] if "coalesced" in op.name() else make(n, n + 1)


@collective("all_reduce", "all_reduce_coalesced")
def reduce(op, n):
    return Call(with_gradient(waited(op, "sum")), operands(op, n))


@collective("all_reduce_", "all_reduce_coalesced_")
def reduce_in_place(op, n):
    return Call(waited(op, "sum"), operands(op, n, counts))


@collective("broadcast", "broadcast_")
def broadcast(op, n):
    return Call(waited(op, dist.get_world_size() - 1), operands(op, n, counts))


@collective("all_gather_into_tensor", "all_gather_into_tensor_coalesced")
def gather(op, n):
    return Call(with_gradient(waited(op, dist.get_world_size())), operands(op, n))


@collective("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced")
def scatter(op, n):
    return Call(with_gradient(waited(op, "sum", dist.get_world_size())), operands(op, n))


@collective("all_to_all_single")
def exchange(op, n):
    shares = [n // dist.get_world_size()] * dist.get_world_size()
    return Call(with_gradient(waited(op, shares, shares)), operands(op, n))


@collective("wait_tensor")
def wait(op, n):
    return Call(with_gradient(op), rand(n))


@collective("_wrap_tensor_autograd")
def from_python(op, n):
    return Call(lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) + 1, rand(n))


@example("c10d::allreduce_", "c10d::broadcast_", context=group_of_one)
def with_handle(op, n):
    def call(x):
        dist.all_reduce(x) if "reduce" in op.name() else dist.broadcast(x, 0)
        return x

    return Call(call, counts(n, n + 1))
