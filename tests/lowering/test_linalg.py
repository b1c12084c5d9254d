import pytest
import torch
from harness import counting, matches_cpu
from torch import linalg


def test_info_says_where_a_factorisation_failed():
    a = torch.stack([torch.eye(3), torch.diag(torch.tensor([1.0, 0, 1])), torch.diag(torch.tensor([1.0, 2, -1]))])

    def infos(a):
        factor, info = linalg.cholesky_ex(a)
        return factor[0], info, linalg.inv_ex(a).info, linalg.lu_factor_ex(a).info, linalg.solve_ex(a, a).info

    matches_cpu(infos, a)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (linalg.cholesky, "minor of order 2"),
        (linalg.inv, "diagonal element 2 is zero"),
        (lambda a: linalg.solve(a, a), "diagonal element 2 is zero"),
        (lambda a: linalg.svdvals(a * torch.nan), "non-finite"),
    ],
)
def test_failure_raises_at_the_read(function, message):
    with counting() as cost:
        result = function(torch.ones(2, 2, device="xla"))
    assert cost.executions == 0
    with pytest.raises(linalg.LinAlgError, match=message):
        result.cpu()


def test_determinant_gradient_in_either_layout():
    def gradients(a):
        results = [function(x) for x in (a, a.mT) for function in (linalg.det, lambda x: linalg.slogdet(x)[1])]
        return results, [torch.autograd.grad(result, a) for result in results]

    matches_cpu(gradients, torch.randn(3, 3, dtype=torch.float64, requires_grad=True))


def test_matrix_exp_across_scales():
    a = torch.randn(3, 3, dtype=torch.float64)
    matches_cpu(linalg.matrix_exp, torch.stack([0 * a, 1e-3 * a, 5 * a, 1e6 * (a - a.T), torch.nan * a]))


def test_lstsq_gives_the_shortest_solution():
    def run(tall, b):
        deficient = torch.cat([tall, tall[..., :1]], -1)
        solve = torch.linalg.lstsq
        wide = solve(deficient.mT, b[:, :4], 1e-9, driver="gelsd")
        return tuple(solve(tall, b)), tuple(solve(tall, b[..., 0])), tuple(wide)

    # The CPU's solutions of tall systems are views of LAPACK's taller buffer, with its gaps. The device's have none.
    tall_solutions = (0, 4)
    matches_cpu(run, torch.randn(2, 6, 3).double(), torch.randn(2, 6, 2).double(), other_strides=tall_solutions)
