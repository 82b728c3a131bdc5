"""Leaves in floating point what torch's FX quantization has observed but cannot quantize.

`prepare_fx` goes by the names of operators and never sees a value. So it also observes the `+` of two sizes, the
`view` of a mask, and a view that is written to, where a quantized copy would swallow the write.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, fx, nn

from astfx.analysis.effects import Effects, rules
from astfx.analysis.effects.present import PresentEffects
from astfx.analysis.operators import row_of
from astfx.ir import ops
from astfx.ir.nodes import calls, first_argument
from astfx.passes.shielding import SOURCE
from astfx.torch_private import quantization

# The first operand and the result of these operators are floats.
_ON_FLOATS = frozenset(
    "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d batch_norm layer_norm group_norm "
    "instance_norm rms_norm softmax gelu silu elu leaky_relu hardswish hardsigmoid prelu dropout avg_pool1d avg_pool2d "
    "avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d scaled_dot_product_attention".split()
)
# These give floats if any operand holds them,
_PROMOTING = frozenset("add sub mul div truediv pow matmul bmm cat stack".split())
# and these if the first one does.
_KEEPING = frozenset(
    "relu relu6 hardtanh sigmoid tanh clamp exp neg rsqrt sum mean view reshape flatten permute transpose contiguous "
    "squeeze unsqueeze repeat repeat_interleave expand clone detach chunk split unbind getitem pad roll interpolate "
    "max_pool1d max_pool2d max_pool3d pixel_shuffle pixel_unshuffle narrow masked_fill".split()
)
_LAYERS_ON_FLOATS = (
    nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d,
    nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d,
    nn.LayerNorm, nn.GroupNorm, nn.PReLU, nn.RNNCellBase, nn.RNNBase, nn.MultiheadAttention,
)  # fmt: skip

RegionResults = Callable[[fx.Node, Sequence[bool]], Sequence[bool] | None]
"""Takes a call and which of its arguments are floats. For a region, it says the same of its results."""


def floats_in(module: fx.GraphModule, given: Sequence[bool], results_of: RegionResults) -> set[fx.Node]:
    """The nodes that surely give floating-point tensors. `given` says which placeholders do."""
    effects, graph = Effects(module), module.graph
    found = {node for node, is_float in zip(graph.find_nodes(op="placeholder"), given) if is_float}
    for node in graph.nodes:
        if _needs_floats(node, effects):
            value = first_argument(node)
            while isinstance(value, fx.Node):
                found.add(value)
                value = value.args[0] if _hands_on(value, effects) else None
            found.add(node)
    results: dict[fx.Node, Sequence[bool] | None] = {}
    for node in graph.nodes:
        if node.op == "call_module":
            results[node] = results_of(node, [isinstance(each, fx.Node) and each in found for each in node.args])
        whole = node.args[0] if node.target is operator.getitem else None
        while isinstance(whole, fx.Node) and whole.target is ops.after:
            whole = whole.args[0]
        picked = results.get(whole) if isinstance(whole, fx.Node) else None
        if picked[node.args[1]] if picked is not None else _gives_floats(node, found, effects):
            found.add(node)
    return found


def _hands_on(node: fx.Node, effects: Effects) -> bool:
    return node.target is ops.after or rules.is_observer(effects.called_module(node))


def _needs_floats(node: fx.Node, effects: Effects) -> bool:
    layer = effects.called_module(node)
    if layer is None:
        return row_of(node).name in _ON_FLOATS
    first = next(layer.children(), None) if quantization.is_fused(layer) else None
    # A layer that is fused for training derives from its first part, and does not hold it.
    return isinstance(layer, _LAYERS_ON_FLOATS) or isinstance(first, _LAYERS_ON_FLOATS)


def _gives_floats(node: fx.Node, found: set[fx.Node], effects: Effects) -> bool:
    if node.op == "get_attr":
        return isinstance(held := effects.attribute(node), Tensor) and held.is_floating_point()
    layer, first = effects.called_module(node), first_argument(node)
    name = row_of(node).name.rstrip("_") if node.op != "call_module" else ""
    if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) or name in ("embedding", "float"):
        return True
    if name in ("to", "type_as") and (dtypes := _dtypes_given(node, found)):
        return all(dtypes)
    if name in _PROMOTING or calls(node, operator.iadd, operator.imul):
        return not found.isdisjoint(node.all_input_nodes)
    is_keeping = name in _KEEPING and torch.dtype not in map(type, (*node.args, *node.kwargs.values()))
    if layer is not None:
        is_keeping = rules.is_stock_layer(layer) and not vars(layer).get("return_indices")
    return (is_keeping or _hands_on(node, effects)) and isinstance(first, fx.Node) and first in found


def _dtypes_given(conversion: fx.Node, floats: set[fx.Node]) -> list[bool]:
    """For each dtype that it names, as in `to(torch.half)`, `to(x.dtype)` or `to(x)`, whether that is a float's."""
    found = []
    for each in (*conversion.args[1:], *conversion.kwargs.values()):
        if isinstance(each, torch.dtype):
            found.append(each.is_floating_point)
        elif isinstance(each, fx.Node) and not (calls(each, getattr) and each.args[1] == "device"):
            found.append((each.args[0] if calls(each, getattr) and each.args[1] == "dtype" else each) in floats)
    return found


