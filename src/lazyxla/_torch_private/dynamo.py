"""The private names of `torch.compile`."""

import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch._prims import rng_prims
from torch.fx import GraphModule

from lazyxla._torch_private import skip_frames_of, tree_leaves

#: What `torch.compile` calls with each graph if no backend, or Inductor, is named.
CALL_INDUCTOR = "torch._TorchCompileInductorWrapper.__call__"
#: The dispatch keys that a new higher-order op passes on.
PASSED_KEYS = "torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS"
#: The module in which Dynamo decides what to make of each Python object.
BUILDER = "torch._dynamo.variables.builder"
_ORDERING_OPS = ("streams.fork", "streams.join", "streams.wait_", "streams.record_stream")


def devices_in(graph: torch.fx.GraphModule) -> set[str]:
    """The device types of all tensors in a graph that Dynamo has captured."""
    graphs = (module.graph for module in graph.modules() if isinstance(module, torch.fx.GraphModule))
    values = tree_leaves([node.meta.get("example_value") for each in graphs for node in each.nodes])
    return {value.device.type for value in values if isinstance(value, torch.Tensor)}


def recomputes(graph: torch.fx.GraphModule) -> bool:
    """Whether this is the graph of a gradient, with ops from under `torch.utils.checkpoint`."""
    nodes = graph.graph.nodes
    return any(node.name.startswith("tangents") for node in nodes) and any("recompute" in node.meta for node in nodes)


def through_aot_autograd(
    graph: GraphModule, example_inputs: Sequence[object], compiler: Callable[[GraphModule], Callable[..., object]]
) -> Callable[..., Any]:
    """Dynamo's graph with its gradient, each as a graph of ATen ops that `compiler` has taken."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    return aot_autograd(fw_compiler=lambda aten_graph, _: make_boxed_func(compiler(aten_graph)))(graph, example_inputs)


def forget_streams(graph: torch.fx.GraphModule) -> None:
    """Removes what only orders streams. To plan for it, PyTorch would ask CUDA how long each op takes."""
    for node in list(graph.graph.nodes):
        node.meta.get("custom", {}).pop("stream", None)
        if str(node.target).startswith(_ORDERING_OPS) and not node.users:
            graph.graph.erase_node(node)
    graph.recompile()


def let_higher_order_ops_pass_autocast() -> None:
    """For those that exist and those to come, unless they have a kernel for it. The ops inside them are still cast."""
    key = torch._C._dispatch_key_parse("AutocastPrivateUse1")
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for op in torch._ops._higher_order_ops.values():
        if key not in op.py_kernels:
            op.fallthrough(key)


def keeps_random_state(node: torch.fx.Node) -> bool:
    """Whether this is `(op, *args)` of a checkpoint's forward pass, which gives the random state and the result."""
    return node.target is rng_prims.run_and_save_rng_state


def resumes_random_state(node: torch.fx.Node) -> bool:
    """Whether this is `(state, op, *args)` of a backward pass, which runs a random op again."""
    return node.target is rng_prims.run_with_rng_state


def start_below(function: Callable[..., object]) -> None:
    """Keeps Dynamo from starting a graph at this function. It still traces through it, and compiles what it calls."""
    if inspect.isfunction(function) and not vars(function).get("_torchdynamo_disable"):
        skip_frames_of(function.__code__, and_their_calls=False)


def as_plain_objects(builder: ModuleType, kind: type) -> None:
    """Has Dynamo take instances of `kind` for ordinary Python objects, whatever their base class."""
    original = builder.VariableBuilder._wrap

    def wrap(self: Any, value: object) -> object:
        return self.wrap_user_defined(value) if issubclass(type(value), kind) else original(self, value)

    builder.VariableBuilder._wrap = wrap
