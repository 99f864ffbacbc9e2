"""Calls that reach the rewrites for forward mode and higher derivatives."""

from torch.func import jvp, vjp

from tools.rule_examples import Call


def tangent_of(function, *tensors):
    return Call(lambda *xs: jvp(function, xs, tuple(x.cos() for x in xs))[1], *tensors)


def tangent_of_pullback(function, *tensors):
    """The forward runs before the jvp starts, so only its backward op meets forward mode."""

    def call(*xs):
        result, pullback = vjp(function, *xs)
        return jvp(pullback, (result,), (result.cos(),))[1]

    return Call(call, *tensors)


def derivative(op):
    return tangent_of_pullback if "backward" in op.name() else tangent_of
