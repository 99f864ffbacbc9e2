"""What a workload is, and the parts that several share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.utils._pytree import tree_leaves, tree_map

Params = dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Workload:
    """A function of one sample, and the batch to map it over (dim 0, or None if shared)."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    in_dims: tuple[int | None, ...]
    # The module whose per-sample gradients are taken, for peers that work on modules.
    model: nn.Module | None = None

    def vmapped(self, vmap: Callable[..., Any] = vmap) -> Any:
        return vmap(self.fn, self.in_dims)(*self.args)

    def looped(self) -> Any:
        """The loop that a user would write; ``batchrules.loop`` does more, and would be slower."""
        size = len(tree_leaves(self.args[self.in_dims.index(0)])[0])
        results = [self.fn(*self._mapped(lambda t, i=i: t[i])) for i in range(size)]
        return tree_map(lambda *slices: torch.stack(slices), *results)

    def repeated(self, times: int) -> "Workload":
        return dataclasses.replace(self, args=self._mapped(lambda t: torch.cat([t] * times)))

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
        def apply(arg: Any) -> Any:
            return function(arg) if isinstance(arg, Tensor) else tree_map(function, arg)

        pairs = zip(self.args, self.in_dims, strict=True)
        return tuple(arg if dim is None else apply(arg) for arg, dim in pairs)


WORKLOADS: dict[str, Callable[[], Workload]] = {}


def workload(factory: Callable[[], Workload]) -> Callable[[], Workload]:
    @functools.wraps(factory)
    def seeded() -> Workload:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return factory()

    WORKLOADS[factory.__name__] = seeded
    return seeded


def per_sample_grads(model: nn.Module, loss: Callable[..., Tensor], *data: Tensor) -> Workload:
    """The usual recipe: ``loss(net, *sample)`` sees every tensor as a batch of one."""
    params = {name: p.detach() for name, p in model.named_parameters()}

    def objective(p: Params, *sample: Tensor) -> Tensor:
        return loss(lambda *xs: functional_call(model, p, xs), *(t[None] for t in sample))

    return Workload(grad(objective), (params, *data), (None,) + (0,) * len(data), model)


def classify(net: Callable[..., Tensor], *sample: Tensor) -> Tensor:
    return F.cross_entropy(net(*sample[:-1]), sample[-1])


def labels(count: int) -> Tensor:
    return torch.randint(10, (count,))
