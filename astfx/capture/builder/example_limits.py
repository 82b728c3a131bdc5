"""What the example's run must not do, and which of its values are unknown as a result.

    count = torch.tensor([len(x)])
    dist.all_reduce(count)          # not sent, so the numbers in `count` are unknown from here on
    y = x / count                   # runs, and its numbers are unknown too
    if y.dim() > 1 and x.sum() > 0  # can be specialized, since neither test reads unknown numbers
    if y.sum() > 0                  # cannot

A tensor with unknown numbers still has the right sizes, so it stays a tensor and its storage is marked. Any other
unknown value is a `Withheld`, and a node that takes one is not run.
"""

from __future__ import annotations

import inspect
import pathlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from astfx import isolation, structures
from astfx.capture.builder.example_copies import CHANNELS, Withheld
from astfx.capture.state import objects
from astfx.torch_private import threads
from astfx.value import Value

_COLLECTIVES = "torch.distributed.distributed_c10d"
_RECEIVING = ("output", "tensor_list", "gather_list", "object_list", "object_gather_list", "scatter_object_output")
_WRITERS = (torch.save, np.save, np.savez, np.savez_compressed, np.savetxt)
_WRITING_METHODS = ("tofile", "write_text", "write_bytes", "touch", "mkdir", "unlink")
_SYSTEM_MODULES = ("os", "posix", "nt", "shutil", "subprocess", "tempfile")
_READS_NUMBERS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def obstacle(callee: Value, args: Sequence[Value], kwargs: Mapping[str, Value]) -> tuple[str, Value] | None:
    """Why a call must not be made, and what it would have written to. None if nothing is known against it."""
    home, name = getattr(callee, "__module__", None), getattr(callee, "__name__", "")
    if home == _COLLECTIVES and inspect.isfunction(callee) and not name.startswith(("_", "get_", "is_")):
        given = inspect.signature(callee).bind(*args, **kwargs).arguments
        received = [value for key, value in given.items() if key.startswith(_RECEIVING)]
        only_sends = "send" in name and "recv" not in name or name.startswith("gather")
        return f"it would send the collective {name} to other ranks", received if received or only_sends else given
    if isinstance(callee, nn.Module) and any(map(objects.is_distributed, callee.modules())):
        return f"it would call a {type(callee).__name__}, which talks to other ranks", ()
    is_on_file = isinstance(getattr(callee, "__self__", None), (pathlib.Path, np.ndarray))
    if (
        any(callee is each for each in _WRITERS)
        or (is_on_file and name in _WRITING_METHODS)
        or (home in _SYSTEM_MODULES and not name.startswith("get"))
        or (callee is open and set("wax+") & set((*args[1:], kwargs.get("mode", ""))[0]))
    ):
        return f"it would run {name}(), which acts outside the process", ()
    for value in _variables_of(callee.forward if isinstance(callee, nn.Module) else callee):
        if issubclass(type(value), (Iterator, *CHANNELS)):
            return f"{name or type(callee).__name__} would use a real {type(value).__name__}", (args, kwargs)
    return None


def _variables_of(function: Value) -> list[Value]:
    """The globals and closure variables that a function names. Its code reaches the real ones, and never a copy."""
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        return []
    found = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # the variable is not bound yet
            continue
    return found


def _inside(value: Value) -> Sequence[Value]:
    return (*value.parameters(), *value.buffers()) if isinstance(value, nn.Module) else structures.parts(value)


def _key_of(value: Value) -> int:
    return threads.storage_id(value) if isinstance(value, Tensor) else id(value)


def _is_list_of_tensors(value: Value) -> bool:
    """Such a list keeps its length and its items when a collective fills them."""
    return type(value) is list and bool(value) and all(isinstance(item, Tensor) for item in value)


class Unknowns:
    """The tensors and mutable objects whose contents are not what a real call would have."""

    def __init__(self) -> None:
        self._marked: dict[int, tuple[Value, str]] = {}  # the value is kept, so that its key stays its own

    def mark(self, value: Value, reason: str) -> None:
        """Note that something which did not run may have changed the value, or anything inside it."""
        for each in structures.walk(value, _inside):
            if isinstance(each, Tensor) or structures.is_mutable(each):
                self._marked[_key_of(each)] = each, reason

    def in_numbers(self, value: Value) -> str | None:
        """Why the numbers of some tensor inside the value are unknown."""
        tensors = (each for each in structures.walk(value, _inside) if isinstance(each, Tensor))
        return self._first_reason(tensors) if self._marked else None

    def in_structure(self, value: Value) -> str | None:
        """Why more than numbers is unknown, so that nothing can be computed from the value."""
        others = [each for each in structures.leaves(value) if type(each) is Withheld]
        if others or not self._marked:
            return others[0].reason if others else None
        mutable = (each for each in structures.walk(value) if structures.is_mutable(each))
        return self._first_reason(each for each in mutable if not _is_list_of_tensors(each))

    def _first_reason(self, values: Iterator[Value]) -> str | None:
        return next((self._marked[key][1] for key in map(_key_of, values) if key in self._marked), None)


def keeping_sizes_right(reason: str) -> threads.Interceptor:
    """For operations on unknown numbers. It stops those whose result's size, or plain value, would come from them."""

    def run(operator: threads.Operator, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        if not _READS_NUMBERS.isdisjoint(getattr(operator, "tags", ())):
            raise isolation.CannotRun(reason)
        return operator(*args, **kwargs)

    return run
