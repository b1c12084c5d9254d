"""The lowerings, a file for each op family."""
