"""Private parts of torch.export's tracing: assertions, and running code outside it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.fx._symbolic_trace import _maybe_revert_all_patches
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from astfx.torch_private import graphs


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
