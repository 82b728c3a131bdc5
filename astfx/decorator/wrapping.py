"""Puts graphs in the place of a class's `forward`, a module's `forward`, or a function."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar, overload

import torch
from torch import fx, nn
from torch.nn.parallel import DistributedDataParallel

from astfx.capture.state.options import Options
from astfx.decorator.cache import Graphs
from astfx.decorator.keys import positional_names
from astfx.decorator.signatures import stand_in
from astfx.runtime import ACTIVE, v1
from astfx.runtime.stored import stored_function, traceable
from astfx.torch_private import modules
from astfx.torch_private.graphs import is_fx_tracing, is_jit_tracing
from astfx.value import Value

T = TypeVar("T", bound=Callable[..., Any])

_OPTIONS = ("control_flow", "training", "strict", "leaf_modules", "leaf_functions", "max_nodes", "library_path")
_GRAPHS = "_astfx_graphs"
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@overload
def trace(target: T, /, **options: Value) -> T: ...
@overload
def trace(**options: Value) -> Callable[[T], T]: ...
def trace(target: Callable[..., Value] | None = None, /, **options: Value) -> Callable[..., Value]:
    """Make calls of a module class, a module, a method or a function run its graph.

    The first call is the example. A class or a module is changed in place and returned. The options are those of
    `symbolic_trace`, without the examples. The graph is there to be run, so `library_path` is "eager" by default.
    """
    for name in options:
        if name not in _OPTIONS:
            hint = "its first call is the example" if "args" in name else f"its options are {', '.join(_OPTIONS)}"
            raise TypeError(f"astfx.trace has no option {name!r}; {hint}")
    Options(**options)  # a bad value is reported here, and not at the first call
    if target is None:
        return functools.partial(trace, **options)
    if isinstance(target, type) and issubclass(target, nn.Module):
        target.forward = _Decoration(_forward_of(target), options, is_method=True).wrapper()  # type: ignore[method-assign]
    elif isinstance(target, DistributedDataParallel):  # its own `forward` has to run, for the gradients' exchange
        trace(target.module, **options)
    elif isinstance(target, nn.Module):
        target.forward = _InstanceForward(target, _own_forward(target), options)
    elif isinstance(target, FunctionType):
        function = _plain(target)
        return _Decoration(function, options, is_method=positional_names(function)[:1] == ("self",)).wrapper()
    else:
        raise TypeError(f"astfx.trace takes an nn.Module subclass, a module or a Python function, not {target!r}")
    return target


def graph_of(decorated: Callable[..., Value]) -> fx.GraphModule:
    """The graph that the last call of a decorated module, bound method or function ran.

    Later calls run this very object, so an edit followed by `recompile()` takes effect until it is traced again.
    """
    decorated = decorated.module if isinstance(decorated, DistributedDataParallel) else decorated
    function = decorated.forward if isinstance(decorated, nn.Module) else decorated
    owner = getattr(function, "__self__", None)
    decoration = getattr(function, "__astfx_decoration__", None)
    if isinstance(decorated, type) and issubclass(decorated, nn.Module):
        raise TypeError(f"each instance has its own graph, so pass a {decorated.__name__} rather than the class")
    if decoration is None:
        name = type(decorated).__name__ + ".forward" if isinstance(decorated, nn.Module) else repr(decorated)
        raise TypeError(f"{name} is not decorated with astfx.trace")
    module = decoration.graphs_for(owner if isinstance(owner, nn.Module) else None).current
    if module is None:
        raise ValueError(f"{decoration.function.__qualname__} has no graph yet; its first call traces it")
    return module


def _plain(function: Value) -> FunctionType:
    """Decorating again replaces the options."""
    while "__astfx_decoration__" in getattr(function, "__dict__", ()) and function.__astfx_decoration__.wraps(function):
        function = function.__astfx_decoration__.function
    if not isinstance(function, FunctionType):
        raise TypeError(f"astfx.trace needs a Python function, and {function!r} is none")
    if function.__code__.co_flags & _SUSPENDS:
        raise TypeError(
            f"a graph cannot be suspended, so {function.__qualname__} cannot be traced; decorate its caller"
        )
    return function


def _forward_of(cls: type[nn.Module]) -> FunctionType:
    if cls.forward is nn.Module.forward:
        raise TypeError(f"{cls.__name__} has no forward method to trace")
    return _plain(cls.forward)


def _own_forward(module: nn.Module) -> FunctionType | None:
    """A function that was bound to this module in place of its class's `forward`."""
    own = vars(module).get("forward")
    if own is None or isinstance(own, _InstanceForward):
        return None if own is None else own.own
    if not isinstance(own, MethodType) or own.__self__ is not module:
        raise TypeError(
            f"the forward of this {type(module).__name__} was replaced by {own!r}, which is no method of it"
        )
    return _plain(own.__func__)


