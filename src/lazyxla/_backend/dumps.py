"""The graph behind nodes, as text, StableHLO or HLO. Nothing is run."""

from lazyxla import _jax_private, _settings
from lazyxla._backend.program import Program
from lazyxla._diagnostics import places
from lazyxla._ir import text
from lazyxla._ir.cut import Cut


def render(program: Program, form: str) -> str:
    """`form` is "stablehlo" or "hlo"."""
    return program.lower().as_text(form, debug_info=_settings.hlo_debug.get())


def bytecode(program: Program) -> bytes:
    return _jax_private.stablehlo_bytecode(program.lower())


def append_to_file(cut: Cut, program: Program) -> None:
    """For `XLA_SAVE_TENSORS_FILE`."""
    if path := _settings.dump_file.get():
        form, roots = _settings.dump_format.get().lower(), [cut.nodes[slot] for slot in cut.outputs]
        graph = text.render(roots, {}) if form == "text" else render(program, form)
        with open(path, "a", encoding="utf-8") as file:
            file.write(f"[ScheduleSyncTensorsGraph]\n{places.current()}\n\n## BEGIN_GRAPH\n{graph}\n## END_GRAPH\n\n")
