"""What a model's own `train` method does to the modes of its modules, such as keeping its norms in eval mode.

The graph's modules are plain containers, so the method itself does not come along.
"""

from __future__ import annotations

import warnings

import torch
from torch import Tensor, nn

from astfx.capture.basics.limits import level_of_caller
from astfx.capture.basics.model import Model
from astfx.errors import TraceWarning
from astfx.torch_private import modules


def pinned_modes(model: Model) -> dict[bool, dict[str, bool]]:
    """For each argument of `train`, the modules that end up in the other mode, by qualified name."""
    real = list(model.modules.values())
    if all(type(each).train is nn.Module.train and "train" not in vars(each) for each in real):
        return {}
    before = [each.training for each in real]
    try:
        found = {mode: _exceptions(model.root, mode) for mode in (True, False)}
    except Exception as error:
        message = f"the graph's train() and eval() ignore the model's own, which raised {error!r}"
        warnings.warn(message, TraceWarning, stacklevel=level_of_caller())
        return {}
    finally:
        for module, training in zip(real, before):  # the method may reach the real modules through a list of its own
            module.training = training
    return found if any(found.values()) else {}


def _exceptions(root: nn.Module, mode: bool) -> dict[str, bool]:
    twin = modules.with_tensors(root, _without_data)  # the method may also freeze or merge weights
    twin.train(mode)
    return {path: each.training for path, each in twin.named_modules() if each.training != mode}


def _without_data(tensor: Tensor) -> Tensor:
    twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
