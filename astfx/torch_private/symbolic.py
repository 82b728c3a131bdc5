"""Private parts of torch's symbolic shapes: `Dim`, sympy functions, `ShapeEnv` and fake tensors.

Importing this takes about a second, so only the shape analysis does it.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export.dynamic_shapes import _DerivedDim, _DimHint
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

__all__ = ["FloorDiv", "Max", "Min", "Mod", "PythonMod", "enable_python_dispatcher"]


class DimSpelling(NamedTuple):
    """The size `scale * name + offset`, where `low <= name <= high`. `Dim.AUTO` and `Dim.DYNAMIC` have no name."""

    name: str | None
    low: int
    high: int | None
    scale: int = 1
    offset: int = 0


def read_dim(dim: Any) -> DimSpelling | None:
    """What a `torch.export.Dim` of any kind says, or None for `Dim.STATIC`. Raises TypeError for anything else."""
    if isinstance(dim, _DerivedDim):
        root = read_dim(dim.root)
        return root and root._replace(scale=int(dim.fn(1) - dim.fn(0)), offset=int(dim.fn(0)))
    if not isinstance(dim, (_DimHint, torch.export.Dim)):
        raise TypeError
    if isinstance(dim, _DimHint) and dim.type.name == "STATIC":
        return None
    high = None if dim.max is None or dim.max is int_oo else int(dim.max)
    return DimSpelling(None if isinstance(dim, _DimHint) else dim.__name__, int(dim.min or 0), high)


def collected_shapes(collection: torch.export.ShapesCollection) -> Mapping[int, Any]:
    """The spellings in a collection, by the id of each tensor."""
    return collection._shapes


def pytree_children(value: object) -> list[Any] | None:
    """What torch.export takes to be directly inside an object, or None if its class is not registered."""
    registered = pytree.SUPPORTED_NODES.get(type(value))
    return None if registered is None else list(registered.flatten_fn(value)[0])


def flattens_inputs(graph: torch.fx.Graph) -> bool:
    """Whether the placeholders stand for the leaves of the arguments, as in the graphs of torch.export."""
    return isinstance(graph._codegen, torch.fx.graph._PyTreeCodeGen)


class FakeWorld:
    """A `FakeTensorMode` and its `ShapeEnv`, with the conversions from and to sympy's expressions."""

    def __init__(self, env: ShapeEnv | None = None) -> None:
        self.env = env or ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.env, allow_fallback_kernels=False, allow_non_fake_inputs=True)

    def add_symbol(self, symbol: sympy.Symbol, low: float, high: float, hint: int | None) -> None:
        """A symbol without a hint is unbacked, as torch calls one that depends on data."""
        self.env.var_to_range[symbol] = ValueRanges(
            -int_oo if low == -math.inf else low, int_oo if high == math.inf else high
        )
        self.env.var_to_range_sloc[symbol] = _no_places()
        if hint is not None:
            hints = getattr(self.env, "backed_var_to_val", None)
            (self.env.var_to_val if hints is None else hints)[symbol] = sympy.Integer(hint)
            self.env.var_to_sources[symbol] = []
        elif low >= 0:
            self.env.size_like.add(symbol)

    def integer(self, expression: sympy.Expr, hint: int | None) -> torch.SymInt:
        return torch.SymInt(SymNode(expression, self.env, int, hint))

    def boolean(self, expression: sympy.Basic, hint: bool | None) -> torch.SymBool:
        return torch.SymBool(SymNode(expression, self.env, bool, hint))

    def real(self) -> torch.SymFloat:
        with self.env.ignore_fresh_unbacked_symbols():
            return self.env.create_unbacked_symfloat()

    def tensor(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device, requires_grad: bool) -> FakeTensor:
        with torch._C._DisableTorchDispatch():
            blank = torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad)
        return FakeTensor(self.mode, blank, device)

    def guards(self) -> list[sympy.Basic]:
        """What torch has assumed so far about the symbols that have hints."""
        return [guard.expr for guard in self.env.guards]


def _no_places() -> Any:
    from torch._guards import SLoc
    from torch.fx.experimental.symbolic_shapes import ValueRangesSLoc

    return ValueRangesSLoc(SLoc(None, None), SLoc(None, None))


class LastingShapeEnv(ShapeEnv):
    """The environment of finished notes. A plain one would rewrite all of them when someone tests `size == 2`."""

    def _set_replacement(self, *args: Any, **kwargs: Any) -> None:
        return None

    def _refine_ranges(self, *args: Any, **kwargs: Any) -> None:
        return None


def expression_of(number: torch.SymInt | torch.SymBool) -> sympy.Basic:
    return number.node.expr


class _OtherThreads(logging.Filter):
    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def filter(self, record: logging.LogRecord) -> bool:
        return record.thread != self._thread


@contextlib.contextmanager
def failures_unlogged() -> Iterator[None]:
    """torch logs a traceback whenever a fake kernel raises, which for a trial run is no news."""
    names = (FakeTensor.__module__, ShapeEnv.__module__, "torch.fx.experimental.recording")
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            others = _OtherThreads()
            stack.callback(logger.removeFilter, others)
            logger.addFilter(others)
        yield
