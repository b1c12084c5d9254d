"""Bounded dynamic shapes: a buffer padded to its bound, and sizes that are scalars in the graph."""
