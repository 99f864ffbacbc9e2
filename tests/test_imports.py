"""Imports point one way, and the library's rules use only what an outside author has."""

import ast
from pathlib import Path

import pytest

import batchrules
from batchrules import authoring

PACKAGE = Path(batchrules.__file__).parent

# What each part of the package may import, besides itself.
_CORE = {"_torch", "families", "core"}
_OPS = _CORE | {"native", "authoring"}
_LEVELS = _OPS | {"programs", "factored"}
MAY_IMPORT = {
    "_torch": set(),
    "families": set(),
    "core": _CORE | {"native"},  # Whether the kernels are in use is part of a compiled graph's key.
    "native": _CORE,
    "authoring": _CORE,
    "rules": {"authoring", "native"},
    "programs": _OPS,
    "factored": _OPS,
    "diagnosis": _LEVELS,
    "testing": _LEVELS,
    "command": _LEVELS | {"diagnosis", "testing"},
    "__main__": {"command"},
}


def nodes_of(part):
    for path in sorted(PACKAGE.rglob("*.py")):
        if path.relative_to(PACKAGE).parts[0].removesuffix(".py") == part:
            for node in ast.walk(ast.parse(path.read_text())):
                yield f"{path.relative_to(PACKAGE)}:{getattr(node, 'lineno', 0)}", node


def imports_of(part):
    """Each imported name in full, such as batchrules.core.ops.aten, and where it is imported."""
    for where, node in nodes_of(part):
        if isinstance(node, ast.Import):
            yield from ((where, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{where}: a relative import"
            yield from ((where, f"{node.module}.{alias.name}") for alias in node.names)


def test_every_part_has_its_place():
    parts = {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    }
    assert parts - {"__init__"} <= set(MAY_IMPORT)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    allowed = {part, *MAY_IMPORT[part]}
    ours = [(where, name) for where, name in imports_of(part) if name.startswith("batchrules.")]
    assert [(where, name) for where, name in ours if name.split(".")[1] not in allowed] == []


def test_rules_import_only_the_public_names_of_authoring():
    public = {f"batchrules.authoring.{name}" for name in authoring.__all__}
    used = [pair for pair in imports_of("rules") if pair[1].startswith("batchrules.authoring")]
    assert used
    assert [(where, name) for where, name in used if name not in public] == []


def test_rules_ask_only_public_questions():
    asked = {
        node.attr
        for _, node in nodes_of("rules")
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "ask"
    }
    assert asked
    assert asked <= set(authoring.ask.__all__)


def test_rules_use_no_private_module_of_torch():
    private = ("torch._C", "torch._functorch", "torch._ops", "torch._subclasses", "torch._decomp")
    attributes = [(w, ast.unparse(n)) for w, n in nodes_of("rules") if isinstance(n, ast.Attribute)]
    used = [*imports_of("rules"), *attributes]
    assert [(where, name) for where, name in used if name.startswith(private)] == []
