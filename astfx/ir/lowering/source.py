"""The output of `to_source` names this module, so it never moves."""

from __future__ import annotations

from typing import Any

from torch import fx

from astfx.ir import hooks


def local_objects(module: fx.GraphModule) -> dict[str, Any]:
    """The objects in the module's source that no import can reach, such as lambdas. That source calls this."""
    return hooks.globals_of_source(module)
