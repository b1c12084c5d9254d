"""Runs an op on the CPU, for any op or arguments that have no lowering."""

import functools
from collections.abc import Collection
from typing import Any

import torch

from lazyxla import _torch_private
from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.scope import scope
from lazyxla._frontend import device_index, host, rng, storage
from lazyxla._frontend.layout import Symbolic, layout_of
from lazyxla._frontend.mirror import Mirror
from lazyxla._frontend.sizes import dispatch
from lazyxla._ir.nested import flatten
from lazyxla._lowering import schemas
from lazyxla._torch_private import OpOverload, tree_map_only
from lazyxla._torch_private.sparse import parts_of


def kernel(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """`run_on_cpu`, for a call that may have dynamic sizes."""
    try:
        return run_on_cpu(op, *args, **kwargs)
    except Symbolic:
        pass
    return dispatch.run(op, args, kwargs)


def run_on_cpu(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Downloads the op's tensors, runs PyTorch's CPU kernel, and uploads what that returns or writes."""
    schema = _torch_private.schema(op)
    bound = schemas.bind(op, args, kwargs)
    written = [value for value in flatten([bound[name] for name in schemas.written_by(op)]) if value is not None]
    tensors = {id(value): value for value in flatten(list(bound.values())) if isinstance(value, torch.Tensor)}
    for tensor in tensors.values():
        if tensor.dim() > 0 or not tensor.is_cpu or any(tensor is other for other in written):
            for part in parts_of(tensor):
                storage.locate(part)
    scope.refuse_while_tracing(f"{schema.name} would run on the CPU")
    counters[schema.name] += 1
    with events.span(events.FALLBACK, *_explanation(op)):
        return _run(op, bound, [tensor for tensor in tensors.values() if not tensor.is_cpu], written)


def draw_on_cpu(op: OpOverload, unread: Collection[str], args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """Runs a random op that has a CPU generator. Unless it reads a tensor, that is only an upload, and cuts no step."""
    bound = schemas.bind(op, args, kwargs)
    tensors = {name: value for name, value in bound.items() if isinstance(value, torch.Tensor)}
    if tensors.keys() - unread:
        return run_on_cpu(op, *args, **kwargs)
    scope.refuse_while_tracing("A CPU generator would draw on the host")
    with _torch_private.plain_dispatch():
        blanks = {name: host.empty_on_cpu(layout_of(tensor)) for name, tensor in tensors.items()}
        drawn = schemas.call_on("cpu", op, bound | blanks)
    if not schemas.written_by(op):
        return host.upload(drawn)
    storage.write(bound["self"], storage.read(host.upload(drawn))[1])
    return bound["self"]


@functools.cache
def _explanation(op: OpOverload) -> tuple[str, str]:
    name = _torch_private.schema(op).name
    remedy = "Use other ops or dtypes, or give an op of your own a kernel with lazyxla.register_lowering."
    return f"{name} ran on the CPU, because it has no lowering for these arguments", remedy


def _run(op: OpOverload, bound: dict[str, Any], tensors: list[torch.Tensor], written: list[torch.Tensor]) -> object:
    host.compute(tensors)
    with _torch_private.plain_dispatch():
        mirror = Mirror(tensors, whole_storages=op.namespace != "aten" or "as_strided" in op.name())
        bound = tree_map_only(torch.Tensor, mirror.twin, bound)
        if bound.get("device") is not None:
            device_index.check(bound["device"])
        if "generator" in bound and not rng.is_on_host(bound["generator"]):
            bound["generator"] = torch.default_generator.clone_state().manual_seed(rng.draw(bound["generator"]))
        results = schemas.call_on("cpu", op, bound) if bound.get("device") else schemas.call(op, bound)
        for tensor in written:
            mirror.write_back(tensor)
        return tree_map_only(torch.Tensor, mirror.to_device, results)
