import contextlib
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close

import batchrules
from batchrules.core import dispatch, registry
from batchrules.testing import check_rule
from tests.helpers import coords, rand, registered, served
from tests.user_ops import dispatcher_state

HERE = Path(__file__).parent
CDIST = torch.ops.aten._cdist_backward.default
SAMPLER = torch.ops.aten.grid_sampler_2d_backward.default


def shift(parts, absent, offset, *, scale=2, dtype=torch.float32):
    moved = [(part * scale + (0 if offset is None else offset)).to(dtype) for part in parts]
    return moved, parts[0].new_tensor(parts[0].size(-1)), sum(x is None for x in absent)


@contextlib.contextmanager
def ops_defined(also_scale="also_scale_(Tensor(a!) x, float factor) -> ()"):
    with torch.library._scoped_library("cpp_test", "FRAGMENT") as library:
        for schema, kernel in {
            "shift(Tensor[] parts, Tensor?[] absent, Tensor? offset, *, Scalar scale=2, "
            "ScalarType dtype=float) -> (Tensor[], Tensor, int)": shift,
            "scale_(Tensor(a!) x, float factor) -> Tensor(a!)": torch.Tensor.mul_,
            also_scale: lambda x, factor: x.mul_(factor) is x and None,
        }.items():
            library.impl(library.define(schema), kernel, "CPU")
        yield


@pytest.fixture
def load():
    """PyTorch keeps the build, so only the first test to ask for it compiles."""
    with contextlib.ExitStack() as undo:

        def load():
            rules = batchrules.load_cpp(HERE / "cpp" / "rules.cpp", extra_cflags=["-O0"])
            undo.callback(rules.remove)
            return rules

        yield load


@pytest.fixture
def rules_in_cpp(load):
    with ops_defined():
        rules = load()
        yield rules
        rules.remove()


def names(entries):
    return {(entry.name, entry.family) for entry in entries}


def cdist_loss(x1, x2):
    return torch.cdist(x1, x2, p=1.5).sum()


def test_the_worked_examples_equal_the_loop(rules_in_cpp):
    example = runpy.run_path(str(HERE.parents[1] / "examples" / "cpp_rules" / "check.py"))
    with served(CDIST, SAMPLER) as seen:
        example["check_examples"]()
    assert names(seen) == {("cdist_backward", None), ("grid_sampler_2d_backward", None)}


def test_the_rule_in_the_docs_is_compiled_and_right(rules_in_cpp):
    page = (HERE.parents[1] / "docs" / "cpp-rules.md").read_text()
    assert page.split("```cpp\n")[1].split("```")[0] in (HERE / "cpp" / "rules.cpp").read_text()
    with served(torch.ops.aten.pixel_shuffle.default) as seen:
        check_rule("aten::pixel_shuffle", rand(8, 2, 3), 2)
    assert names(seen) == {("pixel_shuffle", None)}


def test_the_worked_examples_serve_real_gradients(rules_in_cpp):
    def sample(image, grid):
        return F.grid_sample(image, grid, align_corners=False)

    for f, args in (
        (sample, (rand(1, 2, 3, 3), coords(1, 2, 2, 2))),
        (lambda a, b: torch.cdist(a, b, p=3), (rand(2, 3), rand(4, 3))),
    ):
        with served(CDIST, SAMPLER) as seen:
            assert_close(jacrev(f, (0, 1))(*args), torch.autograd.functional.jacobian(f, args))
        assert {entry.family for entry in seen} == {None}


def test_lists_options_keywords_and_in_place_ops(rules_in_cpp):
    ops = torch.ops.cpp_test

    def call(a, b, unused, offset=None, **kwargs):
        moved, width, absent = ops.shift([a, b], [None, unused, None], offset, **kwargs)
        return moved, width + absent

    check_rule(call, rand(2, 3), rand(3), rand(1))
    check_rule(call, rand(2, 3), rand(3), rand(1), rand(3), dtype=torch.float64, scale=0.5)
    check_rule(ops.scale_, rand(2, 3), 3.0)
    check_rule(ops.also_scale_, rand(2, 3), 3.0)


def test_a_cpp_rule_stacks_with_python_rules(rules_in_cpp):
    def serving(rows):
        with served(CDIST) as seen:
            batchrules.check(grad(cdist_loss), rand(2, rows, 3), rand(2, 4, 3))
        return names(seen)

    with registered(batchrules.rule(CDIST), lambda *args: NotImplemented):
        assert serving(rows=2) == {("cdist_backward", None)}
    assert serving(rows=0) == {("cdist_backward", "distance")}
    rules_in_cpp.remove()
    assert serving(rows=2) == {("cdist_backward", "distance")}


@pytest.mark.stock
def test_a_cpp_rule_is_listed_installed_and_uninstalled_like_any_other(load):
    before = dispatcher_state([CDIST.name()])
    with ops_defined():
        rules = load()
        assert dispatcher_state([CDIST.name()]) == before
        with batchrules.installed(), batchrules.explain() as report:
            assert ("cdist_backward", None) in names(dispatch.active_entries())
            vmap(grad(cdist_loss), (0, None))(rand(2, 2, 3), rand(4, 3))
        rules.remove()
    assert any("your rule 'cdist_backward'" in row.advice for row in report)
    assert dispatcher_state([CDIST.name()]) == before


def test_a_cpp_rule_traces_once_for_all_batch_sizes(rules_in_cpp):
    cotangent, image = rand(2, 3, 4, 4), rand(2, 3, 6, 6)
    per_sample = vmap(lambda grid: SAMPLER(cotangent, image, grid, 0, 0, True, [False, True])[1])
    compiled = torch.compile(per_sample, backend="aot_eager", fullgraph=True, dynamic=True)
    with served(SAMPLER) as seen, torch._dynamo.config.patch(error_on_recompile=True):
        results = [(compiled(x), x) for x in (coords(5, 2, 4, 4, 2), coords(7, 2, 4, 4, 2))]
    assert names(seen) == {("grid_sampler_2d_backward", None)}
    for result, grids in results:
        assert_close(result, per_sample(grids))


@pytest.mark.parametrize(
    ("schema", "error", "message"),
    [
        (
            "also_scale_(Tensor(a!) x, int factor) -> ()",
            TypeError,
            r"\(Tensor, float\), do not fit",
        ),
        ("also_scaled_(Tensor(a!) x, float factor) -> ()", ValueError, "Did you mean .*scaled_"),
    ],
)
def test_nothing_is_registered_if_one_rule_does_not_fit(load, schema, error, message):
    before = registry.entries()
    with ops_defined(schema), pytest.raises(error, match=message):
        load()
    assert registry.entries() == before


def test_a_missing_file_is_named():
    with pytest.raises(FileNotFoundError, match=r"absent\.cpp"):
        batchrules.load_cpp("absent.cpp")
