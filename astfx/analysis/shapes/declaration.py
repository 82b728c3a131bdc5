"""Reading `dynamic_shapes`, in any of torch.export's spellings, into one typed declaration."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from astfx import structures
from astfx.torch_private import symbolic
from astfx.value import Value


@dataclass(frozen=True)
class Item:
    """The step `value[key]`."""

    key: Hashable


@dataclass(frozen=True)
class Attribute:
    """The step `value.name`."""

    name: str


Path = tuple[Item | Attribute, ...]


@dataclass(frozen=True)
class Axis:
    """One size. Without a symbol it is fixed at the example's, and else it is `scale * symbol + offset`."""

    example: int
    symbol: str | None = None
    low: int = 0
    """The least value of the symbol."""
    high: int | None = None
    """The greatest value of the symbol, if it has one."""
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class DeclaredInput:
    """A tensor among the arguments, or an int that was given a `Dim`, whose one axis then stands for its value."""

    parameter: str
    path: Path
    """The way from the parameter's value to it. `*args` is a tuple, and `**kwargs` a dict."""
    axes: tuple[Axis, ...]
    is_tensor: bool = True

    @property
    def name(self) -> str:
        return name_of(self.parameter, self.path)


@dataclass(frozen=True)
class Declaration:
    """What may vary between calls. It lists every tensor of the example, in order."""

    inputs: tuple[DeclaredInput, ...]


def name_of(parameter: str, path: Path) -> str:
    """How messages spell a part of an argument, as in `batch['ids']`."""
    return parameter + "".join(f"[{step.key!r}]" if isinstance(step, Item) else f".{step.name}" for step in path)


def steps_into(value: Value) -> Iterator[tuple[Item | Attribute, Value]]:
    """What is directly inside a tuple, a container or a plain object."""
    if isinstance(value, torch.Size) or not (isinstance(value, tuple) or structures.is_record(value)):
        return
    contents = () if isinstance(value, set) else structures.contents(value) or ()
    yield from ((Item(key), part) for key, part in (contents if isinstance(value, dict) else enumerate(contents)))
    yield from ((Attribute(name), part) for name, part in structures.attributes(value).items())


def bind(signature: inspect.Signature, args: Sequence[Value], kwargs: Mapping[str, Value] | None) -> dict[str, Value]:
    """The given arguments by parameter."""
    try:
        return dict(signature.bind_partial(*args, **(kwargs or {})).arguments)
    except TypeError as error:
        raise TypeError(f"the example does not fit the signature {signature}: {error}") from None


def declare(
    signature: inspect.Signature,
    args: Sequence[Value] = (),
    kwargs: Mapping[str, Value] | None = None,
    dynamic_shapes: Any = None,
) -> Declaration:
    """Raises TypeError for a wrong spelling, and ValueError if that does not fit the example or itself."""
    arguments = bind(signature, args, kwargs)
    reader = _Reader(all_vary=dynamic_shapes is None)
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        reader.by_id.update(symbolic.collected_shapes(dynamic_shapes))
        dynamic_shapes = None
    spellings = {} if dynamic_shapes is None else _by_parameter(signature, arguments, dynamic_shapes)
    reader.find_names(spellings)
    for parameter, value in arguments.items():
        reader.read(parameter, (), value, spellings.get(parameter), ())
    if reader.by_id.keys() - reader.seen:
        raise ValueError("dynamic_shapes has sizes for a tensor that is not in the example")
    return Declaration(tuple(reader.inputs))


