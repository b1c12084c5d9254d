"""Writes the graph of some tensors to a file."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from lazyxla import _settings
from lazyxla._backend import dumps
from lazyxla._frontend import inspection

_serials = itertools.count()


def save_tensors_graph(save_dir: str | os.PathLike[str], name: str, tensors: Sequence[Tensor]) -> None:
    """Writes what is pending for these tensors to a new file, in the form that `XLA_SAVE_TENSORS_FMT` names."""
    form = _settings.dump_format.get().lower()
    text = inspection.graph_text(tensors) if form == "text" else dumps.render(inspection.program_of(tensors), form)
    Path(save_dir, f"{name}-{os.getpid()}-{next(_serials)}.{form}").write_text(text, encoding="utf-8")
