"""The rows for dynamic sizes."""

from lazyxla import _torch_private
from lazyxla._frontend.sizes import python_numbers
from lazyxla._install import (
    size_patches,
)
from lazyxla._install.change import Change, Set, Wrap

CHANGES = (
    Change(
        what="`SymInt`, `SymFloat` and `SymBool` format, divide and convert as Python's numbers do, for our sizes.",
        why="A dynamic size stands where programs expect an `int`. PyTorch makes the objects, so no subclass can.",
        test="test_numbers_format_compare_and_convert_as_pythons_do",
        how=[python_numbers.install],
        touches=["torch.SymInt.__*__", "torch.SymFloat.__*__", "torch.SymBool.__format__", "torch.SymBool.__float__"],
    ),
    Change(
        what="A comparison of dynamic sizes is read where a function takes only a `bool`.",
        why="Transformers passes such a comparison as `is_causal`.",
        test="test_a_comparison_of_dynamic_sizes_is_a_bool_to_attention",
        how=[Set(size_patches.attribute_of_condition, "torch.SymBool.__getattr__")],
    ),
    Change(
        what="`Tensor.tolist`, and batch norm's check of its batch size, take a tensor with a dynamic size.",
        why="PyTorch's own forms ask for a fixed number of elements.",
        test="test_tolist_and_batch_norm_take_a_dynamic_size",
        how=[
            Set(size_patches.ToList(), "torch.Tensor.tolist"),
            Wrap(size_patches.verify_batch_size, _torch_private.VERIFY_BATCH_SIZE),
        ],
    ),
)