class _GraphsOfModule(dict["_Decoration", Graphs]):
    """Lies in the module's `__dict__`, so that it dies with the module. Copies and pickles get None instead."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Decoration:
    """One use of the decorator."""

    def __init__(self, function: FunctionType, options: dict[str, Any], is_method: bool) -> None:
        self.function, self.options, self.is_method = function, options, is_method
        self.for_stock_tracers = traceable(stored_function(function) or function)
        self.ownerless = Graphs(function, None, options)
        self._wrapper: Callable[..., Any] | None = None

    def wraps(self, function: object) -> bool:
        """`functools.wraps` hands attributes on to other decorators' wrappers, so having them proves nothing."""
        return function is self._wrapper

    def graphs_for(self, owner: nn.Module | None) -> Graphs:
        if owner is None:
            return self.ownerless
        table = vars(owner).get(_GRAPHS)
        graphs = table and table.get(self)
        if not graphs or graphs.owner is not owner:  # a shallow copy starts with the original's table
            others = {key: each for key, each in (table or {}).items() if each.owner is owner}
            graphs = Graphs(self.function, owner, self.options)
            vars(owner)[_GRAPHS] = _GraphsOfModule({**others, self: graphs})
        return graphs

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        if torch.compiler.is_compiling() or is_jit_tracing():
            return self.function(*args, **kwargs)
        if ACTIVE.get() is not None:
            return v1.callee(self.function)(*args, **kwargs)
        if is_fx_tracing():
            return self.for_stock_tracers(*args, **kwargs)
        owner = args[0] if self.is_method and args and isinstance(args[0], nn.Module) else None
        # A hook for all modules has to see the blocks that a graph has inlined. A replica lives for only one call.
        if modules.has_global_hooks() or (owner is not None and modules.is_replica(owner)):
            return self.function(*args, **kwargs)
        return self.graphs_for(owner).call(args if owner is None else args[1:], kwargs)

    def wrapper(self) -> Callable[..., Any]:
        wrapper = self._wrapper = stand_in(self.function, self.call, self.for_stock_tracers)
        original = stored_function(self.function) or self.function
        vars(wrapper).update(__astfx_traceable__=original, __astfx_decoration__=self)
        return wrapper


class _InstanceForward:
    """The `forward` of one decorated module. Unlike a bound method, it is still decorated after pickling.

    It lies in the module's `__dict__`, so a shallow copy of the module gets this very object, and Python does not say
    through which of the two it was found. The frame of `nn.Module.__call__` does.
    """

    def __init__(self, module: nn.Module, own: FunctionType | None, options: dict[str, Any]) -> None:
        self.__self__, self.own = module, own
        self._of_class = type(module).forward
        function = own or _forward_of(type(module))
        self.__astfx_decoration__ = _Decoration(function, options, is_method=True)
        self.__astfx_traceable__ = self.__wrapped__ = MethodType(function, module)

    def __call__(self, *args: Value, **kwargs: Value) -> Value:
        caller = None if torch.compiler.is_compiling() else modules.module_called_in(sys._getframe(1))
        module = caller if caller is not None and vars(caller).get("forward") is self else self.__self__
        current = self
        if module is not self.__self__ or type(module).forward is not self._of_class:
            current = _InstanceForward(module, self.own, self.__astfx_decoration__.options)
            if vars(module).get("forward") is self:
                vars(module)["forward"] = current
        return current.__astfx_decoration__.call((module, *args), kwargs)

    def __astfx_method_of__(self, module: nn.Module) -> MethodType:
        """What a trace enters in place of this, when it calls a module that holds it."""
        return MethodType(self.own or _forward_of(type(module)), module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _InstanceForward, (self.__self__, self.own, self.__astfx_decoration__.options)
