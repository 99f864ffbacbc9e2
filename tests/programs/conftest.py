import warnings

import pytest

import batchrules


@pytest.fixture(autouse=True)
def loops_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error", batchrules.LoopWarning)
        yield
