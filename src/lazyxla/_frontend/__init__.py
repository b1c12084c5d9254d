"""The `xla` device: plain tensors whose kernels record ops into the graph."""
