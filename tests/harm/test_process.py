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
    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)
        f(*args)
    assert_close(f(*args), expected)


@pytest.mark.parametrize("name", ["extend", "push_dynamic_layer_stack"])
def test_ctrl_c_just_as_a_layer_is_lifted_or_put_back(name):
    check_in_child(interrupt_after, name)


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
