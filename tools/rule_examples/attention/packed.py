import torch
import torch.nn.attention.varlen  # It defines the ops.

from tools.packed_attention_stand_ins import packed_attention
from tools.rule_examples import Call, example, rand


def _operands(n):
    """Queries, keys and values, and then what cuts each into two sequences."""
    bounds = torch.tensor([0, 1, n], dtype=torch.int32)
    return [rand(n, 2, 8) for _ in range(3)], (bounds, bounds, n, n)


@example("torch_attn::_varlen_attn", context=packed_attention)
def two_sequences(op, n):
    tokens, cuts = _operands(n)
    return Call(lambda *tokens: op(*tokens, *cuts, True)[0], *tokens)


@example("torch_attn::_varlen_attn_backward", context=packed_attention)
def two_sequences_backward(op, n):
    tokens, cuts = _operands(n)
    out, lse, state = torch.ops.torch_attn._varlen_attn(*tokens, *cuts)
    return Call(lambda grad: op(grad, *tokens, out, lse, *cuts, False, state), rand(*out.shape))


@example("torch_attn::_varlen_attn", context=packed_attention)
def gradient_of_the_queries(op, n):
    tokens, cuts = _operands(n)
    return Call(torch.func.grad(lambda *tokens: op(*tokens, *cuts)[0].sin().sum()), *tokens)
