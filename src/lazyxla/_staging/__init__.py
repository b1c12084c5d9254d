"""Python that is traced once and then recorded as one node: `torch.compile`, control flow and JAX functions."""
