"""The tracers under comparison, each as a function of a model and one example call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

import astfx
from benchmarks.recipes import Call


def with_astfx(model: nn.Module, example: Call, **options: Any) -> fx.GraphModule:
    return astfx.symbolic_trace(model, example_args=example.args, example_kwargs=example.kwargs, **options)


def with_fx(model: nn.Module, example: Call) -> fx.GraphModule:
    """Gives torch.fx its best chance: first with the parameters that the example leaves out fixed, then without."""
    signature = inspect.signature(model.forward)
    given = signature.bind(*example.args, **example.kwargs).arguments
    fixed = {
        name: p.default for name, p in signature.parameters.items() if name not in given and p.default is not p.empty
    }
    try:
        return fx.symbolic_trace(model, concrete_args=fixed)
    except Exception:
        return fx.symbolic_trace(model)


def _automatic_sizes(model: nn.Module, example: Call) -> Any:
    """Every size is dynamic where torch.export can keep it so."""
    sizes = torch.export.ShapesCollection()
    for leaf in pytree.tree_leaves((example.args, example.kwargs)):
        if isinstance(leaf, torch.Tensor):
            sizes[leaf] = [torch.export.Dim.AUTO] * leaf.dim()
    return sizes.dynamic_shapes(model, example.args, example.kwargs)


def exported(model: nn.Module, example: Call) -> torch.export.ExportedProgram:
    return torch.export.export(model, *example, dynamic_shapes=_automatic_sizes(model, example))


def in_onnx(model: nn.Module, example: Call) -> torch.onnx.ONNXProgram:
    sizes = _automatic_sizes(model, example)
    return torch.onnx.export(model, example.args, kwargs=example.kwargs, dynamic_shapes=sizes, verbose=False)


def session_of(program: torch.onnx.ONNXProgram) -> Any:
    """An onnxruntime session with one thread."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)


def _in_onnxruntime(program: torch.onnx.ONNXProgram) -> Callable[..., Any]:
    session = session_of(program)

    def run(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        feed = {spec.name: each.numpy() for spec, each in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.from_numpy(each) for each in session.run(None, feed)]

    return run


TRACERS: dict[str, Callable[[nn.Module, Call], Callable[..., Any]]] = {
    "astfx": with_astfx,
    "torch.fx": with_fx,
    "torch.export": lambda model, example: exported(model, example).module(),
    "TorchScript": lambda model, example: torch.jit.script(model),
    "astfx.export": lambda model, example: astfx.export(model, *example).module(),
    "torch.onnx": lambda model, example: _in_onnxruntime(in_onnx(model, example)),
    "astfx.export_onnx": lambda model, example: _in_onnxruntime(astfx.export_onnx(model, *example)),
}
