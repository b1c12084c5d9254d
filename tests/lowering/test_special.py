"""Special functions, across the seams between the forms that compute them."""

import math

import mpmath
import torch
from harness import matches_cpu
from torch import special


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def test_bessel_and_airy_functions():
    names = "bessel_j0 bessel_j1 bessel_y0 bessel_y1 modified_bessel_k0 scaled_modified_bessel_k1 airy_ai i1"
    x = torch.tensor([0, 1e-9, 0.3, 1.99, 2.01, 4.9, 5.6, 30, -1, -6.9, -7.1, -20, math.nan])
    matches_cpu(lambda x: [getattr(special, name)(x) for name in names.split()], x)


def test_bessel_functions_in_double_precision():
    # The CPU's J and Y are only good to about 1e-6, so it cannot be the judge here.
    points = 0.3, 1.99, 2.01, 5.6, 30
    x = doubles(*points).to("xla")
    for name, exact in {
        "bessel_j": mpmath.besselj,
        "bessel_y": mpmath.bessely,
        "modified_bessel_k": mpmath.besselk,
    }.items():
        for order in (0, 1):
            want = doubles(*(float(exact(order, point)) for point in points))
            torch.testing.assert_close(getattr(special, f"{name}{order}")(x).cpu(), want, rtol=1e-13, atol=0)


def test_gamma_functions_at_their_poles():
    x = torch.tensor([0.0, -0.0, -1, -2.5, 1, 2, 1e-3, 7.3, 1e4, math.nan])
    matches_cpu(lambda x: (x.lgamma(), x.digamma(), x.polygamma(2), special.zeta(x, x[:, None])), x)


def test_incomplete_gamma_of_a_huge_shape_ends():
    a = doubles(0, 3, 9e4, 2e5, 1e9)[:, None]
    matches_cpu(lambda a, x: (a.igamma(x), a.igammac(x)), a, a + a.sqrt() * doubles(0, 0.2, -1, 3))
    huge = torch.tensor(1e20, device="xla")
    assert huge.igamma(huge).item() == 0.5


def test_polynomials_take_a_degree_for_each_element():
    families = [getattr(special, name) for name in dir(special) if "_polynomial_" in name]
    x, degrees = doubles(-1, -0.3, 0, 0.6, 1, 1.5), doubles(-1, 0, 1, 2.7, 5, 12)[:, None]
    matches_cpu(lambda x, n: [family(x, n) for family in families], x, degrees)


def test_reparameterized_gradients():
    def gradients(x, alpha, beta):
        return torch._standard_gamma_grad(alpha, x * 25), torch._dirichlet_grad(x, alpha, alpha + beta)

    shapes = doubles(0.2, 1.5, 7, 12, 20)
    grid = torch.cartesian_prod(doubles(0.01, 0.3, 0.5, 0.7, 0.99), shapes, shapes)
    matches_cpu(gradients, *grid.T.contiguous())
