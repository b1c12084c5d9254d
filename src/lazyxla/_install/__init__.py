"""Everything that lazyxla changes in PyTorch, in other libraries and in the process."""
