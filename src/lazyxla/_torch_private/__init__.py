"""Every use of a private PyTorch name. `_requirements.py` reads this file, to name what a newer torch lacks.

This file has the names that the device cannot do without. A module beside it has those of one feature.
"""

import contextlib
import functools
import gc
import inspect
import operator
import os
import re
import sys
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any, TypeVar

import torch
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.while_loop import while_loop_op
from torch._ops import HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._subclasses import fake_tensor, functional_tensor
from torch.autograd import forward_ad
from torch.fx.experimental import sym_node
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import TreeSpec as TreeSpec
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

_C: Any = torch._C
_aten = torch.ops.aten
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__))
_Tensor = TypeVar("_Tensor", bound=torch.Tensor)
_Function = TypeVar("_Function", bound=Callable[..., object])


# The device's registration

HooksBase: Any = _C._acc.PrivateUse1Hooks
DeviceGuardBase: Any = _C._acc.DeviceGuard
PRIVATE_USE = _C._autograd.DeviceType.PrivateUse1
backend_name: Callable[[], str] = _C._get_privateuse1_backend_name


def register_backend(name: str, module: ModuleType, hooks: object, guard: object) -> None:
    torch.utils.rename_privateuse1_backend(name)
    torch._register_device_module(name, module)
    _C._acc.register_python_privateuseone_hook(hooks)
    _C._acc.register_python_privateuseone_device_guard(guard)


# Ops and their schemas

Schema = torch._C.FunctionSchema
Argument = torch._C.Argument


def schema(op: OpOverload) -> Schema:
    return op._schema


def full_name(found: Schema) -> str:
    """The name with its overload, such as "aten::add.Tensor"."""
    return f"{found.name}.{found.overload_name}" if found.overload_name else found.name


def overload_schemas(qualified_name: str) -> list[Schema]:
    """The schemas of "aten::add" and the like that the dispatcher knows, leaving out TorchScript's own."""
    return [found for found in _C._jit_get_schemas_for_operator(qualified_name) if is_op(full_name(found))]


def is_op(name: str) -> bool:
    return bool(_C._dispatch_has_kernel(name))


def all_op_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def look_up_op(name: str) -> OpOverload:
    """The op with this full name, such as "aten::add.Tensor"."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    op: OpOverload = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    return op


#: `look_up_op` with a cache. Not for a user's op, which may be defined anew.
find_op = functools.cache(look_up_op)


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    return torch._decomp.decomposition_table.get(op)


# Kernels in the dispatcher

#: The keys of PyTorch's decompositions that run below autograd.
EXPLICIT_KEYS = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def has_kernel(name: str, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(name, key))


def has_fallback(key: str) -> bool:
    return bool(_C._dispatch_has_backend_fallback(_C._dispatch_key_parse(key)))


def falls_through(name: str, key: str) -> bool:
    """Whether the op's kernel for this key only passes the call on to the next key."""
    return bool(_C._dispatch_kernel_for_dispatch_key_is_fallthrough(name, key))


def ops_with_kernel(key: str) -> list[str]:
    return torch._C._dispatch_get_registrations_for_dispatch_key(key)


def library_with_kernel(name: str, key: str) -> torch.library.Library | None:
    """The `Library` that registered this kernel, or None if C++ did. PyTorch keeps no list of them."""
    entry = f"{name.replace('::', '/')}/{key}"
    if entry not in torch.library._impls:
        return None
    libraries = (each for each in gc.get_objects() if issubclass(type(each), torch.library.Library))
    return next((library for library in libraries if library.m is not None and entry in library._op_impls), None)


def add_kernel(library: torch.library.Library, name: str, key: str, kernel: Callable[..., object]) -> None:
    """`library.impl` without its bookkeeping, which refuses a second kernel, or a key other than the library's."""
    handle = _C._dispatch_library("IMPL", library.ns, "")
    handle.impl(name, key, kernel, False)
    library._registration_handles.append(torch._library.utils.RegistrationHandle(handle.reset))


@contextlib.contextmanager
def overriding_kernels() -> Iterator[None]:
    """For `add_kernel` in front of another kernel, which the dispatcher would warn about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


def remove_kernels(library: torch.library.Library) -> None:
    """Removes the library's kernels. The kernels that they stood in front of apply again."""
    library._destroy()


