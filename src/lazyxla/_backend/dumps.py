"""A program as text, StableHLO or HLO. Nothing is run."""

from collections.abc import Mapping

from lazyxla import _jax_private, _settings
from lazyxla._backend.program import Program
from lazyxla._diagnostics import places
from lazyxla._ir import text
from lazyxla._ir.op import Number


def render(program: Program, form: str) -> str:
    """`form` is "stablehlo" or "hlo"."""
    return program.lower().as_text(form, debug_info=_settings.hlo_debug.get())


def bytecode(program: Program) -> bytes:
    return _jax_private.stablehlo_bytecode(program.lower())


def append_to_file(program: Program, numbers: Mapping[int, Number]) -> None:
    """Adds a launch to the file that `XLA_SAVE_TENSORS_FILE` names, if it names one."""
    if path := _settings.dump_file.get():
        form = _settings.dump_format.get().lower()
        graph = text.render(program.graph, numbers, {}) if form == "text" else render(program, form)
        with open(path, "a", encoding="utf-8") as file:
            file.write(f"[ScheduleSyncTensorsGraph]\n{places.current()}\n\n## BEGIN_GRAPH\n{graph}\n## END_GRAPH\n\n")
