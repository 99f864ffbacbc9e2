import pytest
import torch
from torch.func import vmap

from batchrules import check
from tests.helpers import check_refusal, rand, stand_ins
from tools.memory import peak_bytes


def ldl_factors(*shape):
    a = rand(*shape, shape[-1])
    return torch.linalg.ldl_factor(a + a.mT)


@pytest.mark.parametrize("in_dims", [(0, 0, 0), (0, 0, None), (None, None, 0)])
@pytest.mark.parametrize(("stack", "b_stack"), [((), ()), ((), (2,)), ((2,), (2,)), ((2,), ())])
def test_ldl_solve_with_stacks(in_dims, stack, b_stack):
    batches = (*ldl_factors(3, *stack, 4), rand(3, *b_stack, 4, 2))
    args = (x[0] if dim is None else x for x, dim in zip(batches, in_dims, strict=True))
    check(torch.linalg.ldl_solve, *args, in_dims=in_dims)


@pytest.mark.parametrize(
    ("solve", "factors"),
    [
        (torch.linalg.ldl_solve, lambda: ldl_factors(64)),
        (torch.ormqr, lambda: rand(64, 64).geqrf()),
    ],
)
def test_a_shared_factorization_is_not_copied_for_each_slice(solve, factors):
    (matrix, vector), columns = factors(), rand(64, 64, 1)
    used = peak_bytes(lambda: vmap(solve, (None, None, 0))(matrix, vector, columns))
    assert used < 16 * matrix.nbytes


def test_lu_without_pivoting_has_an_empty_permutation():
    def no_pivoting(a, *, pivot=True):  # Only CUDA has that kernel.
        return a.new_empty(0), a.tril(), a.triu()

    with stand_ins(linalg_lu=no_pivoting):
        check(lambda a: tuple(torch.linalg.lu(a, pivot=False)), rand(3, 2, 2))


def test_a_vector_is_no_matrix():
    check_refusal(torch.linalg.lu, rand(3, 3))
    check_refusal(torch.linalg.ldl_solve, *ldl_factors(3, 3), rand(3, 3))
    check_refusal(torch.ormqr, *rand(3, 3, 3).geqrf(), rand(3, 3))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32, torch.bool, torch.complex64])
@pytest.mark.parametrize(
    ("columns", "increasing"), [(None, False), (0, False), (1, True), (4, True)]
)
def test_vander(dtype, columns, increasing):
    check(lambda x: torch.vander(x, columns, increasing), (3 * rand(2, 3)).to(dtype))


@pytest.mark.parametrize("kind", ["lu", "ldl"])
@pytest.mark.parametrize("size", [1, 3])
def test_factors_and_pivots_batched_behind_a_dim_of_size_one(kind, size):
    matrices, b = rand(4, 1, size, size), rand(1, size, 2)
    matrices = matrices + matrices.mT
    factors, pivots = getattr(torch.linalg, f"{kind}_factor")(matrices)
    solve = vmap(getattr(torch.linalg, f"{kind}_solve"), (1, 1, None))
    columns = factors.mT.flatten().view(1, 4, size, size)
    solutions = solve(columns.mT, pivots.flatten().view(1, 4, size), b)
    torch.testing.assert_close(matrices @ solutions, b.expand(4, -1, -1, -1))
