import pytest

from batchrules.factored import making


@pytest.fixture(autouse=True)
def small_weights_are_factored(monkeypatch):
    monkeypatch.setattr(making, "FEWEST_ENTRIES", 0)
