"""Private parts of Dynamo, for code that it reads or that runs while it is reading."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_scalar, has_static_value

__all__ = ["guard_or_false", "guard_scalar", "has_static_value"]


def makes_whole_graph() -> bool:
    """Whether Dynamo must not break the graph that it is making."""
    return InstructionTranslator.current_tx().one_graph


def notes_on_graph() -> dict[Any, Any]:
    """A table that lives as long as Dynamo's work on its present graph."""
    return vars(InstructionTranslator.current_tx().output).setdefault("_astfx_notes", {})


def module_of_caller() -> Any:
    """The variable `module` of the function that Dynamo is reading. torch 2.9 cannot pass a module as a constant."""
    return InstructionTranslator.current_tx().output.current_tx.symbolic_locals["module"].value  # type: ignore[attr-defined]


def check_symbol(holds: Any) -> None:
    torch._check(holds)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None
