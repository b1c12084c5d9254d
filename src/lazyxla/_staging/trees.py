"""Takes the tensors out of a user's nested tuples, lists and dicts, and puts other values in their places."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from lazyxla._torch_private import TreeSpec, tree_flatten, tree_unflatten


class TreeTemplate(NamedTuple):
    """A tree without its tensors: of `{"x": tensor, "scale": 2}`, the keys and the 2."""

    structure: TreeSpec
    #: The leaves that are no tensors, and their positions among all leaves. Their types tell 1 from 1.0 and True.
    constants: tuple[object, ...]
    positions: tuple[int, ...]
    types: tuple[type, ...]

    def fill(self, values: Iterable[object]) -> Any:
        """The tree, with `values` in the places of its tensors."""
        leaves = list(values)
        for position, constant in zip(self.positions, self.constants):
            leaves.insert(position, constant)
        return tree_unflatten(leaves, self.structure)


def split_tree(tree: object) -> tuple[list[Tensor], TreeTemplate]:
    """The tree's tensors in order, and all else about the tree."""
    leaves, structure = tree_flatten(tree)
    positions = tuple(position for position, leaf in enumerate(leaves) if not isinstance(leaf, Tensor))
    constants = tuple(leaves[position] for position in positions)
    template = TreeTemplate(structure, constants, positions, tuple(map(type, constants)))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], template
