"""Compiles cuts of the graph, runs them, and moves data to and from the device."""
