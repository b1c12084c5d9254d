"""Gives torchvision's ops their kernels, in a program that imports torchvision."""

import importlib
from types import ModuleType

from lazyxla import _torch_private
from lazyxla._frontend.op_rules import rule_of


def register_kernels(extension: ModuleType) -> None:
    """torchvision can be imported although its ops could not be loaded, and a program can import it anew."""
    if _torch_private.is_op("torchvision::nms") and not rule_of("torchvision::nms").kernels:
        importlib.import_module("lazyxla._frontend.torchvision_ops").register()
