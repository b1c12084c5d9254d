"""Exported programs as StableHLO. The saved form is lazyxla's own."""

import os
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from lazyxla import export

Folder = str | os.PathLike[str]


@dataclass
class StableHLOExportOptions:
    """What to save with an export. The last two options are refused.

    The overriding arguments and `inline_all_constant` cannot matter: nothing is run, and numbers are inlined.
    """

    include_human_readable_text: bool = True
    override_tracing_arguments: tuple[object, ...] | None = None
    override_tracing_kwargs: dict[str, object] | None = None
    save_weights: bool = True
    inline_all_constant: bool = True
    export_weights: bool = True
    custom_ops_allowed_in_graph: set[str] = field(default_factory=set)
    export_node_metadata: bool = False


class StableHLOGraphModule:
    """An exported model, which can be called as the model was. It wraps `lazyxla.export.StableHLOModule`."""

    def __init__(self, module: export.StableHLOModule, options: StableHLOExportOptions | None = None) -> None:
        self._module, self._options = module, options or StableHLOExportOptions()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    def evaluate(self, method_name: str, args: tuple[object, ...]) -> Any:
        """Calls the export. Its only method is `forward`."""
        return self._method(method_name)(*args)

    def get_stablehlo_text(self, method_name: str | None = None) -> str:
        """The program as MLIR text."""
        return self._method(method_name).text()

    def get_stablehlo_bytecode(self, method_name: str | None = None) -> bytes:
        """The program as MLIR bytecode."""
        return self._method(method_name).bytecode()

    def save(self, directory_path: Folder, options: StableHLOExportOptions | None = None) -> None:
        """Writes the program and its weights to a folder that `load` reads."""
        options = options or self._options
        with_weights = options.save_weights and options.export_weights
        self._module.save(directory_path, options.include_human_readable_text, with_weights)

    @staticmethod
    def load(directory_path: Folder) -> "StableHLOGraphModule":
        """Reads a folder that `save` wrote."""
        return StableHLOGraphModule(export.load(directory_path))

    def _method(self, name: str | None) -> export.StableHLOModule:
        if name not in (None, "forward"):
            raise ValueError(f"An export has only the method 'forward', not {name!r}")
        return self._module


def exported_program_to_stablehlo(
    exported_model: ExportedProgram, options: StableHLOExportOptions | None = None
) -> StableHLOGraphModule:
    """Converts the result of `torch.export.export`."""
    if options and options.custom_ops_allowed_in_graph:
        raise ValueError(
            "custom_ops_allowed_in_graph is left out. Give the ops kernels with lazyxla.register_lowering."
        )
    if options and options.export_node_metadata:
        raise ValueError("export_node_metadata is left out. The StableHLO's functions are named after their ATen ops.")
    return StableHLOGraphModule(export.to_stablehlo(exported_model), options)


def save_as_stablehlo(
    exported_model: ExportedProgram, stablehlo_dir: Folder, options: StableHLOExportOptions | None = None
) -> None:
    """Converts the result of `torch.export.export`, and saves it to a folder."""
    exported_program_to_stablehlo(exported_model, options).save(stablehlo_dir)


def save_torch_model_as_stablehlo(
    torchmodel: torch.nn.Module, args: tuple[object, ...], path: Folder, options: StableHLOExportOptions | None = None
) -> None:
    """Exports the model for these example arguments, and saves it to a folder."""
    save_as_stablehlo(torch.export.export(torchmodel, tuple(args)), path, options)
