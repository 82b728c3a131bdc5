"""Private parts of torch.export's tracing: control-flow operators, and running code without recording it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._dispatch.python import no_python_dispatcher
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch.fx._symbolic_trace import _maybe_revert_all_patches
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from astfx.torch_private import graphs

__all__ = ["cond_op", "statically_known_true", "symbolic_indexing", "unrecorded", "using_tensors", "while_loop_op"]

# The public `torch.cond` and `torch.while_loop` have Dynamo read their bodies; these operators call them.
cond_op: Any = torch.ops.higher_order.cond
while_loop_op: Any = torch.ops.higher_order.while_loop


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Operations on export's fake tensors give their results, but leave no nodes and no sizes to account for."""
    fake_mode = torch._guards.detect_fake_mode()
    shapes = None if fake_mode is None else fake_mode.shape_env
    with disable_proxy_modes_tracing(), shapes.ignore_fresh_unbacked_symbols() if shapes else contextlib.nullcontext():
        yield


def symbolic_indexing() -> contextlib.AbstractContextManager[object]:
    """What lets `x[symbol]` work under export. An operator's body runs without it."""
    return _NonStrictTorchFunctionHandler()


def using_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> contextlib.AbstractContextManager[None]:
    return _reparametrize_module(module, tensors)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Inside a running export, code runs as it would outside: nothing is recorded, faked or patched."""
    with contextlib.ExitStack() as stack:
        for flag in ("_is_compiling_flag", "_is_exporting_flag"):
            stack.enter_context(mock.patch.object(torch.compiler, flag, False))
        stack.enter_context(graphs.builtins_unpatched())
        stack.enter_context(_maybe_revert_all_patches())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch._guards.tracing(None))
        stack.enter_context(no_python_dispatcher())
        yield


def assert_scalar(holds: bool | torch.SymBool, message: str) -> None:
    """A check that stays in the program, and from which the ShapeEnv learns."""
    torch.ops.aten._assert_scalar.default(holds, message)


def has_hint(size: torch.SymInt) -> bool:
    """Whether the example gives the size a value, which it does not for a size that depends on data."""
    return size.node.has_hint()


def leaves_of(value: object) -> list[Any]:
    """The leaves in the order in which export takes them."""
    return pytree.tree_leaves(value)
