"""The policy for a function or class that nothing else is known about, by the library that it comes from."""

from __future__ import annotations

import enum
import inspect
import types
from typing import Any

import torch

from astfx.capture.interpreter.calls import construction, settings
from astfx.capture.interpreter.calls.decisions import Decision, Ruling
from astfx.capture.state import objects
from astfx.capture.state.tables import by_name
from astfx.torch_private import operators

_D = Decision


# By the module that defines a Python function. The longest prefix wins.
_MODULES = by_name(
    {
        _D.RECORD: """torch.nn.functional torch.functional torch._tensor torch.nn.init torch.random torch.nn.utils.rnn
            torch.nn.utils.clip_grad torch._lowrank torch.signal torch.sparse torch.nested torch.serialization
            torch.nn.attention.flex_attention torch._higher_order_ops torch.utils.dlpack
            torch.autograd.forward_ad secrets uuid astfx.ir""",
        _D.BY_ARGUMENTS: """torch.cuda torch.xpu torch.mps torch.backends torch.accelerator torch.distributed torch.onnx
            torch.amp torch.torch_version torch.fx.experimental.symbolic_shapes numpy""",
        _D.AT_TRACE_TIME: """torch.compiler torch._dynamo torch.fx._symbolic_trace torch._guards
            inspect typing typing_extensions importlib abc traceback packaging""",
        _D.ENTER: """contextlib collections _collections_abc functools dataclasses
            astfx.capture.interpreter.expressions.prelude astfx.runtime.patterns
            astfx.lowering.normalizing.specializing.packing""",
        _D.REPORT: "logging warnings _py_warnings",
        _D.AS_IS: "astfx",
    }
)
_COMPILED_ACCESSORS = "__getattr__ __setattr__ __delattr__ training".split()  # they lead to the module inside
_COMPILER_HINTS = "mark_static_address mark_static mark_dynamic maybe_mark_dynamic mark_unbacked".split()
_MODULE_READERS = "get_submodule _get_name __repr__".split()
# The functions that differ from the rest of their module.
_FUNCTIONS = by_name(
    {
        _D.AT_TRACE_TIME: """functools.wraps functools.update_wrapper collections.namedtuple contextlib.contextmanager
            dataclasses.dataclass torch._jit_internal.is_scripting torch.jit._trace.is_tracing torch.jit.annotate
            torch._ops.OpOverloadPacket.__getattr__""",
        _D.RECORD: """torch.autograd.grad torch.autograd.backward""",
        _D.ENTER: """torch.nn.utils.rnn._packed_sequence_init_args torch.nn.utils.rnn.invert_permutation """
        + " ".join(f"torch._dynamo.eval_frame.OptimizedModule.{name}" for name in _COMPILED_ACCESSORS),
        _D.ENTER_IF_NEEDED: "functools.singledispatch.<locals>.dispatch",
        _D.REPORT: " ".join(f"torch._dynamo.decorators.{name}" for name in _COMPILER_HINTS),
        _D.HOLD: " ".join(f"torch.nn.modules.module.Module.{name}" for name in _MODULE_READERS),
    }
)
_LIBRARIES = ("torch", "numpy", "astfx", "packaging", "typing_extensions")  # these and Python's own go by the tables
_COLLECTIVES = "torch.distributed.distributed_c10d"
_IN_CALLERS_FRAME = frozenset({"locals", "globals", "_getframe", "exc_info", "__build_class__"})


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


def of_function(function: types.FunctionType) -> Ruling:
    written_in, claimed = str(function.__globals__.get("__name__")), str(function.__module__)
    package = written_in.partition(".")[0]
    is_wrapper = package != claimed.partition(".")[0]  # a decorator's wrapper claims the module of what it wraps
    if package not in _LIBRARIES and not objects.is_standard(package):
        return Ruling(_D.ENTER, "it is the model's own Python")
    if is_wrapper and package == "astfx":
        return Ruling(_D.AS_IS, "it is a wrapper of the tracer's")
    module = written_in if is_wrapper else claimed
    if package == "torch" and (found := settings.ruling(function, module)):
        return found
    if (
        module == _COLLECTIVES
        and "." not in function.__qualname__
        and not function.__name__.startswith(("_", "get_", "is_"))
    ):
        return Ruling(_D.COLLECTIVE, "it talks to other processes")
    listed = _FUNCTIONS.get(f"{module}.{function.__qualname__}") or (None if is_wrapper else _by_module(module))
    if listed is None and (is_wrapper or package == "torch"):
        return Ruling(_D.ENTER, "it may call the model's code")
    if listed is None:
        return Ruling(_D.ENTER_IF_NEEDED, f"it is a helper from {package}")
    if listed is _D.RECORD and package == "torch" and _is_helper(function, module):
        return Ruling(_D.ENTER, "it is a helper of torch's operations")
    if listed is _D.RECORD and claimed == "torch._tensor":
        return Ruling(_D.RECORD_METHOD, "it is a method of tensors")
    return Ruling(listed, f"it is defined in {module}")


def _makes_tensors(cls: type) -> bool:
    is_legacy = cls is torch.autograd.Variable or isinstance(cls, type(torch.FloatTensor))
    return issubclass(cls, torch.Tensor) or is_legacy


def of_class(cls: type) -> Ruling:
    package, listed = objects.package_of(cls), _by_module(cls.__module__)
    if _makes_tensors(cls) or cls is torch.Generator:
        return Ruling(_D.RECORD, "each call makes a new tensor or generator")
    if package == "torch" and issubclass(cls, (torch.Stream, torch.Event, torch.cuda.Stream, torch.cuda.Event)):
        return Ruling(_D.RECORD, "each call makes a new stream or event")
    is_native_context = objects.defines(cls, "__enter__") and not inspect.isfunction(
        objects.class_attribute(cls, "__enter__")
    )
    if package == "torch" and is_native_context and cls is not torch.device:
        return Ruling(_D.UNSUPPORTED, "it is a context", (f"the context {cls.__name__} switches a setting unseen",))
    if not construction.has_python_constructor(cls) or issubclass(cls, enum.Enum):
        decision = _D.HOLD if issubclass(cls, BaseException) else _D.BY_ARGUMENTS
        return Ruling(decision, "it has no constructor to trace")
    is_unlisted_standard = listed is None and objects.is_standard(package) and package != "builtins"
    if is_unlisted_standard or listed in (_D.BY_ARGUMENTS, _D.AT_TRACE_TIME, _D.REPORT):
        return Ruling(_D.BY_ARGUMENTS, f"it is defined in {cls.__module__}")
    return Ruling(_D.CONSTRUCT, "it is a class written in Python")


def of_builtin(function: Any) -> Ruling:
    name, home = function.__name__, function.__module__ or ""
    if home in ("builtins", "sys") and name in _IN_CALLERS_FRAME:
        return Ruling(_D.AS_IS, "it looks at its caller's frame")
    if operators.tensor_function_name(function):
        return Ruling(_D.RECORD, "it is an operation of torch's")
    if (home == "time" and "time" in name) or name in ("perf_counter", "monotonic", "urandom"):
        return Ruling(_D.RECORD, "each call gives another value")
    if home.startswith("torch") and (found := settings.ruling(function, home)):
        return found
    return Ruling(_D.BY_ARGUMENTS, "it is a function written in C")
