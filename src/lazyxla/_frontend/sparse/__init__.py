"""Sparse tensors. Each is PyTorch's own, and its indices and values are dense tensors on the device.

So nothing below this package knows of them. A sparse op is dense ops on those parts, which are recorded and padded like
any others.

    table.py      chooses each op's kernel: one from here, else PyTorch's own if that serves any device, else the CPU
    entries.py    finds, merges and converts the positions of the stored entries
    sums.py       adding, masking and reducing
    products.py   products with a dense matrix
    invariants.py the check that a tensor is coalesced, for those who ask for checks
    gradients.py  the sparse gradient of a bag of embeddings
    optimizers.py steps on sparse gradients that read nothing
"""
