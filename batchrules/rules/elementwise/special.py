"""Special functions, and the derivatives of reparameterized samples."""

from batchrules.authoring import Family, aten

family = Family("special")

family.pointwise(aten.special_airy_ai, aten.special_log_ndtr)
family.pointwise(aten.special_hermite_polynomial_h, aten.special_hermite_polynomial_he)
family.pointwise(aten.special_laguerre_polynomial_l, aten.special_legendre_polynomial_p)
family.pointwise(aten.special_chebyshev_polynomial_t, aten.special_shifted_chebyshev_polynomial_t)
family.pointwise(aten.special_chebyshev_polynomial_u, aten.special_shifted_chebyshev_polynomial_u)
family.pointwise(aten.special_chebyshev_polynomial_v, aten.special_shifted_chebyshev_polynomial_v)
family.pointwise(aten.special_chebyshev_polynomial_w, aten.special_shifted_chebyshev_polynomial_w)

# Element by element too, but they do not broadcast.
family.takes_leading_dims(aten._standard_gamma_grad, aten._dirichlet_grad)