def kernel_at(op: OpOverload, key: str) -> Callable[..., Any]:
    """The kernel that `op` has for another dispatch key, callable on the device's tensors."""
    return functools.partial(op._handle.redispatch_boxed, _C.DispatchKeySet(getattr(_C.DispatchKey, key)))


def registered_kernel(op: OpOverload, key: str) -> Callable[..., Any]:
    """The kernel that PyTorch registered for `op` under this key, which may be an alias such as "Autograd"."""
    return functools.partial(op._op_dk, _C._dispatch_key_parse(key))


def composite_kernel(op: OpOverload) -> Callable[..., Any]:
    """PyTorch's own C++ decomposition of a CompositeImplicit op."""
    return registered_kernel(op, "CompositeImplicitAutograd")


COND, WHILE_LOOP = cond_op, while_loop_op


def implement_higher_order(
    op: HigherOrderOperator, ours: Callable[..., object], takes: Callable[[tuple[object, ...]], bool]
) -> None:
    """Makes `ours` the device's form of an op such as `torch.cond`, gradient included, for calls that it `takes`."""
    keys = _C.DispatchKey
    for key, general in (keys.AutogradPrivateUse1, keys.Autograd), (keys.PrivateUse1, keys.CompositeExplicitAutograd):

        def kernel(*args: object, theirs: Callable[..., object] = op.py_kernels[general], **kwargs: object) -> object:
            return ours(*args) if takes(args) and not any(kwargs.values()) else theirs(*args, **kwargs)

        op.py_impl(key)(hide_from_dynamo(kernel))


# Modes, transforms and tracers that are active on this thread

#: A kernel must not reach a subclass's `__torch_function__` again: a lazy module's parameters raise in theirs.
without_subclass_overrides = _C.DisableTorchFunctionSubclass
overrides_are_enabled: Callable[[], bool] = _C._is_torch_function_enabled
without_function_modes = _C.DisableTorchFunction
#: The `__torch_function__` of a subclass that overrides nothing.
no_torch_function = _C._disabled_torch_function_impl
#: Whether `torch.jit.trace` is recording on this thread.
jit_trace_in_progress: Callable[[], bool] = _C._is_tracing
set_key_included: Callable[[str, bool], None] = _C._dispatch_tls_set_dispatch_key_included


def excluding_key(key: str) -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(key))
    return guard


@contextlib.contextmanager
def plain_dispatch() -> Iterator[None]:
    """Hides the enclosed ops from autograd, autocast, functorch and the user's modes."""
    with (
        _disable_current_modes(),
        _C.DisableTorchFunction(),
        _C._DisablePythonDispatcher(),
        _C._DisableAutocast(),
        _C._DisableFuncTorch(),
        torch.no_grad(),
    ):
        yield


@contextlib.contextmanager
def without_jit_trace() -> Iterator[None]:
    """Hides the enclosed ops from `torch.jit.trace`."""
    state = _C._get_tracing_state()
    # The state cannot be set while the tracer's key is excluded, as it is beneath `copy_`.
    with _C._SetExcludeDispatchKeyGuard(_C._dispatch_key_parse("Tracer"), False):
        _C._set_tracing_state(None)
        try:
            yield
        finally:
            _C._set_tracing_state(state)


