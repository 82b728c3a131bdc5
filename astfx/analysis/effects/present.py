"""The effects that a graph has in its present mode, where `Effects` answers for training and inference alike."""

from __future__ import annotations

import operator

from torch import fx, nn
from torch.fx.node import Argument

from astfx.analysis.effects import rules
from astfx.analysis.effects.graphs import Effects
from astfx.analysis.effects.rules import Effect
from astfx.ir import ops
from astfx.ir.nodes import calls


class PresentEffects(Effects):
    """Folding a batch norm or removing dropout is right in eval mode, so a pass is judged in the mode that it sees.

    With `as_in_eval`, every module counts as being in eval mode.
    """

    def __init__(self, module: nn.Module, as_in_eval: bool = False) -> None:
        super().__init__(module)
        self._as_in_eval = as_in_eval

    def _of_layer(self, layer: nn.Module, call: fx.Node) -> Effect:
        return rules.of_layer(layer, [call], lambda part: part.training and not self._as_in_eval, observing=False)

    def _of_function(self, node: fx.Node) -> Effect:
        return rules.of_function(node, self._present_value)

    def is_fresh(self, node: fx.Node) -> bool:
        """An observer stands for the quantization that will replace it, which gives a new tensor."""
        return rules.is_observer(self.called_module(node)) or super().is_fresh(node)

    def _present_value(self, argument: Argument) -> Argument:
        """What a switch such as `self.dropout if self.training else 0.0` is now; the argument itself if unknown."""
        found = self.origin(argument)
        if not isinstance(found, fx.Node):
            return found
        if found.op == "get_attr" and str(found.target).rpartition(".")[2] == "training":
            return self.attribute(found) and not self._as_in_eval
        if calls(found, ops.choose, operator.not_) and isinstance(test := self._present_value(found.args[0]), bool):
            return not test if found.target is operator.not_ else self._present_value(found.args[1 if test else 2])
        return argument
