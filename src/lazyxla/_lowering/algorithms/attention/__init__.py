"""Scaled dot-product attention, in memory that is linear in the length.

`problem` has what every form takes. `blocked` is the form that runs anywhere, `cudnn` and `pallas` call the kernels of
a GPU and of a TPU, and `choice` decides among the three.
"""
