"""The exceptions and warnings of lazyxla's own. Mistakes that the CPU also refuses raise the CPU's."""


class CompileError(RuntimeError):
    """XLA could not compile the pending graph. Nothing was run, and every tensor is as it was."""


class LoweringWarning(UserWarning):
    """A lowering failed on valid arguments, which is a bug in it. The op ran on the CPU instead."""