def through_function_modes(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The tensors as the active `TorchFunctionMode`s would pass them to an op."""
    return [torch.ops.aten.alias.default(x) for x in tensors] if _C._is_torch_function_mode_enabled() else tensors


def function_modes() -> list[object]:
    return torch.overrides._get_current_function_mode_stack()  # type: ignore[no-any-return]


def sets_default_device(mode: object) -> bool:
    return type(mode) is DeviceContext


def is_transformed() -> bool:
    """Whether a dispatch mode, a `torch.func` transform or forward-mode AD is active."""
    return bool(
        _C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    )


def is_traced_by_dynamo(tensor: torch.Tensor) -> bool:
    """Whether this stands in for a tensor under `torch.compile`, with no transform of `torch.func` around it."""
    is_stand_in = isinstance(tensor, fake_tensor.FakeTensor | functional_tensor.FunctionalTensor)
    is_compiled = torch._guards.TracingContext.try_get() is not None and not torch.compiler.is_exporting()
    return is_stand_in and is_compiled and forward_ad._current_level < 0 and not _C._are_functorch_transforms_active()


def without_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside the wrappers of `torch.func`."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


# Tensors, storages and generators

#: A contiguous tensor on the device, over a storage of no bytes.
create_empty_tensor: Callable[[Sequence[int], torch.dtype], torch.Tensor] = _C._acc.create_empty_tensor
_set_storage = kernel_at(_aten.set_.source_Storage_storage_offset, "CPU")
_storage_at = _C._construct_storage_from_data_pointer
_NO_MEMORY = 1 << 62
#: A function and its arguments, as `__reduce__` returns them.
Recipe = tuple[Callable[..., object], tuple[object, ...]]


def set_storage(
    tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, shape: Sequence[int], stride: Sequence[int]
) -> None:
    """Points `tensor` at a storage that is large enough. The CPU's kernel touches no data."""
    _set_storage(tensor, storage, offset, shape, stride)


def wrapper_like(kind: type[_Tensor], shape: Sequence[int], stride: Sequence[int], like: torch.Tensor) -> _Tensor:
    """An instance of a subclass with `__torch_dispatch__`, with no data, and with the dtype and device of `like`."""
    return kind._make_wrapper_subclass(kind, shape, stride, dtype=like.dtype, device=like.device)


def has_own_storage(tensor: torch.Tensor) -> bool:
    return _C._has_storage(tensor) and not has_python_dispatch(tensor)


def has_python_dispatch(tensor: torch.Tensor) -> bool:
    """Whether the tensor is of a subclass with `__torch_dispatch__`, such as a fake tensor or a DTensor."""
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def version_of(tensor: torch.Tensor) -> int:
    """The counter that autograd uses to notice writes. An inference tensor has none, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


TensorTest = Callable[[Sequence[torch.Tensor]], bool]


def like_tensors_test(tensors: Sequence[torch.Tensor]) -> TensorTest:
    """A quick function that compares the types, layouts and `requires_grad` of as many tensors with those of these."""
    guards = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    # The guards would read a dynamic size, and abort the process if that raised.
    return lambda others: not any(map(_is_symbolic, others)) and guards.check(*others)


_is_symbolic = operator.attrgetter("_has_symbolic_sizes_strides")


def count_references(tensors: Sequence[torch.Tensor]) -> list[Iterable[int]]:
    """Columns with each tensor's references, and its storage's, from Python and from C++."""
    storages = list(map(torch.Tensor.untyped_storage, tensors))
    return [
        map(sys.getrefcount, tensors),
        map(weakref.getweakrefcount, tensors),
        map(_C.TensorBase._use_count, tensors),
        map(sys.getrefcount, storages),
        map(_C._storage_Use_Count, map(operator.attrgetter("_cdata"), storages)),
    ]


#: The attributes in which a tensor keeps the hooks on its gradient.
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def copy_flags(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies the conjugate and negative bits."""
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


def address_of(storage: torch.UntypedStorage) -> int:
    """An address that is unique among live storages, and maps no memory."""
    return _NO_MEMORY | id(storage) << 14


SWAP_ADDRESSES = "_swap_data_ptr_"
STORAGES_HAVE_ADDRESSES = hasattr(torch.UntypedStorage, SWAP_ADDRESSES)


if STORAGES_HAVE_ADDRESSES:
    _swap_addresses = getattr(torch.UntypedStorage, SWAP_ADDRESSES)  # As it was before it was patched.

    def claim_bytes(storage: torch.UntypedStorage, device: torch.device, nbytes: int) -> None:
        """Gives a storage of no bytes a size and an address."""
        _swap_addresses(storage, _storage_at(_NO_MEMORY | id(storage) << 14, device, nbytes))  # `address_of`, inlined

    def release_bytes(storage: torch.UntypedStorage, device: torch.device) -> None:
        _swap_addresses(storage, _storage_at(0, device, 0))

else:  # In torch 2.11 the size that a storage reports can only grow, and it has no address.

    def claim_bytes(storage: torch.UntypedStorage, device: torch.device, nbytes: int) -> None:
        set_symbolic_storage(create_empty_tensor((0,), torch.uint8), storage, 0, (nbytes,), (1,))

    def release_bytes(storage: torch.UntypedStorage, device: torch.device) -> None:
        pass


def rebuild_recipe(tensor: torch.Tensor) -> Recipe:
    """How to pickle `tensor` over its storage, as PyTorch does for CPU and CUDA tensors."""
    geometry = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.requires_grad)
    hooks: OrderedDict[int, object] = OrderedDict()
    metadata = torch._utils.get_tensor_metadata(tensor)
    extra = (metadata,) if metadata else ()
    if tensor.dtype in torch.storage._new_dtypes():
        return torch._utils._rebuild_tensor_v3, (tensor.untyped_storage(), *geometry, hooks, tensor.dtype, *extra)
    return torch._utils._rebuild_tensor_v2, (tensor._typed_storage(), *geometry, hooks, *extra)


