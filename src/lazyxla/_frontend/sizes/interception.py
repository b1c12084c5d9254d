"""Steps in front of the kernels that cannot take dynamic sizes, most of which are PyTorch's own, in C++.

A kernel that records an op notices a dynamic size by itself. `interpolate` or a gradient formula would fail before it.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.library import Library

from lazyxla import _torch_private
from lazyxla._frontend import xla_keys
from lazyxla._frontend.op_rules import AUTOGRAD_KEY, DEVICE_KEY, rule_of
from lazyxla._frontend.sizes import cpu_operands, dispatch, exact, padded
from lazyxla._frontend.sizes.exact import Args, Kwargs
from lazyxla._frontend.sizes.rule_table import rule_name
from lazyxla._frontend.sizes.shortcuts import skipping_shortcuts
from lazyxla._frontend.sizes.sym_node import SYMBOLIC, SizeNode
from lazyxla._lowering import schemas
from lazyxla._torch_private import OpOverload, find_op, has_kernel

Kernel = Callable[..., object]
#: Takes over a call with dynamic sizes. It gets the op, the kernel that would have run, and the arguments.
Handler = Callable[[OpOverload, Kernel, Args, Kwargs], object]

#: The kernels that these already have take dynamic sizes, or do not look at sizes.
_NATIVE = frozenset(
    """alias detach detach_ t t_ transpose transpose_ unsqueeze unsqueeze_ as_strided_ to contiguous type_as
    result_type set_data data requires_grad_ retain_grad _backward _fw_primal _make_dual _unpack_dual
    _has_compatible_shallow_copy_type _has_same_storage_numel lift_fresh lift pin_memory is_pinned _conj _neg_view conj
    resolve_conj resolve_neg real imag numpy_T mT mH matrix_H expand_as view_as reshape_as _autocast_to_full_precision
    _autocast_to_reduced_precision record_stream nonzero _unique _unique2 unique_dim unique_consecutive
    unique_dim_consecutive""".split()  # noqa: SIM905
)
#: These return no tensor, but count their argument's elements in C++.
_READS = ("is_nonzero", "item")
#: Where PyTorch's decompositions of these ask whether a size is 0 or 1, their general path is right for it too.
_WITH_SHORTCUTS = frozenset(
    """linear matmul dropout feature_dropout alpha_dropout layer_norm group_norm rms_norm
    _scaled_dot_product_attention_math scaled_dot_product_attention conv1d conv2d conv3d cross_entropy_loss nll_loss_nd
    nll_loss embedding_backward adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d flatten
    value_selecting_reduction_backward gather_backward index_select_backward""".split()  # noqa: SIM905
)
#: The gradient formulas of these cannot take dynamic sizes, so the ops stay lazy only where no gradient is needed.
_FIXED_FOR_GRADIENT = frozenset(
    """median nanmedian segment_reduce cholesky cholesky_inverse triangular_solve linalg_lu_solve linalg_matrix_exp
    linalg_eig linalg_qr _linalg_svd linalg_lu_factor_ex linalg_lu lu_unpack linalg_householder_product
    _linalg_solve_ex _linalg_det _linalg_slogdet""".split()  # noqa: SIM905
)


def _has_dynamic_size(values: Iterable[object]) -> bool:
    for value in values:
        if isinstance(value, Tensor):
            if padded.is_symbolic(value):
                return True
        elif type(value) is list or type(value) is tuple:
            if _has_dynamic_size(value):
                return True
        elif isinstance(value, SYMBOLIC) and isinstance(value.node, SizeNode):
            return True
    return False


def _guarded(op: OpOverload, key: str, original_key: str, handler: Handler) -> tuple[str, Kernel]:
    """A kernel for `key` that sends calls with dynamic sizes to `handler`, and all others where they went before."""
    ours = rule_of(op.name()).kernels.get(key)
    original = ours.function if ours else _torch_private.registered_kernel(op, original_key)

    def kernel(*args: object, **kwargs: object) -> object:
        if _has_dynamic_size(args) or (kwargs and _has_dynamic_size(kwargs.values())):
            return handler(op, original, args, kwargs)
        return original(*args, **kwargs)

    return key, _torch_private.hide_from_dynamo(kernel)


def _below_autograd(op: OpOverload, original: Kernel, args: Args, kwargs: Kwargs) -> object:
    return dispatch.run(op, args, kwargs)


def _fixed_for_gradient(op: OpOverload, original: Kernel, args: Args, kwargs: Kwargs) -> object:
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args):
        return exact.run_on_views(op, original, args, kwargs)
    return original(*args, **kwargs)


def _decompose(op: OpOverload, original: Kernel, args: Args, kwargs: Kwargs) -> object:
    """Runs an op that is made of other ops, each of which then meets the dynamic size by itself."""
    function = rule_of(op.name()).dynamic_rewrite or original
    try:
        if rule_name(op) not in _WITH_SHORTCUTS:
            return function(*args, **kwargs)
        with skipping_shortcuts():
            return function(*args, **kwargs)
    except Exception as error:
        if not dispatch.is_refusal(error):
            raise
    return exact.run_on_views(op, original, args, kwargs)


def _kernels_for(name: str) -> Iterator[tuple[str, Kernel]]:
    """The kernels to put in front of this op's, each with its dispatch key."""
    packet = name.removeprefix("aten::").partition(".")[0]
    if packet in _NATIVE or "Dimname" in name:
        return
    op, rule = find_op(name), rule_of(name)
    schema = _torch_private.schema(op)
    if packet not in _READS and not any(map(schemas.holds_tensors, schema.returns)):
        return
    if schemas.decomposes_above_autograd(name):
        for key in (AUTOGRAD_KEY, DEVICE_KEY):
            yield _guarded(op, key, "CompositeImplicitAutograd", _decompose)
        return

    explicit_key = next((key for key in _torch_private.EXPLICIT_KEYS if has_kernel(name, key)), None)
    if rule.needs_fixed_sizes(DEVICE_KEY) or (explicit_key and DEVICE_KEY not in rule.kernels):
        yield _guarded(op, DEVICE_KEY, explicit_key or DEVICE_KEY, _below_autograd)
    if rule.needs_fixed_sizes(AUTOGRAD_KEY):
        yield _guarded(op, AUTOGRAD_KEY, "Autograd", _decompose)
        return
    is_out = any(argument.is_out for argument in schema.arguments)
    if is_out or packet.startswith("_foreach_") or not has_kernel(name, "Autograd"):
        return
    if rule.dynamic_rewrite:
        yield _guarded(op, AUTOGRAD_KEY, "Autograd", _decompose)
    elif dispatch.rule_for(op) is None and not rule.dynamic_view:
        yield _guarded(op, AUTOGRAD_KEY, "Autograd", exact.run_on_views)
    elif name.removeprefix("aten::") in _FIXED_FOR_GRADIENT:
        yield _guarded(op, AUTOGRAD_KEY, "Autograd", _fixed_for_gradient)