def misplaced(module: fx.GraphModule, floats: set[fx.Node]) -> set[fx.Node]:
    """In a shielded graph: the observers on values that may be no floats or between a tensor and a write to it, and
    the sums and products with an operand that may be no float, since `x * size` has no quantized kernel.
    """
    effects, changing, found = PresentEffects(module), set(), set()

    def only_reads(node: fx.Node) -> bool:
        return effects.is_fresh(node) or (node.op == "call_module" and _needs_floats(node, effects))

    for node in module.graph.nodes:
        is_observer = rules.is_observer(effects.called_module(node))
        if node.target is ops.after:
            if node.args[1] == SOURCE or (isinstance(node.args[0], fx.Node) and node.args[0] in changing):
                changing.add(node)
        elif not changing.isdisjoint(node.all_input_nodes) and (is_observer or not only_reads(node)):
            changing.add(node)
        if is_observer and quantization.quantizes(effects.attribute(node)) and node not in floats:
            found.add(node)
        elif is_observer and node.args[0] in found and not any(_has_weights(user, effects) for user in node.users):
            found.add(node)  # the unknown operand may be a mask of infinities, which no range can hold
        elif is_observer and node in changing and not all(map(only_reads, node.users)):
            if readers := list(filter(only_reads, node.users)):  # a copy will do for them
                with module.graph.inserting_before(node):
                    twin = module.graph.node_copy(node)
                node.replace_all_uses_with(twin, delete_user_cb=readers.__contains__)
            found.add(node)
        elif node.op != "call_module" and row_of(node).name in _PROMOTING:
            if not floats.issuperset(node.all_input_nodes):
                found.add(node)
    return found


def _has_weights(node: fx.Node, effects: Effects) -> bool:
    return has_weights(effects.called_module(node)) or row_of(node).name.startswith(("linear", "conv"))


def uncalibrated_observers(module: fx.GraphModule) -> set[fx.Node]:
    """Those that have seen no number. torch would give them a scale of 1, which rounds all values to integers."""
    effects, nodes = Effects(module), module.graph.find_nodes(op="call_module")
    observers = [node for node in nodes if rules.is_observer(effects.attribute(node))]
    return {node for node in observers if not quantization.has_observed(effects.attribute(node))}


def leave_in_float(module: fx.GraphModule, nodes: Collection[fx.Node]) -> list[fx.Node]:
    """Take the observers among these nodes out of a prepared graph, and keep the other nodes from being quantized.

    Gives the operations that stay in floating point, which include those beside the observers.
    """
    effects = Effects(module)
    wanted, qconfigs = quantization.observed_names(module), quantization.qconfigs(module)
    observers = {node for node in nodes if rules.is_observer(effects.called_module(node))}
    beside = {*nodes, *(each for node in observers for each in (*node.all_input_nodes, *node.users))} - observers
    # A layer is swapped for all of its calls or for none.
    layers = {node.target for node in beside if node.op == "call_module" and has_weights(effects.attribute(node))}
    beside |= {node for node in module.graph.find_nodes(op="call_module") if node.target in layers}
    left = [node for node in module.graph.nodes if node in beside and qconfigs.get(node.name) is not None]
    qconfigs.update(dict.fromkeys(node.name for node in left))
    unused = set()
    for node in module.graph.find_nodes(op="call_module"):
        if rules.is_observer(effects.attribute(node)):
            value: fx.Node = node.all_input_nodes[0]
            producers = [value] if value.name in wanted else []
            if node in observers or not any(qconfigs.get(each.name) for each in (*producers, *node.users)):
                node.replace_all_uses_with(value)
                module.graph.erase_node(node)
                unused.add(node.target)
    for path in unused - {node.target for node in module.graph.find_nodes(op="call_module")}:
        module.delete_submodule(str(path))
    module.recompile()
    return left


def separate_reads(module: fx.GraphModule) -> list[fx.Node]:
    """Packing a weight deletes its node, so the users that do not observe it get a new one. Gives the new nodes."""
    effects, twins = Effects(module), []
    for node in module.graph.find_nodes(op="get_attr"):
        others = [user for user in node.users if not rules.is_observer(effects.called_module(user))]
        if others and len(others) < len(node.users):
            with module.graph.inserting_before(node):
                twins.append(module.graph.node_copy(node))
            node.replace_all_uses_with(twins[-1], delete_user_cb=others.__contains__)
    return twins


def has_weights(layer: object) -> bool:
    return isinstance(layer, nn.Module) and next(layer.parameters(), None) is not None
