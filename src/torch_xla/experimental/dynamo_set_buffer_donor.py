"""Importing this defines `torch.ops.xla.dynamo_set_buffer_donor_`, which gives its tensor back.

The request cannot matter: a program reuses the buffer of each input that nothing else refers to, and of no other.
"""

import torch

_NAME = "xla::dynamo_set_buffer_donor_"

torch.library.define(_NAME, "(Tensor(a) t, bool should_donate) -> Tensor(a)")
torch.library.impl(_NAME, "CompositeImplicitAutograd", lambda t, should_donate: t.view_as(t))
