"""Finds and builds the model that `file.py:Name` or `package.module:factory` names."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from astfx.cli.terminal import CommandError, one_line


def build(target: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A class, or a function that can be called with these arguments, is called. Anything else is the model."""
    found = find(target)
    name = target.rpartition(":")[2]
    if isinstance(found, nn.Module) and (args or kwargs):
        raise CommandError(f"{name} is a module that is built already, so it takes no --arg")
    if not callable(found):
        raise CommandError(f"{name} is a {type(found).__name__}, not a module, a class or a function")
    if isinstance(found, nn.Module):
        return found
    try:
        inspect.signature(found).bind(*args, **kwargs)
    except TypeError as error:
        if args or kwargs or isinstance(found, type):
            raise CommandError(f"cannot build {name}: {error}; give its arguments with --arg") from error
        return found
    except ValueError:  # it has no signature, so only the call can tell
        pass
    try:
        model = found(*args, **kwargs)
    except Exception as error:
        raise CommandError(f"cannot build {name}: {one_line(error)}") from error
    if not callable(model):
        raise CommandError(f"{name}() gives a {type(model).__name__}, not a module or a function")
    return model


def find(target: str) -> Any:
    """The object that the target names."""
    place, colon, path = target.rpartition(":")
    if not (place and colon and all(part.isidentifier() for part in path.split("."))):
        raise CommandError(f"expected FILE.py:NAME or MODULE:NAME, not {target!r}")
    found: Any = _import(place)
    for part in path.split("."):
        if not hasattr(found, part):
            close = difflib.get_close_matches(part, dir(found), 1)
            raise CommandError(f"{place} has no {path!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        found = getattr(found, part)
    return found


def _import(place: str) -> ModuleType:
    is_file = place.endswith(".py") or os.sep in place
    if is_file and not os.path.isfile(place):
        raise CommandError(f"{place}: no such file")
    try:
        if is_file:
            return _import_file(Path(place).absolute())
        sys.path.insert(0, os.getcwd())  # as `python -m` does
        return importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise CommandError(f"cannot import {place}: {one_line(error)}") from error


def _import_file(path: Path) -> ModuleType:
    """Under the name that `import` would give it, so that relative imports work and saved graphs load."""
    folder, parts = path.parent, [] if path.name == "__init__.py" else [path.stem]
    while (folder / "__init__.py").exists() and folder != folder.parent:
        folder, parts = folder.parent, [folder.name, *parts]
    sys.path.insert(0, str(folder))
    name = ".".join(parts)
    if all(part.isidentifier() for part in parts):
        module = importlib.import_module(name)
        if (file := getattr(module, "__file__", None)) and path.samefile(file):
            return module
    # The name is taken, or no name at all.
    spec = importlib.util.spec_from_file_location("astfx_target", path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
