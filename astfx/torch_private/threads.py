"""The stacks that torch keeps for each thread: modes, `torch.func` transforms and saved-tensor hooks."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from astfx.torch_private.entry_points import _Mode

_C: Any = torch._C
_functorch, _autograd = _C._functorch, _C._autograd

Operator = Any
"""An overload such as `torch.ops.aten.add.Tensor`, or a higher-order operator."""
Interceptor = Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]


class Stacks:
    """The stacks as they are now. `restore` may be called at any moment, and any number of times."""

    def __init__(self) -> None:
        self._function_modes, self._state = (
            torch.overrides._get_current_function_mode_stack(),
            _C._get_torch_function_state(),
        )
        self._dispatch_modes = _get_current_dispatch_mode_stack()
        self._transforms: list[object] = []
        self._hides_hooks = False

    def step_outside(self) -> None:
        """Until `restore`, run as if the caller had no transform, checkpoint or dispatch mode of its own around us."""
        # All in C, so that no interrupt can come between taking a layer off and keeping it.
        layers = iter(_functorch.pop_dynamic_layer_stack, None)
        self._transforms.extend(itertools.islice(layers, _functorch.get_dynamic_layer_stack_depth()))
        if _autograd._top_saved_tensors_default_hooks(True) is not None:
            self._hides_hooks = True
            _autograd._push_saved_tensors_default_hooks(_pack, _pack)
        for mode in self._dispatch_modes:
            if not hasattr(mode, "_mode_key"):  # fake tensors cannot do without theirs
                _C._pop_torch_dispatch_stack(None)

    def restore(self) -> None:
        while (depth := _functorch.get_dynamic_layer_stack_depth()) < len(self._transforms):
            _functorch.push_dynamic_layer_stack(self._transforms[-1 - depth])
        if self._hides_hooks and _autograd._top_saved_tensors_default_hooks(True)[0] is _pack:
            _autograd._pop_saved_tensors_default_hooks()
        while (now := _get_current_dispatch_mode_stack()) != self._dispatch_modes[: len(now)]:
            _C._pop_torch_dispatch_stack(None)
        for mode in self._dispatch_modes[len(now) :]:
            _C._push_on_torch_dispatch_stack(mode)
        while (now := torch.overrides._get_current_function_mode_stack()) != self._function_modes[: len(now)]:
            _C._pop_torch_function_stack()
        for mode in self._function_modes[len(now) :]:
            _C._push_on_torch_function_stack(mode)
        _C._set_torch_function_state(self._state)


def close_checkpoints(error: BaseException) -> None:
    """In torch 2.9, a checkpoint that an error has ended keeps its hooks in force as long as the error lives."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            frame.clear()


def _pack(tensor: Tensor) -> Tensor:
    return tensor.detach()


class _Interception(_Mode):
    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()
        self._interceptor = interceptor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._interceptor(func, args, kwargs or {})


def intercept(interceptor: Interceptor) -> None:
    """Hand each operation on this thread to the function, until a `Stacks` from before is restored.

    A mode's own `__enter__` also sets flags of the whole process, which two threads or an interrupt would leave wrong.
    """
    _C._push_on_torch_dispatch_stack(_Interception(interceptor))


def overload_with_generator(operator: Operator) -> Operator | None:
    """The overload that takes the same arguments and a `generator`, which may be this one."""

    def parameters(overload: Operator) -> dict[str, str]:
        return {each.name: str(each.type) for each in overload._schema.arguments}

    packet, own = operator.overloadpacket, parameters(operator)
    for overload in (operator, *(getattr(packet, name) for name in packet.overloads())):
        found = parameters(overload)
        if "generator" in found and found == own | {"generator": found["generator"]}:
            return overload
    return None


def outside_transforms(tensor: Tensor) -> Tensor:
    """The plain tensor inside the wrappers of `torch.func`. Of a batch under `vmap`, it is the first item."""
    if not _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor
    inner = outside_transforms(_functorch.get_unwrapped(tensor))
    return inner.select(_functorch.maybe_get_bdim(tensor), 0) if _functorch.is_batchedtensor(tensor) else inner


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that view the same storage. One that has none, such as a sparse tensor, stands alone."""
    return tensor.untyped_storage()._cdata if _C._has_storage(tensor) else id(tensor)
