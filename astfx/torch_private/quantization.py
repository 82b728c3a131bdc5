"""What FX quantization notes on a prepared graph, and on its observers."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx, nn

_NOTES = "_observed_graph_module_attrs"


def is_its_tracer(tracer: object) -> bool:
    """Whether this is the tracer that `prepare_fx` uses. Importing its class would take long."""
    return any(cls.__name__ == "QuantizationTracer" for cls in type(tracer).__mro__)


@contextlib.contextmanager
def after_preparing(finish: Callable[[fx.GraphModule], None]) -> Iterator[None]:
    """In this block, `finish` sees each graph that `prepare_fx` or `prepare_qat_fx` has put observers in."""
    from torch.ao.quantization import quantize_fx

    stock = quantize_fx.prepare

    def prepare(*args: Any, **kwargs: Any) -> fx.GraphModule:
        finish(prepared := stock(*args, **kwargs))
        return prepared

    quantize_fx.prepare = prepare
    try:
        yield
    finally:
        quantize_fx.prepare = stock


def is_prepared(module: fx.GraphModule) -> bool:
    return _NOTES in module.meta


def without_notes(meta: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in meta.items() if key != _NOTES}


def qconfigs(module: fx.GraphModule) -> dict[str, Any]:
    """By the name of each node. None keeps a node in floating point."""
    return module.meta[_NOTES].node_name_to_qconfig


def observed_names(module: fx.GraphModule) -> set[str]:
    """The names of the nodes that matched one of the backend's patterns."""
    return module.meta[_NOTES].observed_node_names


def renew_notes(module: fx.GraphModule, added: Iterable[fx.Node] = ()) -> None:
    """Give the module notes of its own, on the nodes that it has now. `convert_fx` looks each node up in them."""
    notes = module.meta[_NOTES] = copy.copy(module.meta[_NOTES])
    names = {node.name for node in module.graph.nodes}
    notes.node_name_to_qconfig = {name: each for name, each in notes.node_name_to_qconfig.items() if name in names}
    notes.node_name_to_scope = {**notes.node_name_to_scope, **{node.name: ("", type(None)) for node in added}}


def is_fused(layer: nn.Module) -> bool:
    """Whether it is a Sequential that stands for one quantized kernel, such as a convolution with its relu."""
    return isinstance(layer, torch.ao.nn.intrinsic._FusedModule)


def quantizes(observer: nn.Module) -> bool:
    return observer.dtype not in (torch.float32, None)


def has_observed(observer: nn.Module) -> bool:
    """Whether it has a range, or needs none, as with dynamic quantization."""
    inner = getattr(observer, "activation_post_process", observer)
    lowest = getattr(inner, "min_val", None)
    if lowest is None or getattr(inner, "is_dynamic", False) or hasattr(observer, "static_enabled"):
        return True
    return lowest.numel() > 0 and not bool(lowest.isposinf().all())
