"""The device that tests and samples are made on: torch's default one, which ``--device`` sets."""

import contextlib
from collections.abc import Iterator

import torch


def name() -> str:
    return torch.get_default_device().type


def default_paused() -> contextlib.AbstractContextManager[object]:
    """A default device is a function mode, under which ``nn`` takes none of its fast paths."""
    is_set = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None) is not None
    return torch.overrides._pop_mode_temporarily() if is_set else contextlib.nullcontext()


def seed(value: int) -> None:
    """Quicker than ``torch.manual_seed``, which seeds every kind of device."""
    torch.default_generator.manual_seed(value)
    if name() == "cuda":
        torch.cuda.manual_seed(value)


@contextlib.contextmanager
def seeded(value: int) -> Iterator[None]:
    """The generators are as they were afterwards."""
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if name() == "cuda" else []):
        seed(value)
        yield


def random_state() -> torch.Tensor:
    state = torch.get_rng_state()
    return torch.cat([state, torch.cuda.get_rng_state()]) if name() == "cuda" else state
