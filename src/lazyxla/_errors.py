"""The exceptions and warnings of lazyxla's own. Mistakes that the CPU also refuses raise the CPU's."""


class CompileError(RuntimeError):
    """XLA could not compile the pending graph. Nothing was run, and every tensor is as it was."""


class LoweringWarning(UserWarning):
    """A lowering failed on valid arguments, which is a bug in it. The op ran on the CPU instead."""


class RecompileWarning(UserWarning):
    """A loop keeps compiling new programs. The message names what changes."""


class MismatchError(AssertionError):
    """Under `check_ops`, an op gave another result on the device than on the CPU."""


class CaptureError(RuntimeError):
    """A captured function's Python no longer does what its replays have been doing. The message names the line."""


class ExportError(RuntimeError):
    """A program cannot be exported, or a saved export cannot be read."""
