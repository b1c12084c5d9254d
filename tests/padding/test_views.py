"""Reading and writing through views of a storage whose sizes change."""

import torch
from padding.helpers import matches_cpu_at_each_size, table


#: Each takes a tensor of shape [n, 4, n + 1].
@table(
    "steps merged diagonal bits",
    row=lambda x, n: x[n - 2],
    last=lambda x, n: x[..., -1],
    element=lambda x, n: x[-1, 2, n - 1],
    tail=lambda x, n: x[2:, 1:3, n - 3 :],
    steps=lambda x, n: x[1::2, ::3, ::3],
    changing_step=lambda x, n: x[:, :, :: n // 2],
    permuted=lambda x, n: x.permute(2, 0, 1)[1:, :-1],
    merged=lambda x, n: x.view(4 * n, n + 1)[3:-2],
    flat=lambda x, n: x.view(-1)[n + 3 : -n : 2],
    refolded=lambda x, n: x.view(n + 1, 2, 2 * n)[1:, 1],
    divided=lambda x, n: x.view(n, 2, 2, n + 1)[:, :, 1],
    diagonal=lambda x, n: x.diagonal(1, 0, 2),
    strided=lambda x, n: x.as_strided((n, 2), (7, 3), n),
    windows=lambda x, n: x.unfold(0, 2, 2),
    bits=lambda x, n: x.detach().view(torch.int32)[1:, :, 2],
    bytes=lambda x, n: x.detach().view(torch.uint8)[:, 1, 4::4],
    pairs=lambda x, n: torch.view_as_complex(x.view(-1, 2))[1:].imag,
)
def test_a_write_through_a_view_reaches_its_base(case):
    def write(new, n):
        x = new(n, 4, n + 1) * 1
        view = case(x, n)
        before = view.clone()
        view.copy_(new(*view.shape) if view.is_floating_point() else new.below(100, *view.shape))
        return before, x

    matches_cpu_at_each_size(write, sizes=(6, 13, 8, 9, 10, 11))


@table(
    "overlapping",
    overlapping=lambda new, n: new(2, n).unfold(1, 3, 1) * 2,
    long_windows=lambda new, n: new(2 * n, 2).unfold(0, n, 2) * 2,
    shifted=lambda new, n: new.constant(n + 1, n).as_strided((n + 1, n), (1, 1), 2) * 2,
    expanded=lambda new, n: new(n, 1).expand(n + 1, n, n + 2)[1:] * 2,
    transposed_base=lambda new, n: (new(n, n + 1).t() * 2)[1:].reshape(-1),
    shift=lambda new, n: (x := new(n, 3) * 1, x[1:].copy_(x[:-1].clone())),
    grown=lambda new, n: new.constant(n, 3).resize_(n + 2, 3)[:n] * 2,
)
def test_views_that_repeat_or_move_elements(case):
    matches_cpu_at_each_size(case)


@table(
    "taken",
    taken=lambda new, n: new(13, 2, 16).diagonal(n - 8, 2, 0) * 2,
    embedded=lambda new, n: (torch.diag_embed(new(2, 3), n, 0, 2), torch.diag_embed(new(n), -n)),
    scattered=lambda new, n: torch.diagonal_scatter(new(2 * n, n + 1), new(n), -n),
)
def test_the_offset_of_a_diagonal_may_change(case):
    matches_cpu_at_each_size(case, sizes=(5, 12, 6, 10, 7, 11))