def _by_parameter(signature: inspect.Signature, arguments: dict[str, Value], spelling: Any) -> dict[str, Any]:
    kinds = {signature.parameters[name].kind: name for name in arguments}
    star, stars = kinds.get(inspect.Parameter.VAR_POSITIONAL), kinds.get(inspect.Parameter.VAR_KEYWORD)
    keywords = list(arguments[stars]) if stars else []
    names = [*(name for name in arguments if name != stars), *keywords]
    if isinstance(spelling, (tuple, list)):
        entries = list(spelling)
        if star and not (len(entries) == len(names) and _spells_several(entries[names.index(star)])):
            start = names.index(star)
            end = start + len(arguments[star])
            entries[start:end] = [tuple(entries[start:end])]
        if len(entries) != len(names):
            raise ValueError(
                f"dynamic_shapes has {len(spelling)} entries, but needs one for each of the example's arguments "
                f"({', '.join(names)}); None fixes all the sizes of one"
            )
        spelling = dict(zip(names, entries))
    if not isinstance(spelling, Mapping):
        raise TypeError(
            "dynamic_shapes is a dict by argument name, a tuple by position or a torch.export.ShapesCollection, "
            f"not {type(spelling).__name__}"
        )
    for name, entry in spelling.items():
        is_left_out = name in signature.parameters and entry is None
        if name not in names and name != stars and not is_left_out:
            raise ValueError(f"dynamic_shapes names {name!r}, but the example's arguments are {', '.join(names)}")
    found = {name: entry for name, entry in spelling.items() if name in arguments}
    if stars and stars not in found:
        found[stars] = {name: spelling[name] for name in keywords if name in spelling}
    return found


def _spells_several(entry: object) -> bool:
    """Whether this is the entry of all of `*args`, and not that of its one tensor."""
    return isinstance(entry, (tuple, list)) and any(isinstance(each, (tuple, list, dict)) for each in entry)


