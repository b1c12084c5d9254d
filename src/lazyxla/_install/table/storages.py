"""The rows for storages, copies and files."""

from functools import partial

import torch

from lazyxla import _torch_private
from lazyxla._install import (
    moved_modules,
    saving,
    sharing,
    storage_methods,
    tensor_methods,
)
from lazyxla._install.change import Change, Set, Wrap

CHANGES = (
    Change(
        what="`Tensor.is_xla` is a property that looks at the name of the tensor's device.",
        why="PyTorch's own looks for the dispatch key `XLA`, which the device's tensors do not carry.",
        test="test_is_xla_tells_where_a_tensor_lives",
        how=[Set(property(tensor_methods.is_xla), "torch.Tensor.is_xla")],
    ),
    Change(
        what="`UntypedStorage` has methods of lazyxla's own for storages on the device, which cannot be sliced.",
        why="PyTorch's methods allocate or touch memory in C++, where the device has none.",
        test="test_a_storages_method_does_what_it_does_on_the_cpu",
        how=[
            Wrap(storage_methods.construct, "torch.UntypedStorage.__new__"),
            Wrap(storage_methods.to, "torch.UntypedStorage.to"),
            Wrap(storage_methods.new, "torch.UntypedStorage.new"),
            Wrap(storage_methods.clone, "torch.UntypedStorage.clone"),
            Wrap(storage_methods.resize, "torch.UntypedStorage.resize_"),
            Wrap(storage_methods.resizable, "torch.UntypedStorage.resizable"),
            Wrap(storage_methods.share_memory, "torch.UntypedStorage.share_memory_"),
            Wrap(storage_methods.is_shared, "torch.UntypedStorage.is_shared"),
            Wrap(storage_methods.get_item, "torch.UntypedStorage.__getitem__"),
            Wrap(storage_methods.swap_bytes, _torch_private.SWAP_BYTES),
            Wrap(storage_methods.read_file, _torch_private.READ_STORAGE),
            Wrap(storage_methods.write_file, _torch_private.WRITE_STORAGE),
            Wrap(storage_methods.write_record, _torch_private.WRITE_RECORD),
        ],
    ),
    Change(
        what="A storage on the device refuses to swap its address, in the releases of torch that offer that.",
        why="No memory lies at the address, so the values would not follow.",
        test="test_a_storage_refuses_to_swap_its_address",
        how=[Wrap(storage_methods.swap_addresses, f"torch.UntypedStorage.{_torch_private.SWAP_ADDRESSES}")],
        is_needed=_torch_private.STORAGES_HAVE_ADDRESSES,
    ),
    Change(
        what="In torch 2.11, `data_ptr`, and a storage's `fill_` and `copy_`, are lazyxla's own on the device.",
        why="A storage has no address there. PyTorch would take it to be invalid, and safetensors would take a whole "
        "tensor for a part of its storage.",
        test="test_data_pointers_tell_storages_apart",
        how=[
            Wrap(storage_methods.storage_address, "torch.UntypedStorage.data_ptr"),
            Wrap(storage_methods.tensor_address, "torch.Tensor.data_ptr"),
            Wrap(storage_methods.fill, "torch.UntypedStorage.fill_"),
            Wrap(storage_methods.copy, "torch.UntypedStorage.copy_"),
        ],
        is_needed=not _torch_private.STORAGES_HAVE_ADDRESSES,
    ),
    Change(
        what="A device tensor is pickled and copied together with its storage.",
        why="PyTorch takes xla tensors to have no storage, so `torch.save` and `copy` would lose their aliasing.",
        test="test_copies_of_tensors_that_share_a_storage_share_a_new_one",
        how=[
            Wrap(tensor_methods.reduce, _torch_private.REDUCE_TENSOR),
            Wrap(tensor_methods.deepcopy, "torch.Tensor.__deepcopy__"),
        ],
    ),
    Change(
        what="`torch.save` and `torch.load` ask lazyxla about storages on the device, ahead of PyTorch's own entry.",
        why="That entry would allocate the storage in C++.",
        test="test_a_checkpoint_moves_between_devices_by_map_location",
        how=[partial(torch.serialization.register_package, 19, saving.tag_storage, storage_methods.restore)],  # type: ignore[arg-type]
        touches=["torch.serialization._package_registry"],
    ),
    Change(
        what="`torch.save` opens its file after it has pickled the object, and `torch.jit.save` after a check.",
        why="A late error, such as a bad index, would leave the previous checkpoint empty.",
        test="test_a_late_error_spares_the_last_checkpoint",
        how=[
            Wrap(saving.open_archive, _torch_private.OPEN_ARCHIVE),
            Wrap(saving.open_stream, _torch_private.OPEN_STREAM),
            Wrap(saving.save_script, "torch.jit.RecursiveScriptModule.save"),
        ],
    ),
    Change(
        what="DLPack exports a device tensor as a copy on the CPU.",
        why="A write to the device's own buffer would change a value that the graph takes to be fixed.",
        test="test_dlpack_exports_a_copy_and_refuses_to_pretend_otherwise",
        how=[
            Wrap(tensor_methods.dlpack, "torch.Tensor.__dlpack__"),
            Wrap(tensor_methods.dlpack_device, "torch.Tensor.__dlpack_device__"),
            Wrap(tensor_methods.to_dlpack, "torch.utils.dlpack.to_dlpack", "torch.to_dlpack"),
        ],
    ),
    Change(
        what="`multiprocessing` sends a device tensor as a copy.",
        why="Processes share no device memory.",
        test="test_tensors_arrive_on_the_device_and_views_still_share",
        how=[sharing.register],
        touches=["multiprocessing.reduction.ForkingPickler._extra_reducers"],
    ),
    Change(
        what="`sys.modules` has stand-ins for the private modules of earlier releases of lazyxla.",
        why="A pickle names a class or a function by its private module.",
        test="test_public_functions_and_classes",
        how=[moved_modules.add_forwarders],
    ),
)
