from batchrules.authoring import aten
from batchrules.rules.elementwise.foreach import NAMES
from tools.rule_examples import Call, example, rand


@example(*(f"aten::_foreach_{name}{end}" for name in NAMES for end in ("", "_")))
def two_entries(op, n):
    """To keep the ways to batch it few, each list is a matrix and that matrix's first row."""
    name, overload = op.overloadpacket.__name__, str(op).rpartition(".")[2]
    is_scaled = "addc" in name
    lists = (3 if is_scaled else 2 if "lerp" in name else 1) + (overload == "List")
    last = {"Scalar": [0.5], "ScalarList": [[0.5, 2.0]], "Tensor": [rand(*[2] * is_scaled)]}

    def call(matrices, *others):
        entries = [[matrix.clone(), matrix[0].clone()] for matrix in matrices]
        if name.endswith("_"):
            entries[0][0] = matrices[0]
        return op(*entries, *others) or entries[0]

    return Call(call, [rand(n, n).abs() + 0.5 for _ in range(lists)], *last.get(overload, []))


@example(aten._foreach_norm)
def norms(op, n):
    return Call(op, [rand(n, n), rand(n)])
