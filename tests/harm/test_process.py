"""Interrupts and forks. A failure would end or hang the process, so each runs in a child."""

import multiprocessing
import os
import signal
import sys
import threading
import time

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

import batchrules
from batchrules.authoring import ask
from tests.helpers import rand

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def check_in_child(function, *args):
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    child.join(240)
    child.kill()
    assert child.exitcode == 0


def interrupt_after(name):
    def interrupt(frame, event, function):
        if event == "c_return" and getattr(function, "__name__", "") == name:
            raise KeyboardInterrupt

    f = vmap(grad(lambda x, i: x.index_select(0, i).sum()))
    args = rand(3, 5), torch.randint(5, (3, 2))
    expected = f(*args)
    with pytest.raises(KeyboardInterrupt), torch.autocast("cpu"):  # There Python lifts the layer.
        sys.setprofile(interrupt)
        f(*args)
    assert_close(f(*args), expected)


@pytest.mark.parametrize("name", ["extend", "push_dynamic_layer_stack"])
def test_ctrl_c_just_as_a_layer_is_lifted_or_put_back(name):
    check_in_child(interrupt_after, name)


def interrupt_at_random():
    is_in_rule, interrupts = False, 0

    def interrupt(_, frame):
        if is_in_rule and "batchrules" in frame.f_globals["__name__"]:
            raise KeyboardInterrupt

    def pick(x, index):
        nonlocal is_in_rule, interrupts
        while interrupts < 1000:
            try:
                is_in_rule = True
                x.take(index)
            except KeyboardInterrupt:
                interrupts += 1
            is_in_rule = False
            assert ask.transforms() == ["Vmap"]
        return x.take(index)

    x, index = rand(3, 5).requires_grad_(), torch.randint(5, (3, 2))
    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
    picked = vmap(pick)(x, index)
    assert_close(picked, x.gather(1, index))
    assert picked.requires_grad


def test_ctrl_c_at_any_point_of_a_rule():
    check_in_child(interrupt_at_random)


def fork_during_install():
    is_done = threading.Event()

    def toggle():
        while not is_done.is_set():
            batchrules.uninstall()
            batchrules.install()
            time.sleep(0.001)

    thread = threading.Thread(target=toggle)
    thread.start()
    try:
        for _ in range(3):
            time.sleep(0.05)
            if not (pid := os.fork()):
                signal.alarm(60)
                batchrules.install()
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0, "the child hung"
    finally:
        is_done.set()
        thread.join()


def test_a_child_forked_during_install_can_install():
    check_in_child(fork_during_install)
