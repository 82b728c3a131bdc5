"""The reads of Python state that a trace has folded into its graph."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Callable, Hashable

import numpy as np
from torch import nn

from astfx import structures
from astfx.rewriting import is_rewritten
from astfx.runtime import v1

KEYED = (dict, collections.OrderedDict, collections.defaultdict, set)
INDEXED = (list, np.ndarray)

Reader = tuple[str, int] | None
"""The file and line that spell `owner.name`. None stands for any other way to read it, such as `getattr`."""


class Reads:
    """What the trace has read from Python, for a caller that wants to know when the graph goes stale."""

    def __init__(self) -> None:
        self.attributes: dict[Hashable, tuple[object, str, set[Reader]]] = {}
        self.settings: list[tuple[Callable[[], object], object]] = []
        """For each setting of the thread, how to ask for it and what it was."""
        self.keys: dict[int, dict[object, None]] = {}
        """The keys that were looked up in each container, by its id."""
        self.whole: set[int] = set()
        """The containers in which a lookup depended on all the items."""
        self.called: dict[int, nn.Module] = {}
        """The modules that were called, by id, whether they were entered or recorded."""

    def note_call(self, module: nn.Module) -> None:
        self.called[id(module)] = module

    def note_attribute(self, owner: object, name: str) -> None:
        """Call for each `owner.name` that is folded, and also when the attribute turns out to be missing."""
        self.attributes.setdefault((id(owner), name), (owner, name, set()))[2].add(_reader(name))

    def note_item(self, container: object, key: object, is_search: bool = False) -> None:
        """Call for `container[key]` and `container.get(key)`, and with `is_search` for `key in container`."""
        cls = type(container)
        if cls not in KEYED and cls not in INDEXED:
            return
        parts = key if type(key) is tuple else (key,)
        if cls in KEYED:
            is_one_item = all(map(structures.is_atom, parts))
        else:
            is_one_item = not is_search and all(type(part) is int or isinstance(part, np.integer) for part in parts)
        if is_one_item:
            self.keys.setdefault(id(container), {})[key] = None
        else:
            self.whole.add(id(container))


def _reader(name: str) -> Reader:
    """Looks up the stack for the rewritten code that is running, and at how that code called the runtime."""
    inner: types.FrameType = sys._getframe()
    while (frame := inner.f_back) is not None and not is_rewritten(frame.f_code):
        inner = frame
    is_spelled = inner.f_code is v1.attr.__code__ and inner.f_locals["name"] == name
    return (frame.f_code.co_filename, frame.f_lineno) if frame is not None and is_spelled else None
