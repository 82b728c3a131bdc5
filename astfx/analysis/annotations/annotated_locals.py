"""The type that the user wrote on a local variable. Python keeps no record of it, so it is read from the line."""

from __future__ import annotations

import ast
import operator
import re
import sys
import types
import typing
from typing import Any

import torch
from torch import fx

from astfx.analysis.annotations import hints
from astfx.analysis.annotations.hints import NUMBERS, Hint
from astfx.ir.nodes import last_frame

_ALWAYS_KNOWN = {**vars(typing), "torch": torch} | {cls.__name__: cls for cls in (*NUMBERS, str, list, tuple, dict)}


def type_of(node: fx.Node) -> Hint:
    """The `T` of the line `name: T = callee(...)`, if the node is that call."""
    frame = last_frame(node)
    if frame is None or not re.match(r"\s*\w+\s*:.*=", frame["text"]):
        return None
    for ending in ("", ")"):  # the call may go on in the next lines
        try:
            statement = ast.parse(frame["text"].strip() + "\n" + ending).body[0]
        except SyntaxError:
            continue
        if isinstance(statement, ast.AnnAssign) and _is_outermost(statement.value, node, frame["text"]):
            files = (vars(module) for module in list(sys.modules.values()) if isinstance(module, types.ModuleType))
            scope = next((names for names in files if names.get("__file__") == frame["file"]), {})
            try:
                return hints.normal(_look_up(statement.annotation, {**_ALWAYS_KNOWN, **scope}))
            except (AttributeError, KeyError, TypeError, SyntaxError):
                return None
    return None


def _is_outermost(value: ast.expr | None, node: fx.Node, text: str) -> bool:
    if isinstance(value, ast.Subscript):
        return node.target is operator.getitem and not any(user.stack_trace == node.stack_trace for user in node.users)
    callee = value.func if isinstance(value, ast.Call) else None
    spelled = getattr(callee, "attr", None) or getattr(callee, "id", None)
    called = node.meta.get("module") or (node.target if isinstance(node.target, str) else node.target.__name__)
    return spelled == called.rpartition(".")[2] and text.count(f"{spelled}(") == 1


def _look_up(expression: ast.expr, scope: dict[str, Any]) -> Hint:
    """The value of an annotation. Python never evaluates those of locals, so no call in one may run here."""
    match expression:
        case ast.Name(name):
            return scope[name]
        case ast.Constant(str(text)):
            return _look_up(ast.parse(text, mode="eval").body, scope)
        case ast.Constant(value):
            return value
        case ast.Attribute(owner, name):
            return getattr(_look_up(owner, scope), name)
        case ast.Tuple(items):
            return tuple(_look_up(item, scope) for item in items)
        case ast.Subscript(container, parts):
            return _look_up(container, scope)[_look_up(parts, scope)]
        case ast.BinOp(left, ast.BitOr(), right):
            return _look_up(left, scope) | _look_up(right, scope)
    raise TypeError("not a type")
