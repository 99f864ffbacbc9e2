"""The library names the device of each tensor that it makes. No run on the CPU would notice."""

import ast
from pathlib import Path

import batchrules

FACTORIES = {
    f"torch.{name}"
    for name in (
        *("arange", "as_tensor", "empty", "empty_strided", "eye", "full", "linspace", "ones"),
        *("rand", "randint", "randn", "randperm", "scalar_tensor", "tensor", "tril_indices"),
        *("triu_indices", "zeros"),
    )
}


def unplaced(source):
    return [
        ast.unparse(node)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in FACTORIES
        and not any(keyword.arg in ("device", None) for keyword in node.keywords)
    ]


def test_a_call_without_a_device_is_found():
    assert unplaced("x + torch.arange(n) + torch.ones(n, device=x.device)") == ["torch.arange(n)"]


def test_every_new_tensor_has_a_device():
    files = Path(batchrules.__file__).parent.rglob("*.py")
    assert [(file.name, call) for file in files for call in unplaced(file.read_text())] == []
