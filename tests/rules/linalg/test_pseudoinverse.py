import torch
from torch.func import vmap


def test_pinv_of_an_empty_matrix_keeps_the_batch():
    assert vmap(lambda r: torch.linalg.pinv(torch.ones(0, 0), rtol=r))(torch.ones(3)).shape == (
        3,
        0,
        0,
    )


def test_rank_of_one_matrix_at_several_tolerances():
    matrix, tolerances = torch.tensor([4.0, 2, 1]).diag(), torch.tensor([0.3, 1.5, 3])

    def ranks(keyword):
        return vmap(lambda t: torch.linalg.matrix_rank(matrix, **{keyword: t}))(tolerances).tolist()

    assert ranks("atol") == ranks("tol") == [3, 2, 1]
    assert ranks("rtol") == [2, 0, 0]