def identity(generator: torch.Generator) -> int:
    """The address of the C++ generator, which a kernel may get in a new Python object."""
    address: int = generator._cdata  # type: ignore[attr-defined]
    return address


# Symbolic sizes and fake tensors

SymNode: Any = sym_node.SymNode
CannotFake = fake_tensor.UnsupportedFakeTensorException
#: The attribute in which the tensor that stands for a SymInt operand keeps that SymInt.
PLACEHOLDERS_NUMBER = "_wrapped_number"
#: A dispatch key above autograd for which PyTorch has no kernels.
SPARE_KEY = "TESTING_ONLY_GenericMode"
#: `set_` with SymInts, which checks nothing and may grow the storage's nominal size.
set_symbolic_storage = kernel_at(_aten.set_.source_Storage_storage_offset, "Meta")


def is_symbolic(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


def guards_of(size: torch.SymInt) -> list[Any]:
    """What tracing assumed of the sizes in this size's program, as sympy expressions."""
    return [guard.expr for guard in size.node.shape_env.guards]


def fake_mode() -> fake_tensor.FakeTensorMode:
    """A context whose CPU tensors have shapes and strides but no data."""
    return fake_tensor.FakeTensorMode(allow_fallback_kernels=False)


# Autograd


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def has_hooks_for_saved_tensors() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def running_backward() -> str:
    """The name of the autograd node that this thread is running, such as "SumBackward0", or ""."""
    node = _C._current_autograd_node()
    return node.name() if node else ""


def leaf_in_backward() -> torch.Tensor | None:
    """The leaf whose gradient this thread is accumulating, if any."""
    return getattr(_C._current_autograd_node(), "variable", None)


def after_backward(callback: Callable[[], None]) -> None:
    """Calls `callback` at the end of the backward pass that is running."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def replay_views_in_backward(enabled: bool) -> None:
    _C._set_view_replay_enabled(enabled)


# Modules and loss scaling

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
#: The code of a frame in which a module is being called.
MODULE_CALL = torch.nn.Module._call_impl.__code__


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table, which unlike its attributes takes a tensor that is no Parameter."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._buffers


def table_with(module: torch.nn.Module, name: str) -> dict[str, Any]:
    """Where the module keeps this parameter, buffer or plain attribute."""
    return next((table for table in (module._parameters, module._buffers) if name in table), vars(module))


def overflow_flags(scaler: torch.amp.GradScaler) -> list[torch.Tensor]:
    """What the scaler has found out about the gradients since its last `update`."""
    steps = getattr(scaler, "_per_optimizer_states", {}).values()  # A disabled scaler has none.
    return [flag for step in steps for flag in step["found_inf_per_device"].values()]


def forget_step(scaler: torch.amp.GradScaler) -> None:
    """Makes the scaler forget all that it has done since its last `update`."""
    scaler._per_optimizer_states.clear()


def global_module_hooks() -> dict[str, object]:
    """The tables of the hooks that run for every module."""
    return {
        name: x for name, x in vars(torch.nn.modules.module).items() if re.fullmatch("_global_.*ward.*_hooks", name)
    }


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def count_global_step_hooks() -> int:
    module = sys.modules["torch.optim.optimizer"]
    return len(module._global_optimizer_pre_hooks) + len(module._global_optimizer_post_hooks)


# Dynamo


def skip_frames_of(code: CodeType, *, and_their_calls: bool) -> None:
    """Has Dynamo start no graph at this code, and if asked at none that the code calls."""
    frames = _C._dynamo.eval_frame
    below = frames._FrameAction.SKIP if and_their_calls else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, below))


def hide_from_dynamo(function: _Function) -> _Function:
    """Has Dynamo break its graph at this function, and leave alone all that the function calls."""
    if code := getattr(function, "__code__", None):
        skip_frames_of(code, and_their_calls=True)
        vars(function)["_torchdynamo_disable"] = True
    return function


def hide_all_from_dynamo(*namespaces: Mapping[str, object], but: Sequence[str] = ()) -> None:
    """Hides the functions of lazyxla's own in these namespaces, but for those named."""
    for namespace in namespaces:
        for value in namespace.values():
            if (
                inspect.isfunction(value)
                and value.__name__ not in but
                and value.__code__.co_filename.startswith(_OUR_FOLDER)
            ):
                hide_from_dynamo(value)


def assert_later(condition: torch.Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def grouped_mm(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return torch._grouped_mm(a, b, ends)


def float32_precision(backend: str, op: str) -> str:
    """A flag such as "tf32". The public getters raise once the old and the new flags have been mixed."""
    return str(_C._get_fp32_precision_getter(backend, op))


def cudnn_tf32_property() -> Any:
    """The descriptor of `torch.backends.cudnn.allow_tf32`, with its `setter`."""
    return vars(type(torch.backends.cudnn))["allow_tf32"]


# The private functions that `_install/table` wraps

RUN_BACKWARD = ("torch.autograd._engine_run_backward", "torch.autograd.graph._engine_run_backward")
#: Each optimizer's module has imported the function by name.
DEFAULT_OPTIMIZER_FORM = [
    f"{name}._default_to_fused_or_foreach"
    for name, module in list(sys.modules.items())
    if name.split(".")[:2] == ["torch", "optim"] and hasattr(module, "_default_to_fused_or_foreach")
]
SET_PRECISION = (
    "torch._C._set_float32_matmul_precision",
    "torch._C._set_cublas_allow_tf32",
    "torch._C._set_cudnn_allow_tf32",
    "torch._C._set_fp32_precision_setter",
    "torch.backends.cudnn.m.set_flags",
    # Only newer releases have this one.
    *(f"{torch.backends.__name__}.m.{name}" for name in ["_set_fp32_precision_state"] if hasattr(torch.backends, name)),
)
#: Newer releases have moved the function's body.
CHECKPOINT = "torch.utils.checkpoint._checkpoint_without_reentrant_generator" + (
    "_impl" if hasattr(torch.utils.checkpoint, "_checkpoint_without_reentrant_generator_impl") else ""
)
AUTOCAST_INPUTS = "torch.amp.autocast_mode._cast"
ADAFACTOR = "torch.optim._adafactor.adafactor"
SYNC_BATCH_NORM = "torch.nn.modules._functions.SyncBatchNorm.apply"
VERIFY_BATCH_SIZE = "torch.nn.functional._verify_batch_size"
MAKE_FAKE = "torch._subclasses.fake_tensor.FakeTensorConverter.from_real_tensor"
LOAD_LIBRARY = "torch._ops._Ops.load_library"
LOOK_UP_OVERLOADS = "torch._ops._get_packet"
REDUCE_TENSOR = "torch.Tensor._reduce_ex_internal"
SWAP_BYTES = "torch.UntypedStorage._byteswap"
READ_STORAGE = "torch.UntypedStorage._set_from_file"
WRITE_STORAGE = "torch.UntypedStorage._write_file"
WRITE_RECORD = "torch._C.PyTorchFileWriter.write_record"
OPEN_ARCHIVE = "torch.serialization._open_zipfile_writer"
OPEN_STREAM = "torch.serialization._open_file_like"
