import torch
from harness import matches_cpu


def test_coinciding_rows_and_ties():
    def distances(x):
        results = [
            f(x, p=p) for p in (0, 0.5, 1, 2, 3, torch.inf) for f in (torch.pdist, lambda x, p: torch.cdist(x, x, p))
        ]
        return results, [torch.autograd.grad(result.sum(), x) for result in results]

    matches_cpu(distances, torch.tensor([[1.0, 2], [1, 2], [1, 4], [3, 0]], requires_grad=True))
