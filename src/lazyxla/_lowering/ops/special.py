"""The error, gamma and logistic families of special functions."""

from jax import lax

from lazyxla._lowering.ops.elementwise import pointwise

for name, formula in {"erf": lax.erf, "erfc": lax.erfc, "erfinv": lax.erf_inv, "lgamma": lax.lgamma}.items():
    pointwise(name)(formula)
