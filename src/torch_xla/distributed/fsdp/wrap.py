"""Policies for `auto_wrap_policy`."""

from lazyxla._wrapping import always_wrap_policy, size_based_auto_wrap_policy, transformer_auto_wrap_policy

__all__ = ["always_wrap_policy", "size_based_auto_wrap_policy", "transformer_auto_wrap_policy"]
