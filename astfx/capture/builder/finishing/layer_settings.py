"""Notices a change to one of torch's layers that may give its results another type, rank or length.

A leaf runs as it is when the graph is called, but the trace has learnt the form of its result from the layer as it was.
After `pool.return_indices = True`, a folded `isinstance(y, tuple)` is wrong. After `dropout.p = 0.3` nothing is, and a
schedule may do that at every step.
"""

from __future__ import annotations

import operator
from collections.abc import Container

from torch import Tensor, nn

from astfx.capture.state import objects
from astfx.capture.state.values import UNBOUND
from astfx.torch_private import modules


class LayerSettings:
    """`state` names the attributes that the graph itself assigns."""

    def __init__(self, layer: nn.Module, state: Container[str]) -> None:
        self._own, self._state = vars(layer), state
        self._seen = dict(self._own)

    def changed(self) -> str | None:
        """The name of a setting that is different in a way that matters, or None."""
        own, seen = self._own, self._seen
        if len(own) == len(seen) and all(map(operator.is_, own.values(), seen.values())):
            return None
        for name in {**seen, **own}:
            if name in modules.CALL_HOOK_TABLES and own.get(name) is not seen.get(name):
                return name
            is_setting = not name.startswith("_") and name != "training" and name not in self._state
            if is_setting and not _gives_same_form(seen.get(name, UNBOUND), own.get(name, UNBOUND)):
                return name
        self._seen = dict(own)  # so that the next call takes the quick way again
        return None


def _gives_same_form(old: object, new: object) -> bool:
    if type(old) is float or isinstance(old, Tensor):
        return type(new) is type(old)
    return objects.same(old, new)
