"""The rows for sparse tensors. They follow those of `training`, so that the dense form of SGD is the device's own."""

from lazyxla._frontend.sparse import table
from lazyxla._install import sparse_optimizers
from lazyxla._install.change import Change, Wrap
from lazyxla._torch_private import sparse

CHANGES = (
    Change(
        what="Sparse tensors on the device get a fallback.",
        why="An op that has no kernel for them then runs on the CPU, or raises the CPU's error.",
        test="test_other_sparse_ops_run_on_the_cpu",
        how=[table.register_fallbacks],
    ),
    Change(
        what="On the device, Adagrad, SparseAdam and SGD with momentum take sparse gradients in forms of their own.",
        why="In PyTorch's forms the number of distinct rows shapes the tensors, so each step would have to read it.",
        test="test_a_table_trains_in_one_program_a_step",
        how=[
            Wrap(sparse_optimizers.adagrad, "torch.optim.adagrad.adagrad"),
            Wrap(sparse_optimizers.sparse_adam, sparse.SPARSE_ADAM),
            Wrap(sparse_optimizers.sgd, "torch.optim.sgd.sgd"),
        ],
    ),
)
