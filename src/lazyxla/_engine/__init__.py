"""Owns the pending graph: records nodes, cuts them into programs, runs those, and recovers from their failures."""
