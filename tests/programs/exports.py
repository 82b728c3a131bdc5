"""The modes in which a program leaves Python. They are slow, so they run only when `--modes` names them.

An export is for inference and fixes all but the tensors. So only the numbers in the result are compared, and an error
counts by being raised.
"""

from __future__ import annotations

import contextlib
import functools
import io
import traceback
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

import astfx
from astfx.passes import LoweringError
from tests.normalizing.support import Lowered
from tests.programs import observing


class Target(NamedTuple):
    export: Callable[[nn.Module, tuple[Any, ...]], Callable[..., Any]]
    is_torch: bool = True
    """Whether it draws torch's numbers, and writes to its arguments."""


def _program(model: nn.Module, example: tuple[Any, ...]) -> Callable[..., Any]:
    return astfx.export(model, example, check=False).module()


def _decomposed(model: nn.Module, example: tuple[Any, ...]) -> Callable[..., Any]:
    return astfx.export(model, example, check=False).run_decompositions({}).module()


def _by_torch(model: nn.Module, example: tuple[Any, ...]) -> Callable[..., Any]:
    sizes = [{0: torch.export.Dim.AUTO}] * len(example)
    return torch.export.export(
        astfx.symbolic_trace(model, example_args=example), example, dynamic_shapes=sizes
    ).module()


def _onnx(model: nn.Module, example: tuple[Any, ...]) -> Callable[..., Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    program = astfx.export_onnx(model, example, check=False)
    if any(node.op_type.startswith("Random") and not node.metadata_props for node in program.model.graph.all_nodes()):
        raise LoweringError("the program draws numbers, and onnxruntime would draw others")
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    names = [each.name for each in session.get_inputs()]
    return lambda *given: list(map(torch.from_numpy, session.run(None, {a: b.numpy() for a, b in zip(names, given)})))


def _normal(model: nn.Module, example: tuple[Any, ...], **options: Any) -> Callable[..., Any]:
    """The normal form alone, which is many times quicker than an export."""
    lowered = Lowered(model, example, **options)
    if lowered.normal.reset:
        warnings.warn("each call starts from the present value", astfx.TraceWarning, stacklevel=1)
    return lowered


TARGETS = {
    "normal": Target(_normal),
    "normal-growing": Target(functools.partial(_normal, carries_may_grow=True, state="io")),
    "export": Target(_program),
    "decomposed": Target(_decomposed),
    "torch-export": Target(_by_torch),
    "onnx": Target(_onnx, is_torch=False),
}


class _Closed(nn.Module):
    """The program as a function of its tensors."""

    def __init__(self, module: ModuleType, seed: int) -> None:
        super().__init__()
        observing.seed_draws(0)
        self.program = module.build()
        _, _, self.n, self.flag, mask, _ = observing.arguments(seed, 0)
        self.has_mask = mask is not None

    def forward(self, x: Any, y: Any, mask: Any) -> Any:
        return self.program(x, y, self.n, self.flag, mask if self.has_mask else None, [7])


def _tensors(seed: int, index: int) -> tuple[Any, ...]:
    """The last call has one row, which is where exporters take shortcuts."""
    x, y, *_ = observing.arguments(seed, index)
    rows = 1 if index == observing.CALLS - 1 else None
    return tuple(each[:rows].clone() for each in (x, y, x.flip(0) * y))


def _numbers(value: Any) -> list[torch.Tensor]:
    found = (leaf for key, leaf in observing.leaves(value, "", {}) if not key.endswith(".requires_grad"))
    return [torch.as_tensor(each).double() for each in found if isinstance(each, (torch.Tensor, int, float))]


def _run(function: Callable[..., Any], seed: int, index: int, with_arguments: bool) -> list[torch.Tensor] | Exception:
    given = _tensors(seed, index)
    observing.seed_draws(index)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            result = function(*given)
    except Exception as error:
        return error
    return _numbers((result, given) if with_arguments else result)


def _agree(wanted: list[torch.Tensor], got: list[torch.Tensor]) -> bool:
    return len(wanted) == len(got) and all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True) for a, b in zip(wanted, got)
    )


def _summary(error: BaseException) -> tuple[str, str]:
    return f"{type(error).__name__}: {error}".partition("\n")[0], "".join(traceback.format_exception(error))


@torch.no_grad()
def judge(mode: str, module: ModuleType, seed: int) -> tuple[str, ...]:
    """The verdict, and if it is not "agrees" the detail and the traceback."""
    target = TARGETS[mode]
    if isinstance(error := _run(_Closed(module, seed).eval(), seed, 0, False), Exception):
        return "refused", "the program raises on the example", _summary(error)[1]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            exported = target.export(_Closed(module, seed).eval(), _tensors(seed, 0))
        except Exception as error:
            return "refused" if isinstance(error, (LoweringError, astfx.TraceError)) else "crash", *_summary(error)
    said = " ".join(str(each.message) for each in caught if issubclass(each.category, astfx.TraceWarning))
    model = _Closed(module, seed).eval()
    for index in range(observing.CALLS):
        model = _Closed(module, seed).eval() if "starts from the present value" in said else model
        wanted, got = (_run(each, seed, index, target.is_torch) for each in (model, exported))
        if isinstance(wanted, Exception):
            # An operation that fails may be dead. After any error, the two may have got to different states.
            is_missed = observing.is_planned(wanted) and not isinstance(got, Exception)
            return ("mismatch", f"call {index}: expected {wanted!r}, got no error") if is_missed else ("agrees",)
        if isinstance(got, Exception):
            detail, trace = _summary(got)
            return "guarded" if index > 1 else "mismatch", f"call {index}: expected no error, got {detail}", trace
        if not _agree(wanted, got):
            return "mismatch", " ".join(f"call {index}: expected {wanted}, got {got}".split())
    return ("agrees",)