@functools.cache
def _all_kernels() -> list[tuple[str, str, Kernel]]:
    names = [name for name in _torch_private.all_op_names() if name.startswith("aten::")]
    return [(name, key, kernel) for name in names for key, kernel in _kernels_for(name)]


class Interception:
    """Kernels in front of thousands of ops. They slow every call, so they wait for the first dynamic size."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._library: Library | None = None

    @property
    def is_on(self) -> bool:
        return self._library is not None

    def start(self) -> None:
        """Puts the kernels in place. Whatever makes a dynamic size calls this first."""
        with self._lock:
            if self._library is None:
                library = Library("aten", "IMPL")
                for name, key, guard in _all_kernels():
                    if ours := rule_of(name).kernels.get(key):
                        ours.guard = guard
                    else:
                        _torch_private.add_kernel(library, name, key, guard)
                xla_keys.forward_aten_again()
                cpu_operands.start()
                self._library = library
        # After a write to its base, autograd otherwise rebuilds a view's gradient with `as_strided`, which reads sizes.
        _torch_private.replay_views_in_backward(True)

    def stop(self) -> None:
        """Goes back to the kernels of a program with no dynamic sizes. Tests use it, to be independent."""
        with self._lock:
            if self._library is not None:
                _torch_private.remove_kernels(self._library)
                self._library = None
                for name, key, _ in _all_kernels():
                    if ours := rule_of(name).kernels.get(key):
                        ours.guard = None
                cpu_operands.stop()
                _torch_private.replay_views_in_backward(False)


interception = Interception()
