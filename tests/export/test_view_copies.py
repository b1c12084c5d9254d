"""The `*_copy` form of every view op exports."""

import pytest
import torch
from torch.export import Dim, export

import lazyxla
from lazyxla._export import view_copies

aten = torch.ops.aten
#: These take sparse, nested or dual tensors, which an export does not have, or serve PyTorch's own tests.
NOT_DENSE = ("indices", "values", "nested", "sparse", "dual", "primal", "_test_")


def calls(x):
    rows, pairs = x.shape[0], x[..., :2].contiguous()
    numbers = torch.complex(x, x * 2)
    return {
        "alias_copy detach_copy squeeze_copy _neg_view_copy": [x[:2]],
        "t_copy": [x[:, 0]],
        "select_copy.int": [x, 2, -1],
        "slice_copy.Tensor": [x, 2, 1, None, 2],
        "narrow_copy": [x, 2, 1, 3],
        "split_copy.Tensor": [x, 4, 2],
        "split_with_sizes_copy": [x, [1, 5], 2],
        "unbind_copy.int squeeze_copy.dim unsqueeze_copy": [x, 1],
        "squeeze_copy.dims": [x, [1, 2]],
        "transpose_copy.int": [x, 0, 2],
        "permute_copy": [x, [2, 0, 1]],
        "diagonal_copy": [x, 1, 1, 2],
        "expand_copy": [x, [2, rows, 3, 6]],
        "unfold_copy": [x, 2, 3, 2],
        "view_copy _reshape_copy": [x.transpose(0, 2), [-1]],
        "_reshape_alias_copy": [x, [rows, 6], [6, 1]],
        "as_strided_copy": [x, [rows, 2], [6, 2], 1],
        "view_copy.dtype": [x, torch.int32],
        "view_as_complex_copy": [pairs],
        "view_as_real_copy _conj_copy": [numbers],
    }


class Copies(torch.nn.Module):
    def forward(self, x):
        results = []
        for names, args in calls(x).items():
            for name in names.split():
                packet, _, overload = name.partition(".")
                results.append(getattr(getattr(aten, packet), overload or "default")(*args))
        return results


def test_every_dense_view_copy_has_a_case():
    names = {op.name().removeprefix("aten::") for op in view_copies.decompositions()}
    cases = {name for names in calls(torch.zeros(3, 1, 6)) for name in names.split()}
    assert {name for name in names if not any(word in name for word in NOT_DENSE)} == cases


@pytest.mark.parametrize("rows", [4, 7])
def test_view_copies_export_with_fixed_and_dynamic_sizes(rows):
    dynamic = None if rows == 4 else [{0: Dim("rows", min=3)}]
    module = lazyxla.export.to_stablehlo(export(Copies(), (torch.randn(4, 1, 6),), dynamic_shapes=dynamic))
    x = torch.randn(rows, 1, 6)
    torch.testing.assert_close(module(x), Copies()(x), check_device=False, rtol=0, atol=0)
