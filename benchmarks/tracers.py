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


def exported(model: nn.Module, example: Call) -> torch.export.ExportedProgram:
    """Every size is dynamic where torch.export can keep it so."""
    sizes = torch.export.ShapesCollection()
    for leaf in pytree.tree_leaves((example.args, example.kwargs)):
        if isinstance(leaf, torch.Tensor):
            sizes[leaf] = [torch.export.Dim.AUTO] * leaf.dim()
    dynamic = sizes.dynamic_shapes(model, example.args, example.kwargs)
    return torch.export.export(model, example.args, example.kwargs, dynamic_shapes=dynamic)


TRACERS: dict[str, Callable[[nn.Module, Call], Callable[..., Any]]] = {
    "astfx": with_astfx,
    "torch.fx": with_fx,
    "torch.export": lambda model, example: exported(model, example).module(),
    "TorchScript": lambda model, example: torch.jit.script(model),
}
