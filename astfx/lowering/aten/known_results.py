"""Records the operators whose fake kernels would narrow a size, although their results are plain to see.

A recurrent layer's kernel loops over the steps, which fixes their number. That of attention compares sizes to choose a
way of computing, and that of `copy_` asks whether a slice has gaps. The program would assert their answers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from astfx.lowering.aten.bodies import sizes_in
from astfx.torch_private import proxies
from astfx.torch_private.shape_env import Assumptions
from astfx.value import Value

_RECURRENT = {getattr(torch, name): name for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


class KnownResults(TorchFunctionMode):
    """It is a mode, since layers make these calls too."""

    def __init__(self, assumptions: Assumptions) -> None:
        super().__init__()
        self._assumptions = assumptions

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Value:
        if func is torch.nn.functional.scaled_dot_product_attention and self._is_hard_attention(args[:3]):
            with proxies.unrecorded():
                result = args[0].new_empty((*args[0].shape[:-1], args[2].shape[-1]))
            return proxies.record_operator(torch.ops.aten.scaled_dot_product_attention.default, args, kwargs, result)
        if func in _RECURRENT and len(args) == 9 and type(args[3]) is bool and _keeps_dtype(args[0]):
            operator = getattr(torch.ops.aten, _RECURRENT[func]).input
            return proxies.record_operator(operator, args, {}, _recurrent(args[0], args[1], *args[7:]))
        if (
            func is Tensor.copy_
            and len(args) == 2
            and not kwargs
            and _is_symbolic(args[0])
            and isinstance(args[1], Tensor)
        ):
            torch.autograd.graph.increment_version(args[0])  # torch remembers what `nonzero` gave until then
            return proxies.record_operator(torch.ops.aten.copy_.default, args, {}, args[0])
        return func(*args, **(kwargs or {}))

    def _is_hard_attention(self, given: Sequence[Tensor]) -> bool:
        if len(given) < 3 or not _keeps_dtype(given[0]) or all(map(self._assumptions.has_examples, sizes_in(given))):
            return False
        query, *others = (sizes_in([each])[:-2] for each in given)
        return all(each[:-1] == query[:-1] and (each == query or query[-1:] != [1]) for each in others)  # no broadcast


def _is_symbolic(tensor: Tensor) -> bool:
    return any(size.free_symbols for size in sizes_in([tensor]))


def _keeps_dtype(tensor: Tensor) -> bool:
    return not torch.is_autocast_enabled(tensor.device.type)


def _recurrent(input: Tensor, hidden: Any, bidirectional: bool, batch_first: bool) -> tuple[Tensor, ...]:
    """The output, which has its steps first in memory, and the last states."""
    states = [hidden] if isinstance(hidden, Tensor) else hidden
    with proxies.unrecorded():
        steps, batch = (input.size(1), input.size(0)) if batch_first else input.shape[:2]
        output = input.new_empty((steps, batch, states[0].size(-1) * (1 + bidirectional)))
        return output.transpose(0, 1) if batch_first else output, *(each.new_empty(each.shape) for each in states)
