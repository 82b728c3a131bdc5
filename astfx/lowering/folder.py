"""Writes a GraphModule as a Python package."""

from __future__ import annotations

import os
import textwrap
from pathlib import Path

import torch
from torch import fx

from astfx.ir.codegen import is_name
from astfx.ir.containers import make_plain
from astfx.ir.graph import holder_of
from astfx.ir.portable import by_name
from astfx.ir.regions import LoweringError, Region
from astfx.ir.root import ROOT_ATTRIBUTE, Root
from astfx.lowering.readable import write_function
from astfx.lowering.readable.draft import Draft
from astfx.lowering.source import imports_for
from astfx.torch_private import modules

_MODULE = """\
{imports}


class {name}({torch}.nn.Module):
    def __init__(self):
        super().__init__()
        state = {torch}.load({path}(__file__).with_name("state.pt"), weights_only=False)
        self.__dict__ = state.__dict__

{forward}"""


def write_folder(module: fx.GraphModule, folder: str | os.PathLike[str], module_name: str) -> None:
    """Write `module.py` with the class, `state.pt` with its attributes, and an `__init__.py`."""
    if not is_name(module_name):
        raise ValueError(f"module_name must be a Python name, not {module_name!r}")
    writer = Draft(module, reserved=[module_name])
    forward = textwrap.indent(write_function(writer), "    ")
    spellings = {"torch": writer.global_name("torch", torch), "path": writer.reference(Path)}
    imports, nameless = imports_for(writer.globals)
    if nameless:
        raise LoweringError(
            f"to_folder cannot import {writer.globals[nameless[0]]!r}; define it at a module's top level"
        )
    state = holder_of(module)
    vars(state).update({name: by_name(value) for name, value in vars(state).items()})
    make_plain(state, {})
    if not writer.regions_called:
        for name in [name for name, child in state.named_children() if isinstance(child, Region)]:
            del modules.children(state)[name]
    if (handle := vars(state).pop(ROOT_ATTRIBUTE, None)) and ROOT_ATTRIBUTE in forward:
        vars(state)[ROOT_ATTRIBUTE] = Root(state, handle.model_class) if handle.module is module else handle
    path = Path(folder)
    path.mkdir(parents=True, exist_ok=True)
    torch.save(state, path / "state.pt")
    text = _MODULE.format(imports="\n".join(imports), name=module_name, forward=forward, **spellings)
    (path / "module.py").write_text(text, encoding="utf-8")
    (path / "__init__.py").write_text(f"from .module import {module_name}\n", encoding="utf-8")
