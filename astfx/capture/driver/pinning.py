"""What a model's own `train` and `eval` do to the modes of its modules, such as keeping its norms in eval mode.

The graph's modules are plain containers, so the methods themselves do not come along.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from operator import methodcaller

import torch
from torch import Tensor, nn

from astfx.capture.interpreter.calls.rules import third_party
from astfx.capture.state.call_stack import level_of_caller
from astfx.capture.state.model import Model
from astfx.errors import TraceWarning
from astfx.torch_private import modules

_SWITCHES = (methodcaller("train", True), methodcaller("train", False), methodcaller("eval"))


def pinned_modes(model: Model) -> dict[bool | str, dict[str, bool]]:
    """What `PINNED_MODES` holds."""
    real = list(model.modules.values())
    own = [getattr(model.root, name) for name in modules.own_methods(model.root, ["eval"])]
    own += [each.train for each in real if modules.own_methods(each, ["train"])]
    if all(map(third_party.only_checks, own)):
        return {}
    try:
        twin = modules.with_tensors(model.root, without_data)  # the methods may also freeze or merge weights
        with _modes_restored(real):  # and they may reach the real modules through a list of their own
            trained, untrained, evaluated = (_modes_after(twin, switch) for switch in _SWITCHES)
    except Exception as error:
        message = f"the graph's train() and eval() ignore the model's own, which raised {error!r}"
        warnings.warn(message, TraceWarning, stacklevel=level_of_caller())
        return {}
    found: dict[bool | str, dict[str, bool]] = {
        True: {path: mode for path, mode in trained.items() if not mode},
        False: {path: mode for path, mode in untrained.items() if mode},
        "eval": {path: mode for path, mode in evaluated.items() if mode != untrained[path]},
    }
    return found if any(found.values()) else {}


@contextlib.contextmanager
def _modes_restored(found: Iterable[nn.Module]) -> Iterator[None]:
    before = [(module, module.training) for module in found]
    try:
        yield
    finally:
        for module, training in before:
            vars(module)["training"] = training


def _modes_after(root: nn.Module, switch: Callable[[nn.Module], object]) -> dict[str, bool]:
    named = dict(root.named_modules())
    with _modes_restored(named.values()):
        switch(root)
        return {path: module.training for path, module in named.items()}


def without_data(tensor: Tensor) -> Tensor:
    """A tensor or parameter like this one, on the meta device."""
    twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
