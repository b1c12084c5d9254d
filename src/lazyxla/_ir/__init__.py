"""Ops and graphs as immutable values. Of PyTorch they know only its dtypes, and of JAX nothing."""
