"""Builtins, sizes, unpacking, and the structure of arguments and results."""

import collections
import dataclasses
import enum
import functools
import math
import operator
import random
import types
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tests.capture.comparing import (
    MIXED,
    NEGATIVE,
    POSITIVE,
    Cases,
    agree,
    call,
    ramp,
)

case = Cases()


@case
def size_from_sizes(x):
    size = torch.Size([x.size(0), x.size(1)])
    return size, size.numel(), size[::-1], size + (1,), (1,) + size, size == x.shape, x.new_ones(size)


@case
def factories(x):
    n = x.size(0)
    return torch.zeros(n, 2), torch.eye(n), torch.arange(n), torch.full((n,), n), torch.tensor([n, x.shape[1]])


@case
def conversions(x):
    s = x.sum()
    return len(x), int(s), float(s), bool(s > 0), str(len(x)), round(float(s), 1), abs(-len(x)), divmod(len(x), 2)


@case
def reductions(x):
    n = len(x)
    return min(n, 3), max(x.shape), sum(x.shape), sum(x), any(x[0] > 2), all(s > 1 for s in x.shape), max(n, 2.5)


@case
def extremes_with_keys(x):
    return max(x, key=lambda row: row.sum()), min(range(len(x)), key=lambda i: x[i, 1]), sorted(x.shape, reverse=True)


@case
def type_tests(x):
    n = x.size(0)
    return (
        isinstance(x, Tensor),
        isinstance(n, (int, float)),
        isinstance(x.shape, tuple),
        isinstance(n / 2, int),
        torch.is_tensor(n),
        hasattr(x, "shape"),
        hasattr(x, "keys"),
        type(x) is Tensor,
        type(n).__name__,
        callable(x),
    )


@case
def identity_and_membership(x):
    y = x.contiguous()
    return y is x, x.clone() is x, x is None, len(x) in (1, 3), 5 not in x.shape, 1.0 in x, len(x) in {2: "a"}


@case
def formatting(x):
    n = len(x)
    return f"{n:03d} {x.shape} {x.sum().item():.{n}f} {{}} {x.dtype!r}", "%d rows" % n, "{} {k}".format(n, k=n + 1)


@case
def joined_text(x):
    return "x".join(map(str, x.shape)), ",".join(str(int(v)) for v in x[:, 0]), ("ab" * len(x)).upper()


@case
def math_on_sizes(x):
    n = x.size(0)
    return x / math.sqrt(n), math.ceil(n / 2), math.prod(x.shape), math.log2(n), math.gcd(n, 6), n**-0.5, n << 1


@case
def numpy_on_sizes(x):
    return x.view(int(np.prod(x.shape))), x * np.sqrt(x.size(0)), np.ceil(len(x) / 2), np.arange(len(x))


