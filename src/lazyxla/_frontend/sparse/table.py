"""Gives each op on sparse tensors its kernel."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from lazyxla import _torch_private
from lazyxla._frontend import fallback, kernel_table, storage
from lazyxla._frontend.op_rules import DEVICE_KEY, rule_of
from lazyxla._frontend.sizes import exact
from lazyxla._frontend.sizes.interception import interception
from lazyxla._frontend.sizes.selections import dynamic_shapes
from lazyxla._ir.nested import flatten, map_to_lists
from lazyxla._lowering import schemas
from lazyxla._lowering.registry import Unsupported, qualify
from lazyxla._torch_private.sparse import is_sparse

Function = TypeVar("Function", bound=Callable[..., Any])

#: How the dispatch keys for each kind of tensor begin.
DENSE, COO, COMPRESSED = "", "Sparse", "SparseCsr"

#: The CPU's kernels for these touch no memory, and only call other ops. A name without a dot has all its overloads.
_OF_BOTH = """_nnz _to_dense _to_sparse _to_sparse_csc _to_sparse_csr add.Tensor add_.Tensor clone copy_ dense_dim empty
    empty_like is_pinned mm mul.Tensor mul_.Tensor resize_as_sparse_ sparse_dim sum.default threshold_backward values
    zero_"""
_ON_EACH_VALUE = """_conj_physical abs angle asin asinh atan atanh ceil conj_physical deg2rad erf erfinv expm1 floor
    frac isinf isnan isneginf isposinf log1p nan_to_num neg rad2deg relu round sgn sign signbit sin sinh sqrt tan tanh
    trunc"""
_PORTABLE = {
    DENSE: "_to_sparse _to_sparse_csc _to_sparse_csr",
    COO: f"""{_OF_BOTH} _coalesced_ _dimI _dimV _indices _sparse_broadcast_to _sparse_coo_tensor_with_dims
        _sparse_coo_tensor_with_dims_and_tensors _values any cat copy_sparse_to_sparse_ div div_ floor_divide
        floor_divide_ indices is_coalesced mv narrow_copy native_norm norm permute pow sparse_resize_
        sparse_resize_and_clear_ sub sub_ sum unsqueeze view_as_complex view_as_real zeros""",
    COMPRESSED: f"""{_OF_BOTH} ccol_indices col_indices crow_indices fill_ mul mul_ resize_ row_indices select
        select_copy sparse_mask""",
}
#: These give a tensor's own parts or facts, and are called so often that nothing should stand in front of them.
_ACCESSORS = """_indices _nnz _values ccol_indices col_indices crow_indices dense_dim indices is_coalesced row_indices
    sparse_dim values"""
_ACROSS_DEVICES = ("aten::copy_", "aten::copy_sparse_to_sparse_", "aten::empty_like", "aten::resize_as_sparse_")


def sparse_kernel(name: str, *kinds: str) -> Callable[[Function], Function]:
    """Makes a function the op's kernel for these kinds of tensor. `Unsupported` sends a call to the CPU."""

    def add(function: Function) -> Function:
        for kind in kinds:
            kernel_table.declare(name, functools.partial(_run, qualify(name), function), kind + DEVICE_KEY)
        return function

    return add


def require(condition: object) -> None:
    """Leaves a call to the CPU, which raises its own error if the arguments are bad."""
    if not condition:
        raise Unsupported("these sparse arguments")


@_torch_private.hide_from_dynamo
def on_any_device(name: str, kind: str, /, *args: object, **kwargs: object) -> Any:
    """Calls the CPU's kernel for this kind of tensor, which must touch no memory."""
    try:
        return _kernel_of_the_cpu(name, kind)(*args, **kwargs)
    except RuntimeError as error:
        # For some arguments it calls a helper that goes around the dispatcher, and has no form for this device.
        require("DispatchStub" not in str(error))
        raise


@functools.cache
def _kernel_of_the_cpu(name: str, kind: str) -> Callable[..., Any]:
    return _torch_private.registered_kernel(_torch_private.find_op(qualify(name)), f"{kind}CPU")


@_torch_private.hide_from_dynamo
def _run(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    op = _torch_private.find_op(name)
    if name not in _ACROSS_DEVICES:
        for operand in flatten([*args, *kwargs.values()]):
            if isinstance(operand, Tensor) and not storage.is_xla(operand) and (operand.ndim or is_sparse(operand)):
                raise storage.wrong_device(operand)
    if interception.is_on and not schemas.written_by(op):
        args = tuple(map_to_lists(_with_fixed_sizes, args))
    # PyTorch keeps the number of a sparse tensor's entries as a plain integer.
    with contextlib.suppress(Unsupported), dynamic_shapes(False):
        return function(*args, **kwargs)
    return fallback.run_on_cpu(op, *args, **kwargs)


def _with_fixed_sizes(value: object) -> object:
    if isinstance(value, Tensor):
        return value if is_sparse(value) or value.is_cpu else exact.copy(value)
    return exact.number(value)


@_torch_private.hide_from_dynamo
def _on_the_cpu(name: str, /, *args: object, **kwargs: object) -> object:
    return fallback.kernel(_torch_private.find_op(name), *args, **kwargs)


def declare_the_rest() -> None:
    """Each op with a sparse kernel on the CPU needs one here, or the dispatcher might take the dense form."""
    for name in _PORTABLE[DENSE].split():
        for schema in _torch_private.overload_schemas(qualify(name)):
            if _torch_private.has_kernel(overload := _torch_private.full_name(schema), "CPU"):
                sparse_kernel(overload, DENSE)(functools.partial(on_any_device, overload, DENSE))
    for kind in COO, COMPRESSED:
        portable = {*_PORTABLE[kind].split(), *_ON_EACH_VALUE.split(), *(f"{x}_" for x in _ON_EACH_VALUE.split())}
        for name in _torch_private.ops_with_kernel(f"{kind}CPU"):
            if not name.startswith("aten::") or kind + DEVICE_KEY in rule_of(name).kernels:
                continue
            packet, _, overload = name.removeprefix("aten::").partition(".")
            theirs = functools.partial(on_any_device, name, kind)
            if packet in _ACCESSORS.split():
                kernel_table.declare(name, theirs, kind + DEVICE_KEY)
            elif packet in portable or f"{packet}.{overload or 'default'}" in portable:
                sparse_kernel(name, kind)(theirs)
            else:
                kernel_table.declare(name, functools.partial(_on_the_cpu, name), kind + DEVICE_KEY)


def register_fallbacks() -> None:
    """For the ops of other libraries, and for the CPU's error where an op takes no sparse tensor."""
    for kind in COO, COMPRESSED:
        kernel_table.library("_").fallback(_torch_private.hide_from_dynamo(fallback.kernel), kind + DEVICE_KEY)
