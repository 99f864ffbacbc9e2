import torch

from batchrules.authoring import aten
from tools.rule_examples import Call, coords, example, rand

KINDS = ["hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l"]
KINDS += ["legendre_polynomial_p"]
KINDS += [f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"]
POLYNOMIALS = [getattr(aten, f"special_{kind}") for kind in KINDS]


@example(aten.special_airy_ai, aten.special_log_ndtr)
def unary(op, n):
    return Call(op, rand(n, n))


@example(*(polynomial.default for polynomial in POLYNOMIALS))
def points_and_degrees(op, n):
    return Call(op, coords(n, n), torch.arange(n) % 5)


@example(*(polynomial.n_scalar for polynomial in POLYNOMIALS))
def one_degree(op, n):
    return Call(op, coords(n, n), 3)


@example(*(polynomial.x_scalar for polynomial in POLYNOMIALS))
def one_point(op, n):
    return Call(op, 0.3, torch.randint(5, (n, n)))


@example(aten._standard_gamma_grad)
def gamma_sample(op, n):
    return Call(op, rand(n, n).exp(), rand(n, n).exp())


@example(aten._dirichlet_grad)
def dirichlet_sample(op, n):
    concentration = rand(n, n).exp()
    return Call(op, rand(n, n).softmax(-1), concentration, 3 * concentration)
