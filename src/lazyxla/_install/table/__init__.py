"""Every change that lazyxla makes to PyTorch, JAX, other libraries and the process, with its reason and its test.

To add a patch, write its function in a module of `_install`, add a row to a module here, and run
`python tests/install/page.py`, which writes the rows into docs/process.md. No patch may change what CPU tensors
compute.
"""

from lazyxla._install.change import MadeBy
from lazyxla._install.table import (
    device,
    distributed,
    dynamo,
    other_libraries,
    other_moments,
    outside_ops,
    process,
    services,
    sizes,
    sparse,
    storages,
    training,
)

#: In the order in which they are made. A comment on a row says where the order matters.
CHANGES = (
    *device.CHANGES,
    *outside_ops.CHANGES,
    *services.CHANGES,
    *training.CHANGES,
    *sparse.CHANGES,
    *distributed.CHANGES,
    *storages.CHANGES,
    *sizes.CHANGES,
    *dynamo.CHANGES,
    *other_libraries.CHANGES,
    *process.CHANGES,
    *other_moments.CHANGES,
)


def install() -> None:
    """Makes the changes, in order. The last line of `import lazyxla` is its one call."""
    for change in CHANGES:
        if change.is_needed and not isinstance(change.how, MadeBy):
            for step in change.how:
                step()
