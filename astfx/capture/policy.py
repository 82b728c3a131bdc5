"""Decides what happens to a call of a function or class. The decision depends on the callee alone."""

from __future__ import annotations

import enum
import types
from typing import Any

import torch

from astfx.capture import construction, objects
from astfx.torch_private import tracing


class Decision(enum.Enum):
    ENTER = "rewrite it and trace its body"
    RECORD = "one node, whatever the arguments"
    BY_ARGUMENTS = "run it on plain values, and record it on any others"
    ENTER_IF_NEEDED = "run it on plain values, and enter it on any others"
    AT_TRACE_TIME = "run it now, whatever the arguments"
    REPORT = "a log message"
    CONSTRUCT = "make an instance and trace its constructor"
    HOLD = "run it: it only keeps its arguments"
    AS_IS = "call it from the caller's own frame"


_D = Decision


def _table(rows: dict[Decision, str]) -> dict[str, Decision]:
    return {name: decision for decision, names in rows.items() for name in names.split()}


# By the module that defines a Python function. The longest prefix wins.
_MODULES = _table(
    {
        _D.RECORD: """torch.nn.functional torch.functional torch._tensor torch.nn.init torch.random torch.nn.utils.rnn
            torch.nn.utils.clip_grad torch._lowrank torch.signal torch.sparse torch.nested torch.serialization
            torch.cuda.random torch.nn.attention.flex_attention torch._higher_order_ops torch.utils.dlpack
            torch.autograd.forward_ad secrets uuid astfx.ir""",
        _D.BY_ARGUMENTS: """torch.cuda torch.xpu torch.mps torch.backends torch.accelerator torch.distributed torch.onnx
            torch.amp torch.torch_version torch.fx.experimental.symbolic_shapes numpy""",
        _D.AT_TRACE_TIME: """torch.compiler torch._dynamo torch.fx._symbolic_trace torch._guards
            inspect typing typing_extensions importlib abc traceback packaging""",
        _D.ENTER: """contextlib collections _collections_abc functools dataclasses
            astfx.capture.prelude astfx.runtime.patterns""",
        _D.REPORT: "logging warnings _py_warnings",
        _D.AS_IS: "astfx",
    }
)
_LISTINGS = "parameters buffers children modules".split()
_MODULE_READERS = [*_LISTINGS, *(f"named_{name}" for name in _LISTINGS), "get_submodule", "_get_name", "__repr__"]
# The functions that differ from the rest of their module.
_FUNCTIONS = _table(
    {
        _D.AT_TRACE_TIME: """functools.wraps functools.update_wrapper collections.namedtuple contextlib.contextmanager
            dataclasses.dataclass torch._jit_internal.is_scripting torch.jit._trace.is_tracing torch.jit.annotate""",
        _D.RECORD: """torch.autograd.grad torch.autograd.backward torch.set_default_dtype torch.set_default_device
            torch.use_deterministic_algorithms torch.distributed.distributed_c10d.barrier""",
        _D.ENTER: "torch.nn.utils.rnn._packed_sequence_init_args torch.nn.utils.rnn.invert_permutation",
        _D.HOLD: " ".join(f"torch.nn.modules.module.Module.{name}" for name in _MODULE_READERS),
    }
)
_IN_CALLERS_FRAME = frozenset({"super", "locals", "globals", "dir", "_getframe", "exc_info", "__build_class__"})


def _by_module(module: str) -> Decision | None:
    while module:
        if module in _MODULES:
            return _MODULES[module]
        module = module.rpartition(".")[0]
    return None


def _is_helper(function: types.FunctionType, module: str) -> bool:
    """Whether a function in one of torch's modules of operations is no operation itself."""
    name, qualified = function.__name__, function.__qualname__
    is_private = name.startswith("_") and not name.startswith("__")
    is_nested = "." in qualified and module != "torch._tensor"
    return (is_private or is_nested) and "boolean_dispatch" not in qualified


def _of_python_function(function: types.FunctionType) -> Decision:
    written_in, claimed = str(function.__globals__.get("__name__")), str(function.__module__)
    package = written_in.partition(".")[0]
    is_own = package == claimed.partition(".")[0]  # a decorator's wrapper claims the module of what it wraps
    if not is_own and package == "astfx":
        return _D.AS_IS
    module = claimed if is_own else written_in
    if package in ("torch", "numpy", "astfx", "packaging", "typing_extensions") or objects.is_standard(package):
        found = _FUNCTIONS.get(f"{module}.{function.__qualname__}") or (_by_module(module) if is_own else _D.ENTER)
        if found is _D.RECORD and package == "torch" and _is_helper(function, module):
            return _D.ENTER
        return found or (_D.ENTER if package == "torch" else _D.ENTER_IF_NEEDED)
    return _D.ENTER


def _of_class(cls: type) -> Decision:
    package = objects.package_of(cls)
    if cls is super:
        return _D.AS_IS
    if (
        issubclass(cls, torch.Tensor)
        or cls in (torch.autograd.Variable, torch.Generator)
        or isinstance(cls, type(torch.FloatTensor))
    ):
        return _D.RECORD
    if not construction.has_python_constructor(cls) or issubclass(cls, enum.Enum):
        return _D.HOLD if issubclass(cls, BaseException) else _D.BY_ARGUMENTS
    by_module = _by_module(cls.__module__)
    if by_module in (_D.BY_ARGUMENTS, _D.AT_TRACE_TIME, _D.REPORT) or (
        objects.is_standard(package) and by_module is None and package != "builtins"
    ):
        return _D.BY_ARGUMENTS
    return _D.CONSTRUCT


def _of_builtin(function: Any) -> Decision:
    name, home = function.__name__, function.__module__ or ""
    if home in ("builtins", "sys") and name in _IN_CALLERS_FRAME:
        return _D.AS_IS
    is_volatile = (home == "time" and "time" in name) or name in ("perf_counter", "monotonic", "urandom")
    if is_volatile or tracing.is_tensor_function(function):
        return _D.RECORD
    is_setter = name.lstrip("_").startswith(("set_", "manual_seed", "push_saved", "pop_saved")) or "_set_" in name
    return _D.RECORD if home.startswith("torch") and is_setter else _D.BY_ARGUMENTS


def decide(callee: Any) -> Decision:
    if isinstance(callee, types.FunctionType):
        return _of_python_function(callee)
    if isinstance(callee, type):
        return _of_class(callee)
    if isinstance(callee, types.BuiltinFunctionType):
        return _of_builtin(callee)
    is_operator = isinstance(
        callee, (*tracing.OPERATOR_CLASSES, tracing.HigherOrderOperator, torch.library.CustomOpDef)
    )
    return _D.RECORD if is_operator else _D.BY_ARGUMENTS