@case.on(POSITIVE, NEGATIVE, MIXED)
def stars(x):
    *lead, last = x.shape
    first, *rest = x
    options = {"dim": 0, "keepdim": True}
    return x.view(*lead, 2, last // 2), torch.zeros(*x.shape), [*x.shape, 1], first, rest, x.sum(**options)


@case
def unpacking_checks_the_length(x):
    a, b = x
    return a + b


@case
def unpacking_pieces(x):
    a, b = x.chunk(2, dim=1)
    values, indices = x.max(1)
    return a * b, values, indices, x.min(0), x.sort().indices, len(x.split(2)), x.unbind()[-1]


@case
def transposed_lists(x):
    lows, highs = zip(*[(row.min(), row.max()) for row in x])
    return torch.stack(lows), highs


@case
def functions_that_call_back(x):
    parts = list(map(functools.partial(torch.add, other=1), filter(lambda row: row.sum() > 0, x)))
    return parts, functools.reduce(operator.mul, x.shape, 1), functools.reduce(lambda a, b: a * 2 + b, x)


@case
def slices_of_sizes(x):
    index = [slice(None)] * x.dim()
    index[0] = slice(0, len(x) // 2)
    return x[tuple(index)], x[..., -len(x) :], x[None, :: len(x)], [1, 2, 3, 4][: len(x)], "abcdef"[len(x)]


class Pair(NamedTuple):
    first: Tensor
    second: object = None


@dataclasses.dataclass
class Batch:
    data: Tensor
    tags: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.rows = len(self.data)


@dataclasses.dataclass(frozen=True)
class Frozen:
    data: Tensor
    scale: float = 2.0


class Box:
    def __init__(self, value):
        self.value = value

    @property
    def doubled(self):
        return self.value * 2

    def __add__(self, other):
        return Box(self.value + other.value)


class Kind(enum.Enum):
    LOW = 0
    HIGH = 1


@case
def results_keep_their_types(x):
    shared = [x + 1]
    mapping = collections.OrderedDict(b=shared, a=shared)
    return Pair(x), Batch(x), Frozen(x), Box(x) + Box(x), mapping, types.SimpleNamespace(x=x), collections.deque([x])


@case
def objects_merge(x):
    pair = Pair(x, 1) if x.sum() > 0 else Pair(-x, 2)
    box = Box(x) if len(x) > 2 else Box(x * 3)
    return pair._replace(first=box.doubled), pair._asdict(), box


@case
def enum_from_a_value(x):
    kind = Kind.HIGH if x.sum() > 0 else Kind.LOW
    return x * kind.value, kind.name, kind is Kind.LOW


@case.on(blind=False)
def dataclass_helpers(x):
    frozen = dataclasses.replace(Frozen(x), scale=len(x))
    return frozen, dataclasses.asdict(frozen), [field.name for field in dataclasses.fields(frozen)]


@case.on(*[(Pair(x, [x, 2]), {"k": (x,)}) for x in (POSITIVE, MIXED)])
def nested_arguments(pair, table):
    return pair.first + pair[1][0] * pair.second[1] + table["k"][0], pair, table


@case.on(Batch(POSITIVE), Batch(NEGATIVE))
def dataclass_argument_is_changed(batch):
    if batch.data.sum() > 0:
        batch.tags.append("positive")
    batch.data = batch.data * batch.rows
    return batch


@case.on(Box(POSITIVE), Box(NEGATIVE))
def object_argument(box):
    box.extra = box.doubled
    return box + box


@case.on({"a": POSITIVE, "b": 1}, {"a": MIXED, "b": 5})
def dict_argument_is_changed(batch):
    batch["c"] = batch["a"] * batch.pop("b")
    return {key: value + 1 for key, value in batch.items()}


@case.on(call(POSITIVE, 2, scale=3.0), call(MIXED, scale=0.5, shift=4), call(x=NEGATIVE, shift=1, scale=1.0))
def by_position_or_keyword(x, shift=0, *, scale=1.0):
    return x * scale + shift


@case.on(call(POSITIVE, POSITIVE, a=1), call(MIXED, MIXED * 2, a=5))
def variable_arguments(*tensors, **options):
    return sum(tensors) * options.get("a", 2) + options.get("b", 7), len(tensors)


@case.on(ramp(2, 1, 3), ramp(1, 1, 3), ramp(2, 2, 2))
def rank_after_squeeze(x):
    x = x.squeeze()
    return x.unsqueeze(0) if x.dim() == 1 else x, x.ndim, len(x.shape)


@case
def identities(x):
    y, z = x, x.contiguous()
    return id(x) == id(y), id(x) == id(z), id(x) == id(x + 1), x.data_ptr() == x[0].data_ptr()


@case
def range_as_a_value(x):
    steps = range(0, 12, len(x))
    return list(steps[1:]), len(steps), 6 in steps, steps[-1], [k for k in reversed(steps)]


@case
def arithmetic_corners(x):
    n = len(x)
    return -n // 2, -n % 3, n**-1, n / 1, True + (n > 2), ~n, (n > 2) | 0, (n > 2) & True, round(n / 2), pow(n, 2, 3)


@case.on((POSITIVE, [1, 2]), (MIXED, [3, 4]))
def augmented_argument(x, sizes):
    sizes += [len(x)]
    sizes *= 2
    return x


@case
def constants_are_made_anew(x):
    total, literal = torch.zeros(4), torch.tensor([1.0, 2.0])
    total += x[0]
    literal *= 2
    return total, literal, torch.rand(2), random.random()


@case
def augmented_assignment_is_in_place(x):
    y = x
    y += 1
    return x


@case.on(call(POSITIVE, dims=1), call(MIXED, dims=0))
def normalizing_arguments(x, dims, scale=None):
    dims = (dims,) if isinstance(dims, int) else tuple(dims)
    scale = scale or x.size(-1) ** -0.5
    return x.sum(dims) * scale, float(Fraction(len(x), 2))


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_without_an_example_none_type_and_rank_are_staged():
    def model(x, mask=None):
        if isinstance(x, (list, tuple)):
            x = torch.cat(x)
        if x.dim() == 1:
            x = x[None]
        return x if mask is None else x * mask

    agree(model, POSITIVE, ([POSITIVE, MIXED],), (ramp(4), 2), call(MIXED, mask=MIXED), example=False)
