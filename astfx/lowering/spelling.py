"""Runs one node of the normal form on fake tensors and symbols.

Most nodes run as they are. The few in the table mean the right thing, but torch's tracing needs them spelled otherwise.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import pickle
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.node import Target

from astfx import structures
from astfx.analysis.execution import run_node
from astfx.ir import ops
from astfx.ir.nodes import calls, calls_operator, describe, row_for
from astfx.ir.regions import LoweringError
from astfx.ir.tree import fetch
from astfx.lowering.refusing import Refusal
from astfx.torch_private.exporting import assert_scalar, has_hint
from astfx.torch_private.shape_env import GuardOnDataDependentSymNode
from astfx.value import Value

SYMBOLS = (torch.SymBool, torch.SymInt, torch.SymFloat)
_ON_SCALED_BOXES = tuple(f"torchvision.{name}" for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"))
_KINDS = {torch.bool: (bool, torch.SymBool), torch.int64: (int, torch.SymInt), torch.float64: (float, torch.SymFloat)}


def run(node: fx.Node, args: Sequence[Value], kwargs: Mapping[str, Value], attribute: Callable[[str], Value]) -> Value:
    """The node's result. `attribute` finds the target of a `get_attr` or `call_module` node."""
    if node.op in ("call_function", "call_method") and (replacement := row_for(node, _REPLACEMENTS)):
        return replacement(*args, **kwargs)
    if len(args) > 2 and isinstance(args[2], SYMBOLS) and str(node.target).startswith(_ON_SCALED_BOXES):
        # These take no symbol for the scale, by which they only multiply the boxes. A row starts with an index.
        boxes = torch.cat([args[1][:, :1], args[1][:, 1:] * as_tensor(args[2], args[1].dtype)], 1)
        args = (args[0], boxes, 1.0, *args[3:])
    return run_node(node, args, kwargs, attribute)


def is_torchs(module: fx.GraphModule, node: fx.Node, args: Sequence[Value]) -> bool:
    """Whether the node is an operation of torch's on tensors. The model's own Python may act on any answer it gets."""
    if node.op == "call_method":
        return isinstance(args[0], Tensor) and hasattr(Tensor, str(node.target))
    if calls_operator(node):
        return any(isinstance(each, Tensor) for each in structures.leaves(args))
    if node.op == "call_module" or calls(node, ops.call_module):
        layer = fetch(module, str(node.target)) if node.op == "call_module" else args[0]
        return all(type(each).__module__.startswith("torch.") for each in layer.modules())
    home = getattr(node.target, "__module__", None) or ""
    return node.op == "call_function" and home.partition(".")[0] in ("torch", "torchvision")


def explained(error: Exception, node: fx.Node, target: str) -> LoweringError:
    """The refusal for a node that raised this error on fake tensors."""
    if isinstance(error, Refusal):
        error.node = node
        return error.for_target(target)
    if isinstance(error, GuardOnDataDependentSymNode):
        return LoweringError(
            f"{target} cannot express a decision that depends on the data inside one call: node {describe(node)}\n"
            "Fix: if the call is one that astfx keeps opaque, see why with astfx.explain; if it needs a fixed number, "
            "such as a count of pieces, compute with masks or indices instead"
        )
    cause = str(error).strip().partition("\n")[0]
    return LoweringError(
        f"{target} cannot record node {describe(node)}\nCause: {type(error).__name__}: {cause}\n"
        "Fix: write this line with other tensor operations, or make it a custom operator with a fake kernel "
        "(torch.library.custom_op)"
    )


@contextlib.contextmanager
def no_python_draws() -> Iterator[None]:
    """The model's own Python runs once here, so the export would hold what it drew for ever."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    yield
    if random.getstate() != python or pickle.dumps(np.random.get_state(legacy=False)) != pickle.dumps(numpy):
        random.setstate(python)
        np.random.set_state(numpy)
        raise Refusal("a draw from Python's or NumPy's generator, which it would freeze", "draw with torch")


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


def message_of(error: str | type[BaseException], *texts: str) -> str:
    """The message of an assertion, from the arguments of `checks.check` after its test."""
    return ": ".join([error if isinstance(error, str) else error.__name__, *texts[:1]])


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


def _linspace(start: Value, end: Value, steps: Value, *, dtype: torch.dtype | None = None, **options: Value) -> Tensor:
    """torch would ask a symbolic number of steps for its value."""
    if not isinstance(steps, torch.SymInt):
        return torch.linspace(start, end, steps, dtype=dtype, **options)
    distances = torch.arange(steps, dtype=torch.float64, **options) * (end - start)
    return (distances / as_tensor(torch.sym_max(steps - 1, 1)) + start).to(dtype or torch.get_default_dtype())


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


def _getattr(owner: Value, name: str, *default: Value) -> Value:
    """torch would lose track of `x.data`."""
    return owner.detach() if name == "data" and isinstance(owner, Tensor) else getattr(owner, name, *default)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Value,
) -> Tensor:
    """Some kernels take a mask together with `is_causal`, and the fake one does not."""
    if attn_mask is not None and is_causal:
        seen = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool, device=query.device).tril()
        attn_mask = attn_mask & seen if attn_mask.dtype == torch.bool else attn_mask.where(seen, -torch.inf)
        is_causal = False
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, bool(is_causal), **options
    )


_REPLACEMENTS: dict[Target, Callable[..., Any]] = {
    torch.nn.functional.scaled_dot_product_attention: _attention,
    getattr: _getattr,
    operator.setitem: _setitem,
    operator.pow: _pow,
    torch.linspace: _linspace,
    torch.squeeze: functools.partial(_squeeze, torch.squeeze),
    "squeeze": functools.partial(_squeeze, Tensor.squeeze),
    "squeeze_": functools.partial(_squeeze, Tensor.squeeze_),
}
