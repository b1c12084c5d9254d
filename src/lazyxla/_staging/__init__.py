"""Python traced once and called as one node: compiled regions and control flow. Also JAX interop and export."""
