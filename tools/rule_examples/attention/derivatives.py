import torch.nn.functional as F

from batchrules.authoring import aten
from tools.rule_examples import example, rand
from tools.rule_examples.differentiated import derivative


def self_attention(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


@example(
    aten.scaled_dot_product_attention, aten._scaled_dot_product_flash_attention_for_cpu_backward
)
def attention_derivative(op, n):
    return derivative(op)(self_attention, rand(1, 2, n // 2, n // 8 + 2))
