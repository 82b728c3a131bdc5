"""The copies of arguments, modules and constants that the example runs on.

A test in the model can see more of a tensor than its numbers, so a copy keeps its strides, its offset, the storage
that it shares with other tensors, and whether it is a leaf. What a use would consume and no copy can be made of, such
as a queue, a file or a Python generator, is replaced by a `Withheld`.
"""

from __future__ import annotations

import copy
import functools
import io
import multiprocessing.queues
import queue
import random
import socket
import types
from collections.abc import Iterator, Sequence
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from astfx import isolation, structures
from astfx.capture.state import objects
from astfx.ir import ops
from astfx.torch_private import modules, threads
from astfx.value import Value

CHANNELS = (
    io.IOBase,
    socket.socket,
    queue.Queue,
    queue.SimpleQueue,
    multiprocessing.queues.Queue,
    multiprocessing.queues.SimpleQueue,
)
_STATEFUL = (np.ndarray, bytearray, torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# A copy of a logger, an event or a pool of threads would be cut off from what it serves.
_SERVICES = (
    "logging",
    "threading",
    "concurrent.",
    "asyncio",
    "multiprocessing",
    "weakref",
    "torch.fx.graph",
    "torch.fx.node",
)


class Withheld(structures.Internal):
    """Stands for what the example's run cannot have. Untraced code that uses it is stopped."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def _stop(self, *_: object) -> NoReturn:
        raise isolation.CannotRun(self.reason)

    __bool__ = __call__ = __iter__ = __next__ = __len__ = __getitem__ = __enter__ = __exit__ = _stop

    def __getattr__(self, name: str) -> NoReturn:
        self._stop()


class Disconnected(Withheld):
    """Stands for a queue, a stream or an iterator. What is only sent to it is dropped."""

    def __init__(self, what: str) -> None:
        super().__init__(f"it would use a real {what}")

    def _drop(self, *_: object, **__: object) -> None:
        return None

    write = writelines = flush = put = put_nowait = _drop


class _Computed(torch.autograd.Function):
    """Gives a tensor a `grad_fn` and leaves its strides alone, which `clone` would not."""

    @staticmethod
    def forward(ctx: object, anchor: Tensor, holder: list[Tensor]) -> Tensor:
        return holder[0]

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> tuple[None, None]:
        return None, None


class _Storage:
    """A copy of the parts of a storage that tensors view. The example may be a few rows of a whole data set."""

    def __init__(self, original: torch.UntypedStorage) -> None:
        self._original, self.twin = original, torch.UntypedStorage(original.nbytes(), device=original.device)
        self._filled: list[tuple[int, int]] = []

    def fill(self, start: int, end: int) -> None:
        """Bytes that were copied before stay as they are, since the example may have changed them."""
        at = start
        for low, high in [*sorted(self._filled), (end, end)]:
            if at < (stop := min(low, end)):
                self.twin[at:stop].copy_(self._original[at:stop])
            at = max(at, high)
        self._filled.append((start, end))


class Copies:
    """Each object is copied once, so what is one object in the model is one in the example's run."""

    def __init__(self) -> None:
        self._twins: dict[int, tuple[Value, Value]] = {}  # the original is kept, so that its id stays its own
        self._shared: set[int] = set()
        self._storages: dict[int, _Storage] = {}
        self._originals: dict[int, nn.Module] = {}

    def of(self, value: Value) -> Value:
        if structures.is_atom(value):
            return value
        if id(value) not in self._twins:
            twin = self._new(value)
            self._twins[id(value)] = value, twin
            if twin is value:
                self._shared.add(id(value))
        return self._twins[id(value)][1]

    def keep(self, value: Value) -> None:
        """Let the value stand for itself."""
        self._twins[id(value)] = value, value

    def is_shared(self, value: Value) -> bool:
        """Whether this is the model's own object, of which there can be no copy."""
        return id(value) in self._shared

    def separate(self, twin: Value, name: str | None = None) -> None:
        """Give a module's copy its own value of a plain attribute; without a name, of all in its tree, and its hooks.

        This waits until they are used, since a module may hold a trainer, and through that all of the data.
        """
        if id(twin) not in self._originals:
            return
        own, original = structures.own_dict(twin), vars(self._originals[id(twin)])
        for key in own.keys() - modules.BOOKKEEPING if name is None else own.keys() & {name}:
            if key in original and own[key] is original[key]:
                own[key] = self.of(own[key])
        if name is None:
            del self._originals[id(twin)]
            for table in modules.HOOK_TABLES:
                own[table].update({key: self.of(hook) for key, hook in own[table].items()})
            self.separate_all(list(own.values()))

    def separate_all(self, value: Value) -> None:
        """Do so for each module that untraced code could reach from the value."""
        for each in structures.walk(value, _reachable):
            self.separate(each)

    def _new(self, value: Value) -> Value:
        cls = type(value)
        if issubclass(cls, Tensor):
            return self._tensor(value)
        if issubclass(cls, nn.Module):
            return self._module(value)
        if issubclass(cls, tuple) and cls is not torch.Size:
            return structures.like(value, map(self.of, value))
        if cls is types.MethodType:
            return types.MethodType(value.__func__, self.of(value.__self__))
        if cls is functools.partial:
            return functools.partial(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        if issubclass(cls, structures.Internal) or cls is random.SystemRandom:
            return value
        is_consumed = issubclass(cls, (Iterator, *CHANNELS))
        if structures.is_record(value) and not issubclass(cls, CHANNELS):
            # The finalizer of a copy would release what the original still holds.
            if not hasattr(cls, "__del__") and not any(
                str(each.__module__).startswith(_SERVICES) for each in cls.__mro__
            ):
                return self._record(value)
        elif issubclass(cls, _STATEFUL) or (is_consumed and not isolation.has_no_copy(value)):
            return copy.deepcopy(value)
        return Disconnected(cls.__name__) if is_consumed and "weakref" not in cls.__module__ else value

    def _module(self, module: nn.Module) -> nn.Module:
        twin = modules.with_tensors(module, self.of)
        pairs = zip(module.named_modules(remove_duplicate=False), twin.named_modules(remove_duplicate=False))
        for (_, original), (_, made) in pairs:
            self._twins.setdefault(id(original), (original, made))
            if not isinstance(made, torch.jit.ScriptModule):  # its copy is a deep one
                self._originals[id(made)] = original
            self.keep(made)
        return twin

    def _record(self, value: Value) -> Value:
        twin = objects.remade(value, None, {})
        self._twins[id(value)] = value, twin  # before its parts, which may lead back to it
        if structures.is_container(value):
            ops.refill(twin, [self.of(item) for item in structures.contents(value) or ()])
        elif issubclass(type(value), BaseException):
            twin.args = self.of(value.args)
        for name, item in structures.attributes(value).items():
            structures.store_attribute(twin, name, self.of(item))
        return twin

    def _tensor(self, tensor: Tensor) -> Tensor:
        twin = self._data(threads.outside_transforms(tensor))
        if isinstance(tensor, nn.Parameter):
            twin = nn.Parameter(twin, tensor.requires_grad)
        elif tensor.is_leaf:
            twin.requires_grad_(tensor.requires_grad)
        else:
            with torch.enable_grad():
                twin = _Computed.apply(torch.empty(0, requires_grad=True), [twin])
        vars(twin).update(vars(tensor) | vars(twin))
        return twin

    def _data(self, tensor: Tensor) -> Tensor:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and tensor.numel()
        if not is_plain or any(
            (tensor.is_nested, tensor.is_quantized, tensor.is_meta, tensor.is_conj(), tensor.is_neg())
        ):
            return tensor.detach().clone()
        key, first, width = threads.storage_id(tensor), int(tensor.storage_offset()), tensor.element_size()
        if key not in self._storages:
            self._storages[key] = _Storage(tensor.untyped_storage())
        last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        self._storages[key].fill(first * width, (last + 1) * width)
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return blank.set_(self._storages[key].twin, first, tensor.shape, tensor.stride())


def _reachable(value: Value) -> Sequence[Value]:
    if type(value) is functools.partial:
        return value.func, value.args, value.keywords
    return (value.__self__,) if type(value) is types.MethodType else structures.parts(value)
