"""No memory lies at the address of a device tensor, so nothing in PyTorch may be left to use that address."""

import copy
import io
import pickle

import pytest
import torch
from harness import matches_cpu

METHODS = {
    "byteswap": lambda memory: memory.byteswap(torch.int32),
    "byteswap of pairs": lambda memory: memory.byteswap(torch.complex64),
    "tolist": lambda memory: memory.tolist(),
    "iterate": list,
    "get": lambda memory: memory[-2],
    "set": lambda memory: memory.__setitem__(3, 9),
    "set a slice": lambda memory: memory.__setitem__(slice(2, 6), 9),
    "fill_": lambda memory: memory.fill_(3).tolist(),
    "copy_": lambda memory: memory.copy_(torch.ones(4).untyped_storage()).tolist(),
    "copy_ to the CPU": lambda memory: torch.UntypedStorage(16).copy_(memory).tolist(),
    "clone": lambda memory: memory.clone().fill_(1).tolist(),
    "deepcopy": lambda memory: copy.deepcopy(memory).tolist(),
    "cpu": lambda memory: memory.cpu().tolist(),
    "float": lambda memory: memory.float().tolist(),
    "repr": lambda memory: repr(memory).splitlines()[:-1],
    "resize_": lambda memory: memory.resize_(32).tolist()[:16],
    "resizable": lambda memory: memory.resizable(),
    "share_memory_": lambda memory: (memory.is_shared(), memory.share_memory_().is_shared()),
}


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("name", METHODS)
def test_a_storages_method_does_what_it_does_on_the_cpu(name):
    def run(device):
        x = torch.tensor([1, 2, 300, -4], dtype=torch.int32).to(device)
        return METHODS[name](x.untyped_storage()), x.tolist()

    assert run("xla") == run("cpu")


def test_a_slice_of_a_storage_is_refused():
    with pytest.raises(RuntimeError, match="cannot be sliced"):
        torch.ones(4).to("xla").untyped_storage()[:8]


def test_a_capsule_holds_a_copy():
    x = torch.arange(3.0).to("xla")
    assert torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)).tolist() == [0, 1, 2]


def test_a_lazy_clone_is_a_copy():
    matches_cpu(lambda x: (x.t()[1:]._lazy_clone().add_(1), x), torch.randn(2, 3))


def test_a_shape_is_read_from_a_tensor():
    matches_cpu(torch._reshape_from_tensor, torch.randn(6), torch.tensor([2, 3]))


def test_a_composite_op_that_reads_addresses_runs_on_the_cpu():
    mask = torch.tensor([True, False, True])
    matches_cpu(torch._rowwise_prune, torch.randn(3, 2), mask, torch.int32, fallbacks=["aten::_rowwise_prune"])


def test_packing_for_quantized_kernels_is_refused():
    with pytest.raises(RuntimeError, match="not quantized"):
        torch.fbgemm_pack_gemm_matrix_fp16(torch.ones(2, 2).to("xla"))


def test_pickle_and_packages_write_the_values():
    x = torch.arange(3.0).to("xla")
    assert pickle.loads(pickle.dumps(x)).tolist() == [0, 1, 2]
    with torch.package.PackageExporter(stream := io.BytesIO()) as exporter:
        exporter.extern("**")
        exporter.save_pickle("data", "x", x)
    stream.seek(0)
    assert torch.package.PackageImporter(stream).load_pickle("data", "x").tolist() == [0, 1, 2]
