"""`make accelerator`: the most telling tests and two benchmarks, on the device that the machine has."""
