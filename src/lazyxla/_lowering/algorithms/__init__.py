"""The computations on arrays that op families are built from. Nothing here registers a lowering."""
