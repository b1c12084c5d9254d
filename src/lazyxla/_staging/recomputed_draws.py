"""Random ops under a checkpoint in compiled code, which must draw the same numbers in both passes.

PyTorch wraps each in an op that keeps or restores the random state, but only for the devices that it has built in.
"""

import torch
from torch import Tensor, fx

from lazyxla import _torch_private
from lazyxla._frontend import device_module
from lazyxla._torch_private import dynamo


def spell_out(module: fx.GraphModule) -> None:
    """Replaces those wrappers by the plain op, between calls that read and set the device's random state."""
    graph = module.graph
    keeping = [node for node in graph.nodes if dynamo.keeps_random_state(node) and _is_on_the_device(node)]
    resuming = [node for node in graph.nodes if dynamo.resumes_random_state(node) and _is_on_the_device(node)]
    for node in keeping:
        with graph.inserting_before(node):
            results = graph.call_function(device_module.get_rng_state), _plain_op(node, node.args)
        for pick in list(node.users):
            results[pick.args[1]].meta = pick.meta
            pick.replace_all_uses_with(results[pick.args[1]])
            graph.erase_node(pick)
        graph.erase_node(node)
    for node in resuming:
        with graph.inserting_before(node):
            present_state = graph.call_function(device_module.get_rng_state)
            graph.call_function(device_module.set_rng_state, node.args[:1])
            result = _plain_op(node, node.args[1:])
            graph.call_function(device_module.set_rng_state, (present_state,))
        node.replace_all_uses_with(result)
        graph.erase_node(node)
    if keeping or resuming:
        module.recompile()


def _plain_op(wrapper: fx.Node, call: tuple[fx.node.Argument, ...]) -> fx.Node:
    op, *args = call
    assert callable(op)
    return wrapper.graph.call_function(op, tuple(args), wrapper.kwargs)


def _is_on_the_device(wrapper: fx.Node) -> bool:
    if named := wrapper.kwargs.get("device"):
        return torch.device(str(named)).type == "xla"
    values = _torch_private.tree_leaves([node.meta.get("val") for node in wrapper.all_input_nodes])
    return any(isinstance(value, Tensor) and value.device.type == "xla" for value in values)
