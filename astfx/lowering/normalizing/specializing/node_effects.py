"""What a node of the new graph writes, and whose memory its result may share."""

from __future__ import annotations

import operator

from torch import fx, nn

from astfx.analysis.effects import rules
from astfx.analysis.operators import row_of
from astfx.analysis.shapes.values import TensorValue
from astfx.ir import checks, ops
from astfx.ir.nodes import PURE_FORMS, calls, calls_operator, first_argument, leaves_in, nodes_in
from astfx.lowering.normalizing.blocks import Program

_COMPUTING_LAYERS = (nn.RNNBase, nn.RNNCellBase, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_OF_THE_FIRST_ONLY = frozenset("to type_as view_as reshape_as expand_as view reshape expand narrow select".split())


def called_layer(program: Program, node: fx.Node) -> nn.Module | None:
    return program.held.get(node.args[0]) if calls(node, ops.call_module) else None  # type: ignore[arg-type]


def changes_itself(layer: nn.Module) -> bool:
    """Whether a call writes to the layer's own tensors, in the mode that it is in now."""
    return any(
        (part.training and vars(part).get("track_running_stats")) or vars(part).get("max_norm") is not None
        for part in layer.modules()
    )


def note(program: Program, node: fx.Node) -> None:
    """Fill in the node's `Info`. Unknown code counts as an effect, but is not taken to write to its arguments."""
    info = program.info[node]
    tensors = tuple(used for used in node.all_input_nodes if program.is_tensor(used))
    if (layer := called_layer(program, node)) is not None:
        effect = rules.of_layer(layer, tensors)
        is_fresh = rules.layer_is_fresh(layer) or (isinstance(layer, _COMPUTING_LAYERS) and not effect.unknown)
        info.draws = effect.unknown or (effect.ordered and any(part.training for part in layer.modules()))
        info.is_effect = effect.unknown or changes_itself(layer)
    else:
        effect = rules.of_method(node) if node.op == "call_method" else rules.of_function(node)
        is_fresh = _is_fresh(program, node)
        info.draws = effect.ordered and not effect.ambient and not calls(node, checks.check)
        info.is_effect = effect.ambient or effect.ordered
    info.writes = tuple(written for written in effect.writes if written in tensors)
    if not is_fresh and program.is_tensor(node):
        is_of_first = calls(node, operator.getitem, *PURE_FORMS) or row_of(node).name in _OF_THE_FIRST_ONLY
        info.shares = nodes_in(first_argument(node)) if is_of_first else info.writes or tensors


def _is_fresh(program: Program, node: fx.Node) -> bool:
    if calls(node, operator.getitem) and isinstance(node.args[0], fx.Node):
        indices = [
            program.info[each].abstract if isinstance(each, fx.Node) else each for each in leaves_in(node.args[1])
        ]
        gathers = isinstance(node.args[1], list) or any(type(each) is TensorValue and each.rank for each in indices)
        return gathers and type(program.info[node.args[0]].abstract) is TensorValue
    if calls_operator(node) and not calls(node, operator.pos, operator.getitem, *PURE_FORMS):
        return type(program.info[node].abstract) is TensorValue
    return rules.call_is_fresh(node)
