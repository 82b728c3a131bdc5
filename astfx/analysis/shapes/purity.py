"""Which code that the graph calls as a whole may run on fake tensors, because it can do nothing but compute."""

from __future__ import annotations

import torch
from torch import nn

from astfx.analysis.effects.rules import is_stock_layer
from astfx.torch_private import modules, operators


def layer_only_computes(layer: nn.Module) -> bool:
    """A forward hook may replace the result, and only those of torch's own, such as `weight_norm`, are run."""
    for part in layer.modules():
        hooks = [hook.function for hook in (*modules.pre_hooks(part), *modules.post_hooks(part))]
        callbacks = [value for value in vars(part).values() if callable(value)]
        if (
            not (is_stock_layer(part) or type(part).__module__.startswith("torch.nn.utils.parametriz"))
            or (modules.has_forward_hooks(part) and not hooks)
            or not all(type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks)
            or not all(map(operators.tensor_function_name, callbacks))
            or any(map(torch.nn.parameter.is_lazy, modules.parameters(part).values()))
        ):
            return False
    return not modules.has_global_hooks()
