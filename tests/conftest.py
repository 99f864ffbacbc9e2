"""Every test runs seeded, on one thread, with the rules installed and vmap's fallback off.

The rules that leave small tensors to PyTorch take them too, except under the mark ``real_sizes``.
"""

import hypothesis
import pytest
import torch

import batchrules
from batchrules._torch import dispatcher
from batchrules.factored import layers  # noqa: F401  (Else the first test to use it would add rules.)
from tools import device
from tools.sizes import sizes_ignored

torch.set_num_threads(1)
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", help="make tensors on this device, as in --device=cuda")


def pytest_configure(config):
    if config.getoption("device"):
        torch.set_default_device(config.getoption("device"))


@pytest.fixture(autouse=True)
def sizes(request):
    with sizes_ignored(not request.node.get_closest_marker("real_sizes")):
        yield


@pytest.fixture(autouse=True)
def rules(request):
    device.seed(0)
    if request.node.get_closest_marker("stock"):
        batchrules.uninstall()
        yield
        batchrules.uninstall()
        return
    if not batchrules.core.dispatch.is_installed():
        batchrules.install()
    with dispatcher.fallback_disabled():
        yield
