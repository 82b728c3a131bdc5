"""Private names that the decorator, the fallback and the comparison with eager need."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode

_RUNS_REAL_OPERATIONS = ("torch.fx.experimental.proxy_tensor", "torch.export", "torch._")


def node_position(module: fx.GraphModule, line: int) -> int | None:
    """Where in its graph the node stands that this line of `module.forward` runs."""
    lines: Any = module._lineno_map or {}
    return lines.get(line - module.forward.__code__.co_firstlineno)


def is_proxy_tracer(tracer: type[fx.Tracer]) -> bool:
    """False for the tracers inside `make_fx` and `torch.export`, which only borrow the class."""
    return not any(cls.__module__.startswith(_RUNS_REAL_OPERATIONS) for cls in tracer.__mro__)


def tracer_class(graph: fx.Graph) -> type[fx.Tracer] | None:
    return graph._tracer_cls


def set_tracer_class(graph: fx.Graph, cls: type[fx.Tracer] | None) -> None:
    graph._tracer_cls = cls


def name_feature(tracer: Any, node: fx.Node, module_path: str) -> None:
    """Have torchvision's tracer name the node as it would have if it had just recorded it in that module."""
    tracer.node_to_qualname[node] = tracer._get_node_qualname(module_path, node)


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it, for seconds


class OperatorWatch(_Mode):
    """Calls `before(namespace, name, operator, args, kwargs)` ahead of each operation on this thread."""

    def __init__(self, before: Callable[[str, str, Any, Any, Any], None]) -> None:
        super().__init__()
        self._before = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._before(func.namespace, func.__name__.partition(".")[0], func, args, kwargs or {})
        return func(*args, **kwargs or {})


class TensorJournal(_Mode):
    """Copies each real tensor just before an operation on this thread first writes to it."""

    def __init__(self) -> None:
        super().__init__()
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in _written(func, args, kwargs or {}):
            if id(tensor) not in self._saved:
                self._saved[id(tensor)] = tensor, tensor.detach(), tensor.detach().clone()
        return func(*args, **kwargs or {})

    def undo(self) -> None:
        """Newest first, since tensors may view one another. Going through `.data` leaves autograd out of it."""
        with torch.inference_mode():
            for _, view, values in reversed(self._saved.values()):
                view.data.copy_(values)
        self._saved.clear()


def _written(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    for position, parameter in enumerate(operator._schema.arguments if hasattr(operator, "_schema") else ()):
        # The schemas of the normalisation kernels do not admit that they update their statistics.
        if (parameter.alias_info and parameter.alias_info.is_write) or parameter.name.startswith("running_"):
            value = args[position] if position < len(args) else kwargs.get(parameter.name)
            yield from (each for each in (value if isinstance(value, list) else [value]) if torch.is_tensor(each))