class _Reader:
    def __init__(self, all_vary: bool) -> None:
        self.inputs: list[DeclaredInput] = []
        self.by_id: dict[int, Any] = {}  # spellings that name their tensor, and not its place
        self.seen: set[int] = set()
        self._all_vary = all_vary
        self._names: set[str | None] = set()
        self._first: dict[str, tuple[Axis, str]] = {}  # where each symbol was met first

    def find_names(self, spellings: dict[str, Any]) -> None:
        """The names of the user's Dims, which the symbols of unnamed axes have to avoid."""
        for leaf in structures.leaves([spellings, self.by_id]):
            if isinstance(leaf, torch.export.Dim) and (dim := symbolic.read_dim(leaf)):
                self._names.add(dim.name)

    def read(self, parameter: str, path: Path, value: Value, spelling: Any, around: tuple[int, ...]) -> None:
        name = name_of(parameter, path)
        if isinstance(value, Tensor):
            self.seen.add(id(value))
            spelling = self.by_id.get(id(value)) if spelling is None else spelling
            if not value.is_nested:
                self.inputs.append(DeclaredInput(parameter, path, self._axes(name, value, spelling)))
        elif type(value) is int and spelling is not None:
            self.inputs.append(DeclaredInput(parameter, path, (self._axis(name, value, spelling),), is_tensor=False))
        elif id(value) not in around:
            steps = dict(steps_into(value))
            spellings = self._of_parts(name, value, steps, spelling)
            for step, part in steps.items():
                self.read(parameter, (*path, step), part, spellings.get(step), (*around, id(value)))

    def _of_parts(self, name: str, value: Value, steps: dict[Any, Value], spelling: Any) -> dict[Any, Any]:
        if all(leaf is None for leaf in structures.leaves(spelling)):
            return {}
        if not steps:
            raise TypeError(f"dynamic_shapes has sizes for {name}, which is a {type(value).__name__} without tensors")
        if isinstance(value, (tuple, list)):
            self._check_count(name, len(value), spelling)
            return {Item(index): entry for index, entry in enumerate(spelling)}
        if isinstance(spelling, Mapping):
            found = {Item(key) if Item(key) in steps else Attribute(key): entry for key, entry in spelling.items()}
            for key, step in zip(spelling, found):
                if step not in steps:
                    raise ValueError(f"dynamic_shapes names {key!r} in {name}, which the example does not have")
            return found
        if type(value) is dict or (children := symbolic.pytree_children(value)) is None:
            raise TypeError(f"{name} is a {type(value).__name__}, so its entry in dynamic_shapes is a dict by name")
        self._read_children(name, children, spelling)
        return {}

    def _read_children(self, name: str, value: Value, spelling: Any) -> None:
        """torch.export spells a registered class as the list of its children, which does not say where they are."""
        if isinstance(value, Tensor):
            self.by_id[id(value)] = spelling
        elif isinstance(value, dict) and isinstance(spelling, Mapping):
            for key in value.keys() & spelling.keys():
                self._read_children(name, value[key], spelling[key])
        elif spelling is not None:
            children = value if isinstance(value, tuple) else symbolic.pytree_children(value) or ()
            self._check_count(name, len(children), spelling)
            for child, entry in zip(children, spelling):
                self._read_children(name, child, entry)

    @staticmethod
    def _check_count(name: str, count: int, spelling: Any) -> None:
        if not isinstance(spelling, (tuple, list)):
            raise TypeError(f"{name} has {count} items, so its entry in dynamic_shapes is a list, not {spelling!r}")
        if len(spelling) != count:
            raise ValueError(f"{name} has {count} items, but dynamic_shapes has {len(spelling)} entries for it")

    def _axes(self, name: str, tensor: Tensor, spelling: Any) -> tuple[Axis, ...]:
        rank = tensor.dim()
        dims: list[Any] = [torch.export.Dim.AUTO if self._all_vary else None] * rank
        if isinstance(spelling, (tuple, list)):
            if len(spelling) != rank:
                raise ValueError(f"{name} has {rank} axes, but dynamic_shapes has {len(spelling)} entries for it")
            dims = list(spelling)
        elif isinstance(spelling, Mapping):
            for axis, dim in spelling.items():
                if type(axis) is not int or not -rank <= axis < rank:
                    raise ValueError(f"dynamic_shapes names axis {axis!r} of {name}, which has {rank} axes")
                dims[axis] = dim
        elif spelling is not None:
            raise TypeError(
                f"the entry for the tensor {name} in dynamic_shapes is a dict by axis, such as {{0: Dim('batch')}}, "
                f"a tuple or None, not {spelling!r}"
            )
        return tuple(self._axis(f"axis {at} of {name}", int(tensor.shape[at]), dim) for at, dim in enumerate(dims))

    def _axis(self, place: str, size: int, dim: Any) -> Axis:
        if type(dim) is int and dim != size:
            raise ValueError(f"{place} is {size} in the example, but dynamic_shapes fixes it at {dim}")
        try:
            spelled = None if dim is None or type(dim) is int else symbolic.read_dim(dim)
        except TypeError:
            raise TypeError(
                f"dynamic_shapes needs a torch.export.Dim, an int or None for {place}, not {dim!r}"
            ) from None
        if spelled is None:
            return Axis(size)
        symbol = spelled.name or self._new_name()
        axis = Axis(size, symbol, *spelled[1:])
        value, rest = divmod(size - axis.offset, axis.scale)
        if rest:
            raise ValueError(f"{place} is {size} in the example, which is not of the declared form {dim.__name__}")
        if value < axis.low or (axis.high is not None and value > axis.high):
            low = axis.scale * axis.low + axis.offset
            allowed = f"at least {low}" if axis.high is None else f"{low} to {axis.scale * axis.high + axis.offset}"
            raise ValueError(f"{place} is {size} in the example, but dynamic_shapes allows {allowed}")
        first, first_place = self._first.setdefault(symbol, (axis, place))
        if (first.low, first.high) != (axis.low, axis.high):
            raise ValueError(f"dynamic_shapes has two Dims named {symbol!r}, with different ranges")
        if (first.example - first.offset) // first.scale != value:
            raise ValueError(
                f"dynamic_shapes ties {first_place} and {place} by the Dim {symbol!r}, "
                f"but they are {first.example} and {size} in the example"
            )
        return axis

    def _new_name(self) -> str:
        name = next(name for number in range(len(self._names) + 1) if (name := f"s{number}") not in self._names)
        self._names.add(name)
        return name
