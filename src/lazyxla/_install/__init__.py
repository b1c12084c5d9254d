"""Everything that lazyxla changes in PyTorch, in other libraries and in the process.

`table/` lists the changes with their reasons. The other modules hold the code that the rows put in place.
"""
