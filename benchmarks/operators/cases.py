"""Calls of torch's operators, made from the samples of its OpInfo database, and other inputs for them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

if TYPE_CHECKING:
    from torch.testing._internal.opinfo.core import OpInfo, SampleInput

# On the CPU some kernels give other dtypes for half-precision input than their meta kernels do.
DTYPES = (
    torch.float32,
    torch.int64,
    torch.bool,
    torch.complex64,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.uint8,
)
SPELLINGS = ("function", "method", "in place", "aten")
MAX_SAMPLES_READ = 300
MAX_ELEMENTS = 20_000


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor among a call's arguments. All else there is a constant of the traced function."""

    index: int


@dataclass(frozen=True)
class Case:
    spelling: str
    target: Callable[..., Any] | str  # A string names a method or property of the first argument.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: tuple[Tensor, ...]
    operator: str = ""  # Its name in the database.

    def __str__(self) -> str:
        shown = [Shown(tensor) for tensor in self.tensors]
        keywords = [f"{name}={fill(value, shown)!r}" for name, value in self.kwargs.items()]
        return f"({', '.join([*map(repr, fill(self.args, shown)), *keywords])})"


@dataclass(frozen=True, repr=False)
class Shown:
    """Prints a tensor as its dtype and shape, such as `float32[2, 3]`."""

    tensor: Tensor

    def __repr__(self) -> str:
        return f"{str(self.tensor.dtype).removeprefix('torch.')}{list(self.tensor.shape)}"


def fill(template: Any, tensors: Sequence[Any]) -> Any:
    if type(template) is Slot:
        return tensors[template.index]
    if type(template) in (list, tuple):
        return type(template)([fill(item, tensors) for item in template])
    return template


@cache
def database() -> dict[str, OpInfo]:
    """Importing the database seeds torch and freezes its backend flags, so only a worker process may call this."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def cases_of(name: str, samples: int, device: str) -> Iterator[Case]:
    """Each spelling of up to `samples` samples in each dtype. Some of the calls may be ones that eager mode rejects."""
    info = database()[name]
    seen: Counter[Hashable] = Counter()  # It is shared by the dtypes, so that each tries what the others did not.
    for dtype in DTYPES:
        if dtype in info.supported_dtypes(torch.device(device).type):
            torch.manual_seed(0)
            offered = list(islice(info.sample_inputs(device, dtype), MAX_SAMPLES_READ))
            for sample in _most_varied(offered, samples, seen):
                yield from _spellings(info, sample)


def distinct_cases_of(name: str, samples: int, device: str) -> Iterator[Case]:
    """Calls that each have an option or a rank that none before had, in the first spelling that they have.

    There are up to `samples` in float32, and a quarter as many in int64, and one in bool and in complex64.
    """
    info = database()[name]
    counts = {torch.float32: samples, torch.int64: max(samples // 4, 1), torch.bool: 1, torch.complex64: 1}
    for dtype, count in counts.items():
        if dtype in info.supported_dtypes(torch.device(device).type):
            torch.manual_seed(0)
            offered = islice(info.sample_inputs(device, dtype), MAX_SAMPLES_READ)
            cases = (case for sample in offered for case in islice(_spellings(info, sample), 1))
            left = [(case, _settings(case)) for case in cases if all(map(_is_ordinary, case.tensors))]
            for _ in range(count):
                if not left:
                    break
                case, seen = max(
                    left, key=lambda pair: (len(pair[1]), min(map(Tensor.numel, pair[0].tensors), default=0))
                )
                left = [(other, new) for other, settings in left if (new := settings - seen)]
                yield replace(case, operator=name)


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and 0 < tensor.numel() <= MAX_ELEMENTS


def _settings(case: Case) -> set[Hashable]:
    """What may send a call down another path of a translation. Numbers count as negative, 0, 1 or greater."""

    def kind(value: Any) -> Hashable:
        if type(value) is Slot:
            return Slot, case.tensors[value.index].dim() > 0
        if isinstance(value, (list, tuple)):
            return frozenset(map(kind, value))
        if type(value) in (int, float):
            return type(value), value if value in (0, 1, 2) or math.isinf(value) else value > 0 and "many"
        return repr(value)

    places = [*enumerate(case.args), *case.kwargs.items()]
    ranks = [("rank", min(each.dim(), 4)) for each in case.tensors[:1]]
    return {(), *ranks, *((place, kind(value)) for place, value in places)}


def other_inputs(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Inputs of the same ranks and dtypes. Sizes that are equal stay equal, which most operators need."""
    resizings: list[Callable[[int, int], int]] = [
        lambda axis, size: size + 1,
        lambda axis, size: 1,
        lambda axis, size: 0,
        lambda axis, size: size if size > 1 else 3,
        lambda axis, size: size if axis else 2 * size,
        lambda axis, size: size if axis else 1,
        lambda axis, size: size if axis else 0,
    ]
    own = tuple(tuple(tensor.shape) for tensor in tensors)
    resized = [tuple(tuple(resize(*pair) for pair in enumerate(shape)) for shape in own) for resize in resizings]
    first_only = [shapes[:1] + own[1:] for shapes in resized]  # A weight or an index often has to keep its size.
    generator = torch.Generator().manual_seed(0)
    for shapes in dict.fromkeys([own, *resized, *first_only]):
        yield tuple(_redrawn(tensor, shape, generator) for tensor, shape in zip(tensors, shapes))
    yield tuple(torch.zeros_like(tensor) for tensor in tensors)


