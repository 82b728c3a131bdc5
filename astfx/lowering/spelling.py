"""Runs one node of the normal form on fake tensors and symbols.

Most nodes run as they are. The few in the table mean the right thing, but torch's tracing needs them spelled otherwise.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import Target

from astfx.analysis.execution import run_node
from astfx.ir.nodes import row_for
from astfx.torch_private.exporting import assert_scalar, has_hint
from astfx.value import Value

SYMBOLS = (torch.SymBool, torch.SymInt, torch.SymFloat)
_KINDS = {torch.bool: (bool, torch.SymBool), torch.int64: (int, torch.SymInt), torch.float64: (float, torch.SymFloat)}


def run(node: fx.Node, args: Sequence[Value], kwargs: Mapping[str, Value], fetch: Callable[[str], Value]) -> Value:
    """The node's result. `fetch` finds the target of a `get_attr` or `call_module` node."""
    if node.op in ("call_function", "call_method") and (replacement := row_for(node, _REPLACEMENTS)):
        return replacement(*args, **kwargs)
    return run_node(node, args, kwargs, fetch)


def number_dtype(value: object) -> torch.dtype | None:
    """The dtype that holds a Python number or a symbol without loss; None for any other value."""
    return next((dtype for dtype, kinds in _KINDS.items() if isinstance(value, kinds)), None)


def as_tensor(number: Value, dtype: torch.dtype | None = None) -> Tensor:
    return torch.scalar_tensor(number, dtype=dtype or number_dtype(number))


def flag(test: Value) -> Tensor:
    """A test as a `bool` tensor without axes."""
    if not isinstance(test, Tensor):
        return as_tensor(test if number_dtype(test) == torch.bool else test != 0)
    test = test if test.dtype == torch.bool else test != 0
    return test.reshape(()) if test.dim() else test


def _setitem(container: Value, key: Value, value: Value) -> None:
    """torch reads `x[symbol]`, but to assign to it, it would ask the symbol for its value."""
    parts = key if isinstance(key, tuple) else (key,)
    is_view = isinstance(container, Tensor) and not any(isinstance(part, (Tensor, list, bool)) for part in parts)
    if not (is_view and any(isinstance(part, torch.SymInt) for part in parts)):
        container[key] = value
    elif isinstance(value, Tensor):
        view = container[key]
        for _ in range(value.dim() - view.dim()):  # an assignment drops leading axes of size 1
            value = value.squeeze(0)
        view.copy_(value)
    else:
        container[key].fill_(value)


def _pow(base: Value, exponent: Value) -> Value:
    """torch.onnx takes a tensor or a constant for the exponent, but no symbol."""
    as_operand = isinstance(base, Tensor) and base.is_floating_point() and isinstance(exponent, torch.SymInt)
    return base ** (as_tensor(exponent, base.dtype) if as_operand else exponent)


def _squeeze(function: Callable[..., Tensor], input: Tensor, *axes: Value, **named: Value) -> Tensor:
    """The rank must not depend on a size. torch would keep a symbolic axis and say nothing, so this adds a check."""
    given = [*axes, *named.values()]
    chosen = given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given or range(input.dim())
    for size in (input.shape[axis] for axis in chosen if input.dim()):
        if isinstance(size, torch.SymInt) and not (has_hint(size) and size == 1):
            assert_scalar(size != 1, "squeeze() would remove an axis here that it kept in the example")
    return function(input, *axes, **named)


_REPLACEMENTS: dict[Target, Callable[..., Any]] = {
    operator.setitem: _setitem,
    operator.pow: _pow,
    torch.squeeze: functools.partial(_squeeze, torch.squeeze),
    "squeeze": functools.partial(_squeeze, Tensor.squeeze),
    "squeeze_": functools.partial(_squeeze, Tensor.squeeze_),
}
