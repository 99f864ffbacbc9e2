import torch

from batchrules import check
from tests.helpers import rand


def test_float8_result_is_divided_by_its_scale():
    def product(a, b, scale):
        one = torch.ones(())
        a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        return torch._scaled_mm(a, b, one, one, None, scale, torch.float8_e4m3fn).float()

    check(product, rand(3, 4, 16).round(), rand(3, 16, 16).round(), torch.tensor([1.0, 2, 4]))
