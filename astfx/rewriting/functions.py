"""Rewrites live functions, and remembers the result for as long as their code is alive."""

from __future__ import annotations

import inspect
import weakref
from types import CellType, CodeType, FunctionType
from typing import Any, Generic, NamedTuple, TypeVar

from astfx.rewriting import disk_cache
from astfx.rewriting.compiling import all_codes, compile_like, nested_codes
from astfx.rewriting.errors import NotRewritable
from astfx.rewriting.names import Reserved
from astfx.rewriting.routing import Routing
from astfx.rewriting.scopes import maybe_unbound
from astfx.rewriting.skeleton import lower_control_flow
from astfx.rewriting.source import find_definition, lines_of
from astfx.runtime import v1
from astfx.runtime.stored import flattened, stored_function

Value = TypeVar("Value")

_ASYNC_FLAGS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_RUNTIME_CELL = CellType(v1)


class _ByIdentity(Generic[Value]):
    """A weak mapping from code objects. Equal code objects may come from different files, so equality will not do."""

    def __init__(self) -> None:
        self.values: dict[int, Value] = {}
        self._references: dict[int, weakref.ref[CodeType]] = {}

    def setdefault(self, code: CodeType, value: Value) -> Value:
        """Each step is atomic, so threads that race agree on one value without a lock."""
        key, values, references = id(code), self.values, self._references

        def forget(reference: object) -> None:
            values.pop(key, None)
            references.pop(key, None)

        references.setdefault(key, weakref.ref(code, forget))
        return values.setdefault(key, value)


class _Rewrite(NamedTuple):
    code: CodeType
    cells: tuple[int, ...]  # for each free variable, its index in the original closure, or -1 for the runtime


class _Refusal(NamedTuple):
    """Not the exception itself, whose traceback would keep the caller's frames alive."""

    reason: str
    no_source: bool


_OUTCOMES: _ByIdentity[_Rewrite | _Refusal] = _ByIdentity()
# Every rewritten code object. The value refers to the original of a top-level one, and is None for a nested one.
_ORIGINS: _ByIdentity[weakref.ref[CodeType] | None] = _ByIdentity()


def rewritten(fn: FunctionType) -> FunctionType:
    """A function that does what `fn` does, through the runtime, on the same globals and cells.

    Raises NotRewritable if `fn` has no source, its source has changed, or it uses what cannot be lowered.
    """
    code = fn.__code__
    outcome = _OUTCOMES.values.get(id(code))
    if outcome is None:
        if id(code) in _ORIGINS.values:
            return fn
        if stored := stored_function(fn):  # its wrapper has nothing to add to a trace that is already running
            return rewritten(stored)
        outcome = _OUTCOMES.setdefault(code, _attempt(fn))
    if isinstance(outcome, _Refusal):
        raise NotRewritable(*outcome)
    cells = (*(fn.__closure__ or ()), _RUNTIME_CELL)
    closure = tuple([cells[index] for index in outcome.cells])
    result = FunctionType(outcome.code, fn.__globals__, fn.__name__, fn.__defaults__, closure)
    result.__kwdefaults__ = fn.__kwdefaults__
    result.__qualname__ = fn.__qualname__
    return result


def is_rewritten(code: CodeType) -> bool:
    """Whether `code` came from `rewritten`, as a function's own code or nested inside it."""
    return id(code) in _ORIGINS.values


def original_code(code: CodeType) -> CodeType:
    """The live code that `rewritten` made `code` from, or else `code` itself."""
    reference = _ORIGINS.values.get(id(code))
    return (reference and reference()) or code


def _attempt(fn: FunctionType) -> _Rewrite | _Refusal:
    live = fn.__code__
    try:
        code = _rewrite(fn)
    except NotRewritable as error:
        return _Refusal(str(error), error.no_source)
    except SyntaxError as error:
        return _Refusal(f"its rewritten form does not compile: {error.msg}", False)
    except (RecursionError, MemoryError):  # not remembered: the caller's stack may be what was too deep
        raise NotRewritable("it is nested too deeply to rewrite") from None
    _ORIGINS.setdefault(code, weakref.ref(live))
    _mark_nested(code)
    free = live.co_freevars
    return _Rewrite(code, tuple(free.index(name) if name in free else -1 for name in code.co_freevars))


def _rewrite(fn: FunctionType) -> CodeType:
    live = fn.__code__
    if live.co_flags & _ASYNC_FLAGS:
        raise NotRewritable("it is an async function")
    if unflattened := fn.__dict__.get("__astfx_flattened__"):
        return flattened(_rewrite(unflattened))
    qualname = getattr(live, "co_qualname", fn.__qualname__)
    stored_runtime = _stored_runtime_name(live, fn.__globals__)
    entry = disk_cache.entry_for(live, lines_of(live, fn.__globals__), qualname, stored_runtime)
    code = disk_cache.load(entry) if entry else None
    if code is None:
        code = _both_stages(live, qualname, fn.__globals__, stored_runtime)
        if entry:
            disk_cache.store(entry, code)
    return code


def _both_stages(live: CodeType, qualname: str, namespace: dict[str, Any], stored_runtime: str | None) -> CodeType:
    function, class_name, text = find_definition(live, qualname, namespace)
    names = Reserved.avoiding(text)
    doubtful = maybe_unbound(function)
    if stored_runtime is None:
        lower_control_flow(function, names)
    else:
        names = names._replace(runtime=stored_runtime)
    Routing(names, class_name, doubtful).generic_visit(function)
    return compile_like(live, qualname, function, class_name, () if stored_runtime else (names.runtime,))


def _stored_runtime_name(code: CodeType, namespace: dict[str, Any]) -> str | None:
    """The global through which `code` calls the runtime, if `astfx rewrite` has already applied stage 1 to it."""
    names = (name for inner in all_codes(code) for name in inner.co_names)
    return next((name for name in names if name.startswith("_fx") and namespace.get(name) is v1), None)


def _mark_nested(code: CodeType) -> None:
    for nested in nested_codes(code):
        is_class_body = not nested.co_flags & inspect.CO_NEWLOCALS
        if not is_class_body and not nested.co_flags & _ASYNC_FLAGS:
            _ORIGINS.setdefault(nested, None)
            _mark_nested(nested)
