"""The shapes in `meta["val"]` as text, for source, drawings and reports."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch
from torch import fx

from astfx.ir.regions import all_graphs

_MOST_ITEMS = 4  # of a tuple or list


def has_shapes(module: fx.GraphModule) -> bool:
    return any("val" in node.meta for part in all_graphs(module) for node in part.graph.nodes)


def shape_text(node: fx.Node) -> str:
    """Such as `float32[batch, 8]` for a tensor and `2*length` for a size, or "" if nothing is known."""
    if node.op == "placeholder" and isinstance(node.meta.get("val"), torch.SymInt) and not axis_name(node):
        return ""  # that an int argument is some `n0` says nothing
    return _text(fx.node.map_arg(node.args[0] if node.op == "output" else node, lambda each: each.meta.get("val")))


def axis_name(node: fx.Node) -> str:
    """The name of the declared axis whose size the node gives, or "". Symbols such as `s0` are astfx's own."""
    size = node.meta.get("val")
    is_symbol = isinstance(size, torch.SymInt) and str(size).isidentifier()
    return str(size) if is_symbol and not re.fullmatch(r"[a-z]\d+", str(size)) else ""


def _text(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, torch.SymInt) or type(value) is int:
        return str(value)
    if isinstance(value, Mapping):
        return _listed("{}", [f"{key!r}: {text}" for key, item in value.items() if (text := _text(item))], _MOST_ITEMS)
    if isinstance(value, (tuple, list)) and any(texts := [_text(item) for item in value]):
        most = len(value) if isinstance(value, torch.Size) else _MOST_ITEMS
        return _listed("[]" if isinstance(value, list) else "()", [text or "_" for text in texts], most)
    return ""


def _listed(brackets: str, texts: list[str], most: int) -> str:
    shown = texts if len(texts) <= most else [*texts[: most - 1], f"{len(texts) - most + 1} more"]
    return brackets[0] + ", ".join(shown) + brackets[1] if shown else ""