def _redrawn(tensor: Tensor, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """The elements are drawn from the tensor's own, so that they stay in the operator's domain."""
    if tensor.layout != torch.strided:
        return tensor
    if tensor.numel() == 0:
        return tensor.new_zeros(shape)
    return tensor.take(torch.randint(tensor.numel(), shape, generator=generator).to(tensor.device))


def _most_varied(offered: list[SampleInput], count: int, seen: Counter[Hashable]) -> Iterator[SampleInput]:
    """Picks, one at a time, the sample whose traits have been seen least."""
    candidates = []
    for sample in offered:
        case = _case("", "", (sample.input, *sample.args), sample.kwargs)
        if all(tensor.numel() <= MAX_ELEMENTS for tensor in case.tensors):
            candidates.append((sample, _traits(case)))
    for _ in range(min(count, len(candidates))):
        novelty = [sum(0.25 ** seen[trait] for trait in traits) for _, traits in candidates]
        sample, traits = candidates.pop(novelty.index(max(novelty)))
        seen.update(traits)
        yield sample


def _traits(case: Case) -> list[Hashable]:
    shapes = [tensor.shape for tensor in case.tensors]
    return [
        ("ranks", *map(len, shapes)),
        ("empty", any(0 in shape for shape in shapes)),
        ("size 1", any(1 in shape for shape in shapes)),
        ("keywords", *case.kwargs),
        *((place, _option(value)) for place, value in [*enumerate(case.args), *case.kwargs.items()]),
    ]


def _option(value: Any) -> Hashable:
    """What an argument may decide about the result: a flag or a mode by its value, and a sequence by its length."""
    if isinstance(value, (bool, str, torch.dtype)):
        return value
    return type(value), len(value) if isinstance(value, (list, tuple)) else None


def _spellings(info: OpInfo, sample: SampleInput) -> Iterator[Case]:
    name = info.name.rpartition(".")[2]
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    direct = _unwrapped(info, args, kwargs)
    if direct:
        yield _case("function", *direct)
    if isinstance(sample.input, Tensor):
        if name == info.name and hasattr(Tensor, name):
            yield _case("method", name, args, kwargs)
        if name == info.name and hasattr(Tensor, f"{name}_"):
            yield _case("in place", f"{name}_", args, kwargs)
    for aten_name in (info.aten_name, info.name.replace(".", "_"), name):
        if aten_name and callable(packet := getattr(torch.ops.aten, aten_name, None)):
            yield _case("aten", packet, *(direct[1:] if direct else (args, kwargs)))
            break


_Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def _unwrapped(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
    """The call as a model would write it. The database wraps some operators to seed them or reorder their arguments."""
    function, names = info.op, (info.name.rpartition(".")[2], info.name.replace(".", "_"))
    if not (getattr(function, "__module__", None) or "").startswith("torch.testing"):
        return function, args, kwargs
    calls: list[_Call] = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(func, "__name__", "").partition(".")[0] in names:
                calls.append((func, args, kwargs or {}))
                return args[0] if args else None  # The operator is not run, because it may change the sample.
            return func(*args, **(kwargs or {}))

    with Watcher():
        try:
            function(*args, **kwargs)
        except Exception:  # The wrapper may go on to use the result that it did not get.
            pass
    return calls[0] if calls else None


def _case(spelling: str, target: Callable[..., Any] | str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Case:
    tensors: list[Tensor] = []

    def template(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors.append(value.detach())
            return Slot(len(tensors) - 1)
        return type(value)(map(template, value)) if type(value) in (list, tuple) else value

    args = template(tuple(args))
    kwargs = {name: template(value) for name, value in kwargs.items()}
    return Case(spelling, target, args, kwargs, tuple(tensors))
