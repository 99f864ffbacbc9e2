import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, example, rand
from tools.stand_ins import stand_ins


def widened(op):
    def kernel(*args, **scales):
        *operands, out_dtype = args
        if operands[-1].dtype != operands[-2].dtype or out_dtype != torch.float32:
            raise RuntimeError("the kernel needs factors of one dtype, and a float32 result")
        return op(*(x.to(out_dtype) for x in operands), **scales)

    return kernel


def cuda_products():
    names = ("mm", "bmm", "addmm", "baddbmm")
    return stand_ins(**{f"{name}.dtype": widened(getattr(torch, name)) for name in names})


def factors(op, n):
    batch = (2,) if "bmm" in op.name() else ()
    return [rand(*batch, n, n, dtype=torch.bfloat16) for _ in range(2)]


@example(aten.mm.dtype, aten.bmm.dtype, context=cuda_products)
def product(op, n):
    return Call(op, *factors(op, n), torch.float32)


@example(aten.addmm.dtype, aten.baddbmm.dtype, context=cuda_products)
def added_product(op, n):
    return Call(op, rand(n, dtype=torch.float32), *factors(op, n), torch.float32, beta=2, alpha=0.5)
