"""The ops go by their names, since a torch built without ``torch.distributed`` lacks them all."""

from batchrules.authoring import OpOverload, overloads


def functional(*names: str) -> list[OpOverload]:
    spaces = "_c10d_functional", "_c10d_functional_autograd"
    return [op for name in names for space in spaces for op in overloads(f"{space}::{name}")]
