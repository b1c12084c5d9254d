"""One program across all devices, divided by XLA's partitioner."""
