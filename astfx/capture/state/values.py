"""Graph values: what the model's variables hold while it is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from torch import fx

from astfx.errors import Location
from astfx.runtime.active import ACTIVE
from astfx.value import Value


class Marker:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"<{self.name}>"


UNBOUND = Marker("unbound")
"""What a variable, attribute or key holds where it does not exist."""

UNSET = Marker("unset")
"""What a slot holds on a path that will never read it, so it merges with anything."""


def _stager() -> Any:
    """The running trace's `Stager`. Its class lies in a higher layer, so it has no type here."""
    stager = ACTIVE.get()
    if stager is None:
        raise fx.proxy.TraceError("a graph value was used after its trace ended, or on another thread")
    return stager


class GraphValue(fx.Proxy):
    """Stands for the result of a node.

    Rewritten code hands these to the runtime and never touches them. The methods here are for code
    that was not rewritten.
    """

    def __init__(self, node: fx.Node, tracer: fx.proxy.TracerBase) -> None:
        own = vars(self)
        own["node"], own["tracer"] = node, tracer

    def __repr__(self) -> str:
        return f"GraphValue({vars(self).get('node', '...')})"

    def __getattr__(self, name: str) -> Value:
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        return _stager().attr(self, name)

    def __setattr__(self, name: str, value: Value) -> None:
        setattr(_stager().of(self, False), name, value)

    def __call__(self, *args: Value, **kwargs: Value) -> Value:
        return _stager().callee(self)(*args, **kwargs)

    def __getitem__(self, key: Value) -> Value:
        return _stager().at(self, False)[key]

    def __setitem__(self, key: Value, value: Value) -> None:
        _stager().at(self, False)[key] = value

    def __delitem__(self, key: Value) -> None:
        del _stager().at(self, False)[key]

    def __iter__(self) -> Iterator[Value]:
        return _stager().native_iter(self)

    def __hash__(self) -> int:
        return _stager().native_hash(self) if ACTIVE.get() is not None else id(self)

    def __deepcopy__(self, memo: dict[int, Value]) -> Value:
        return self

    def __format__(self, spec: str) -> str:
        return format(_stager().native_conversion(self, None), spec)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Value],
        types: object,
        args: tuple[Value, ...] | None = (),
        kwargs: dict[str, Value] | None = None,
    ) -> Value:
        return _stager().torch_function(function, args, kwargs or {})

    def __array_ufunc__(self, ufunc: Value, method: str, *args: Value, **kwargs: Value) -> Value:
        return _stager().callee(ufunc if method == "__call__" else getattr(ufunc, method))(*args, **kwargs)


def _define(name: str, method: Callable[..., Value]) -> None:
    setattr(GraphValue, f"__{name}__", method)


def _define_operators() -> None:
    for name in "add sub mul truediv floordiv mod pow matmul lshift rshift and_ or_ xor".split():
        bare = name.rstrip("_")
        _define(bare, lambda self, other, name=name: _stager().binary(name, self, other))
        _define(f"r{bare}", lambda self, other, name=name: _stager().binary(name, other, self))
        _define(f"i{bare}", lambda self, other, name=f"i{bare}": _stager().binary(name, self, other))
    for name in "eq ne lt le gt ge".split():
        _define(name, lambda self, other, name=name: _stager().binary(name, self, other))
    for name in "neg pos invert abs".split():
        _define(name, lambda self, name=name: _stager().unary(name, self))
    for name, convert in {"bool": bool, "len": len, "int": int, "index": int, "float": float}.items():
        _define(name, lambda self, convert=convert: _stager().native_conversion(self, convert))


_define_operators()


class Choice(GraphValue):
    """One of a few objects, picked by a graph value. A use of it becomes a branch over the options."""

    selector: GraphValue
    options: Sequence[Value]
    sites: Sequence[Location | None]
    """The branches that made it. Specializing them would leave one option."""

    def __init__(self, selector: GraphValue, options: Sequence[Value], sites: Sequence[Location | None] = ()) -> None:
        vars(self).update(selector=selector, options=options, sites=sites, tracer=selector.tracer)

    @property
    def node(self) -> fx.Node:  # type: ignore[override]
        return _stager().node_of(self)


class MaybeUnbound(GraphValue):
    """What a variable or attribute holds when only some paths assign it. A use of it becomes a check."""

    is_bound: GraphValue
    value: Value
    variable: str

    def __init__(self, is_bound: GraphValue, value: Value, variable: str) -> None:
        vars(self).update(is_bound=is_bound, value=value, variable=variable, tracer=is_bound.tracer)

    @property
    def node(self) -> fx.Node:  # type: ignore[override]
        return _stager().node_of(self)


def split_bound(value: Value) -> tuple[Value, Value]:
    """Whether a slot with this value is bound, and what it holds if so."""
    if type(value) is MaybeUnbound:
        return value.is_bound, value.value
    if value is UNSET:
        return UNSET, UNSET
    return (False, UNSET) if value is UNBOUND else (True, value)


def join_bound(is_bound: Value, value: Value, variable: str) -> Value:
    """The inverse of `split_bound`."""
    if isinstance(is_bound, GraphValue):
        return MaybeUnbound(is_bound, value, variable)
    return value if is_bound else UNBOUND


class Poison(GraphValue):
    """What a slot holds when no graph value can express it. Only a use of it is a problem."""

    complain: Callable[[], NoReturn]

    def __init__(self, complain: Callable[[], NoReturn]) -> None:
        vars(self)["complain"] = complain

    @property
    def node(self) -> fx.Node:  # type: ignore[override]
        return self.complain()


class VarArgs(GraphValue):
    """All the items of a sequence of unknown length, standing in one position of a list or of a call's arguments.

    Among keyword arguments it stands for a mapping: a graph value, or the `Entries` of one optional keyword.
    """

    items: Value
    __hash__ = object.__hash__

    def __init__(self, items: Value) -> None:
        vars(self).update(items=items, tracer=vars(items).get("tracer"))

    @property
    def node(self) -> fx.Node:  # type: ignore[override]
        return _stager().refuse("a container whose size depends on the inputs reached code that was not rewritten")
