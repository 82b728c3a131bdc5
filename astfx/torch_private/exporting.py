"""Private parts of torch.export's tracing: control-flow operators, and running code without recording it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.while_loop import while_loop_op
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.utils.stateless import _reparametrize_module

__all__ = ["cond_op", "statically_known_true", "unrecorded", "using_tensors", "while_loop_op"]

# The public `torch.cond` and `torch.while_loop` have Dynamo read their bodies; these operators call them.


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Operations on export's fake tensors give their results, but leave no nodes and no sizes to account for."""
    fake_mode = torch._guards.detect_fake_mode()
    shapes = None if fake_mode is None else fake_mode.shape_env
    with disable_proxy_modes_tracing(), shapes.ignore_fresh_unbacked_symbols() if shapes else contextlib.nullcontext():
        yield


def using_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> contextlib.AbstractContextManager[None]:
    return _reparametrize_module(module, tensors)
