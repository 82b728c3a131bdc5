"""The types of nodes, as far as they follow from the operator table alone. That is cheap, so each node gets one."""

from __future__ import annotations

from torch import Tensor, fx, nn
from torch.fx.node import Argument

from astfx.analysis.abstract import NOT_NONE, UNKNOWN_TYPE, InferredType, derived_type
from astfx.analysis.operators import row_of, row_of_function
from astfx.torch_private import operators

_SEVERAL_OUTPUTS = (nn.RNNBase, nn.LSTMCell, nn.MultiheadAttention, nn.AdaptiveLogSoftmaxWithLoss, nn.Identity)
_MAY_BE_TENSOR = (Tensor, None, NOT_NONE)
_GETATTR = row_of_function(getattr)


def type_of_layer(layer: nn.Module) -> type | None:
    """For any call of one of torch's layers."""
    if isinstance(layer, _SEVERAL_OUTPUTS) or vars(layer).get("return_indices"):
        return None
    return Tensor if type(layer).__module__.startswith("torch.nn.modules.") else None


class Types(dict[fx.Node, InferredType]):
    def of(self, argument: Argument) -> InferredType:
        if type(argument) is fx.Node:
            return self.get(argument, UNKNOWN_TYPE)
        return InferredType(
            list if isinstance(argument, list) else dict if isinstance(argument, dict) else type(argument)
        )

    def infer(self, node: fx.Node) -> None:
        row = row_of(node)
        needs_tensor = node.op == "call_method" or (node.target is getattr and row is not _GETATTR)
        if row.result_rule is not None:
            found = row.result_rule(node, self.of)
        elif row.result is not None:
            found = InferredType(row.result)
        else:
            return
        if operators.as_operator(node.target):
            # Its overloads also take numbers, and give lists where the other spellings give tuples.
            if found.type is not Tensor or not node.args or self.of(node.args[0]).type is not Tensor:
                return
            needs_tensor = True
        if needs_tensor:
            receiver = self.of(node.args[0])
            if receiver.type not in _MAY_BE_TENSOR:
                return
            found = derived_type(found.type, [receiver], node.all_input_nodes[:1])
        if found.type is not None:
            self[node] = found
