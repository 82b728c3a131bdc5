"""What random programs are made of. A new construct is a new row.

A row is `(features, template)`. In a template `<Name>` is expanded by the table of that name, `<name>` is a
variable of that kind, and a line that holds only `...` is a block. The generator explains the other marks.

Every tensor expression has the shape `(rows, 3)`. Every loop is bounded by a count, by a slice, or by a variable
called `turn<number>` that only its own loop touches, so every program ends.
"""

LEVELS = (
    ("branches", "expressions", "return"),
    ("for", "while", "exits"),
    ("containers", "in_place", "views", "comprehensions", "walrus"),
    ("modules", "state", "draws", "contexts", "print", "match", "globals"),
    ("raise", "try", "finally", "errors", "closures", "helpers", "generators", "objects"),
    ("keywords", "carried"),
)
"""The features that each level adds to those before it."""

PRELUDE = """\
import contextlib
import dataclasses
import math
import random
from typing import NamedTuple

import torch
from torch import nn


class Planned(Exception):
    pass


class Pair(NamedTuple):
    first: torch.Tensor
    second: int


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    count: int = 0

    def add(self, other):
        self.value = self.value + other
        self.count += 1


@dataclasses.dataclass
class Memory:
    last: object = None
    rows: list = dataclasses.field(default_factory=list)
    slots: dict = dataclasses.field(default_factory=dict)

    def update(self, value):
        self.last = value if self.last is None else (self.last + value) / 2
        return self.last

    def store(self, layer, value):
        if len(self.rows) <= layer:
            self.rows.append(Box(value))
        else:
            self.rows[layer].add(value)


@dataclasses.dataclass
class Settings:
    scale: float = 1
    shift: object = 0
    bias: object = None


def adjusted(value, scale=1, shift=0, *, bias=None):
    return value * scale + shift if bias is None else value * scale + shift - bias


def forwarded(value, scale=2, **rest):
    rest.setdefault("shift", scale)
    return adjusted(value, **rest) + len(rest)


def needs_bias(value, bias, **rest):
    return value + bias


def stepped(value, past=None):
    memory = Memory() if past is None else past
    return Memory(memory.update(value), slots={"before": value})


@contextlib.contextmanager
def logged(log):
    log.append(-1)
    try:
        yield len(log)
    finally:
        log.append(-2)


@contextlib.contextmanager
def forgiving(log):
    try:
        yield
    except (Planned, IndexError):
        log.append(-6)


class Forgiving:
    def __init__(self, log):
        self.log = log

    def __enter__(self):
        self.log.append(-3)
        return len(self.log)

    def __exit__(self, kind, error, traceback):
        self.log.append(-4 if kind is None else -5)
        return isinstance(error, Planned)


def tally(amount):
    global TALLY
    TALLY = (TALLY + amount) % 7
    return TALLY
"""

CONSTRUCTOR = """\
def __init__(self):
    super().__init__()
    self.linear = nn.Linear(3, 3)
    self.norm = nn.BatchNorm1d(3)
    self.drop = nn.Dropout(0.5)
    self.heads = nn.ModuleList([nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3, bias=False)])
    self.weight = nn.Parameter(torch.randn(3))
    self.register_buffer("total", torch.zeros(3))
    self.calls = 0
    self.scale = 0.5
"""
STATE = ("total", "calls", "scale", "norm.running_mean", "norm.num_batches_tracked")

SETUP = (
    ("containers", "items = [a]"),
    ("containers", 'table = {"p": a, "q": b}'),
    ("views", "row = b[0]"),
    ("objects", "box = Box(a)"),
    ("keywords", 'options = {"shift": b}'),
    ("carried", "memory = Memory()"),
    ("carried", "past = None"),
)

LEAVES = {
    "Tensor": ["<tensor>"],
    "Int": ["<int>", "<int>", "<Digit>", "<tensor>.size(0)"],
    "Test": ["<tensor>.sum() > 0", "<tensor>[0, 0] < 0", "<int> > <Digit>", "<int> % 2 == 0", "<bool>"],
    "Count": ["2", "3", "<int> % 3", "<int> % 4", "<tensor>.size(0) - 1", "int((<tensor>[0] > 0).sum())"],
    "Digit": ["0", "1", "2", "3"],
    "Number": ["0.5", "2", "-1", "1.5"],
    "Error": ['ValueError("planned")', 'Planned("planned")', 'KeyError("planned")', 'Planned(f"planned {<int>}")'],
    "Caught": ["ValueError", "Planned", "(KeyError, IndexError)", "(Planned, ValueError)", "Exception"],
    "Key": ['"p"', '"q"'],
    "Option": ['"scale"', '"shift"', '"bias"'],
    "Result": ["<tensor>"],
}
"""What an expression is once it may grow no deeper."""

EXPRESSIONS = {
    "Tensor": [
        ("", "(<Tensor> + <Tensor>)"),
        ("", "(<Tensor> - <Tensor>)"),
        ("", "(<Tensor> * <Number>)"),
        ("", "(<Tensor> + <Int>)"),
        ("", "(-<Tensor>)"),
        ("", "<Tensor>.sin()"),
        ("", "torch.relu(<Tensor>)"),
        ("", "torch.where(<tensor> > 0, <Tensor>, <Tensor>)"),
        ("", "torch.ones(<tensor>.size(0), 3)"),
        ("", "(<Tensor> / math.sqrt(<tensor>.shape[0]))"),
        ("expressions", "(<Tensor> if <Test> else <Tensor>)"),
        ("expressions", "(torch.sin if <Test> else torch.cos)(<Tensor>)"),
        ("expressions arguments", "(<Tensor> if mask is None else mask * 2)"),
        ("walrus", "(<tensor=> := <Tensor>)"),
        ("containers", "items[0]"),
        ("containers", "items[-1]"),
        ("containers", "items[<Int> % len(items)]"),
        ("containers", "table[<Key>]"),
        ("containers", 'table.get("r", <Tensor>)'),
        ("containers", "torch.stack(items).mean(0)"),
        ("containers", "sum(table.values())"),
        ("containers", "(<Tensor>, <Tensor>)[<Int> % 2]"),
        ("containers", "torch.add(*[<Tensor>, <Tensor>], **{'alpha': <Number>})"),
        ("views", "(<Tensor> + row)"),
        ("views", "<tensor>[:]"),
        ("views", "<tensor>.reshape(*<tensor>.shape)"),
        ("views", "<tensor>.t().t()"),
        ("views", "<tensor>.clone()"),
        ("comprehensions", "torch.stack([<Tensor> * e for e in range(1 + <Count>)]).sum(0)"),
        ("comprehensions", "sum((<Tensor> + e for e in range(<Count>) if <Test>), <tensor>)"),
        ("comprehensions", "torch.stack([r if r.sum() > 0 else -r for r in <tensor>])"),
        ("modules self", "self.linear(<Tensor>)"),
        ("modules self", "self.norm(<Tensor>)"),
        ("modules self", "(<Tensor> * self.weight)"),
        ("modules self", "self.heads[<Int> % 3](<Tensor>)"),
        ("modules draws self", "self.drop(<Tensor>)"),
        ("state self", "(<Tensor> + self.total)"),
        ("state self", "(<Tensor> * self.scale)"),
        ("draws", "torch.rand_like(<tensor>)"),
        ("draws", "(<Tensor> + torch.randn(3))"),
        ("draws", "(<Tensor> * random.random())"),
        ("closures", "(lambda v, s=<Number>: v * s + <tensor>)(<Tensor>)"),
        ("closure", "<closure>(<Tensor>)"),
        ("closure", "<closure>(<Tensor>)"),
        ("helper", "<helper>(<Tensor>, <Tensor>, <Int>)"),
        ("helper", "<helper>(<Tensor>, j=<Int>, b=<Tensor>)"),
        ("generator", "sum(<generator>(<Tensor>, <Tensor>, <Int>), <tensor>)"),
        ("objects", "box.value"),
        ("objects", "Pair(<Tensor>, <Int>).first"),
        ("generator", "next(<generator>(<Tensor>, <Tensor>, <Int>), <tensor>)"),
        ("keywords", "adjusted(<Tensor>, **options)"),
        ("keywords", "forwarded(<Tensor>, **options)"),
        ("keywords", "adjusted(<Tensor>, **{**options, <Option>: <Number>})"),
        ("keywords", 'forwarded(<Tensor>, **({"bias": <Tensor>} if <Test> else {}))'),
        ("keywords", 'torch.add(<Tensor>, <Tensor>, **({"alpha": <Number>} if <Test> else {}))'),
        ("keywords", "(<Tensor> + Settings(**options).shift)"),
        ("keywords", "(<Tensor> + options.get(<Option>, <Number>))"),
        ("keywords", "sum(options.values(), <tensor>)"),
        ("carried", "memory.update(<Tensor>)"),
        ("carried", "(<Tensor> if memory.last is None else memory.last)"),
        ("carried", "(<Tensor> if past is None else past.last)"),
        ("carried", "(memory.rows[0].value if memory.rows else <Tensor>)"),
        ("carried", "memory.slots.get(<Key>, <Tensor>)"),
        ("carried", 'getattr(memory, "extra", <Tensor>)'),
    ],
    "Int": [
        ("", "(<Int> + <Int>)"),
        ("", "(<Int> - <Digit>)"),
        ("", "(<Int> * 2 % 5)"),
        ("", "(<Int> // 2)"),
        ("", "len(<tensor>)"),
        ("", "<tensor>.dim()"),
        ("", "int((<Tensor> > 0).sum())"),
        ("", "<tensor>.argmax().item()"),
        ("", "min(<Int>, <Int>)"),
        ("", "int(<Test>)"),
        ("expressions", "(<Int> if <Test> else <Int>)"),
        ("expressions", "(<Int> or <Int>)"),
        ("expressions", "(<Int> and <Int>)"),
        ("walrus", "(<int=> := <Int>)"),
        ("containers", "len(items)"),
        ("containers", "len(table)"),
        ("containers", "len({<Int>, <Int>, 1})"),
        ("containers", "len({**table, 'z': <Int>})"),
        ("print", 'len(f"{<int>!r:>2}")'),
        ("globals", "tally(<Int>)"),
        ("containers arguments", "len(log)"),
        ("comprehensions", "len([e for e in range(<Count>) if <Test>])"),
        ("comprehensions", "sum(e * f for e in range(<Count>) for f in (1, 2) if e != <int>)"),
        ("comprehensions", "len({e % 2 for e in range(<Count>)})"),
        ("comprehensions", "max({e: e + <Int> for e in range(1 + <Count>)}.values())"),
        ("state self", "self.calls"),
        ("draws", "random.randint(0, 3)"),
        ("objects", "box.count"),
        ("keywords", "len(options)"),
        ("keywords", 'len(next(iter(options), ""))'),
        ("carried", "len(memory.rows)"),
        ("carried", "sum(each.count for each in memory.rows)"),
    ],
    "Test": [
        ("", "<Tensor>.sum() > 0"),
        ("", "<Tensor>.mean().item() < 0.2"),
        ("", "(<Tensor> > 1).any()"),
        ("", "<Int> < <Int>"),
        ("", "<Int> == <Digit>"),
        ("", "<Int> in (1, 2)"),
        ("", "<Int> not in [0, <Int>]"),
        ("", "isinstance(<bool>, torch.Tensor)"),
        ("arguments", "mask is None"),
        ("expressions", "(<Test> and <Test>)"),
        ("expressions", "(<Test> or <Test>)"),
        ("expressions", "(not <Test>)"),
        ("expressions", "<Digit> < <Int> <= <Int>"),
        ("in_place", "<tensor> is <tensor>"),
        ("containers", '"r" in table'),
        ("comprehensions", "any(r.sum() > 1 for r in <tensor>)"),
        ("comprehensions", "all(e < <Int> for e in range(<Count>))"),
        ("modules self", "self.training"),
        ("draws", "torch.rand(()) < 0.5"),
        ("draws", "random.random() < 0.5"),
        ("contexts", "torch.is_grad_enabled()"),
        ("keywords", "<Option> in options"),
        ("keywords", "bool(options)"),
        ("carried", "past is None"),
        ("carried", "past is memory"),
        ("carried", 'hasattr(memory, "extra")'),
    ],
    "Result": [
        ("", "<Tensor>"),
        ("", "(<Tensor>, <Int>)"),
        ("", "(<tensor>, <tensor>, <bool>)"),
        ("", "None"),
        ("containers", "items"),
        ("containers", '{"out": <Tensor>, "table": table}'),
        ("objects", "Pair(<Tensor>, <Int>)"),
        ("objects", "box"),
        ("keywords", "dict(options, out=<Tensor>)"),
        ("carried", "(past, memory)"),
    ],
}

STATEMENTS = [
    ("", "<tensor=> = <Tensor>"),
    ("", "<tensor=> = <Tensor>"),
    ("", "<tensor=> = <Tensor>"),
    ("", "<int=> = <Int>"),
    ("", "<int=> += <Int>"),
    ("", "<bool=> = <Test>"),
    ("", "<tensor=>, <int=> = <Tensor>, <Int>"),
    ("", "<tensor=> = <tensor=> = <Tensor>"),
    ("", "(<tensor=>, <int=>), <bool=> = (<Tensor>, <Int>), <Test>"),
    ("", "noted: torch.Tensor = <Tensor>\n<tensor=> = noted + 1\ndel noted"),
    ("", "from operator import neg\n<tensor=> = neg(<Tensor>)"),
    ("in_place", "<tensor=> = <tensor>"),
    ("in_place", "<tensor=> += <Tensor> * 0.5"),
    ("in_place", "<tensor>.mul_(<Number>)"),
    ("in_place", "<tensor>[0] = <Int>"),
    ("in_place", "<tensor>[:, <Int> % 3] += 1"),
    ("in_place", "<tensor>[<tensor> > 1] = 0"),
    ("views", "row = <tensor>[<Int> % 2]"),
    ("views", "row.add_(1)"),
    ("views", "<tensor>[1:].neg_()"),
    ("containers", "items.append(<Tensor>)"),
    ("containers", "items[0] = <Tensor>"),
    ("containers", "items = [<Tensor>, *items[:2]]"),
    ("containers", "items += [<Tensor>]"),
    ("containers", "other = items\nother.insert(0, <Tensor>)"),
    ("containers", "<tensor=>, *rest = items"),
    ("containers branches", "if len(items) > 1:\n    <tensor=> = items.pop()"),
    ("containers", "table[<Key>] = <Tensor>"),
    ("containers", 'table["r"] = <Tensor>'),
    ("containers", 'table.pop("r", None)'),
    ("containers branches", 'if "r" in table:\n    del table["r"]'),
    ("containers", "table.update(q=<Tensor>)"),
    ("containers in_place", "items[-1].add_(1)"),
    ("containers in_place", "table[<Key>] *= <Number>"),
    ("containers arguments", "log.append(<Int>)"),
    ("containers comprehensions", "items = [v + <Int> for v in items[:3]]"),
    ("containers comprehensions", "table = {k: v * <Number> for k, v in table.items()}"),
    ("state self", "self.calls += 1"),
    ("state self", "self.calls = <Int>"),
    ("state self", "self.scale = self.scale * 0.5 + 0.1"),
    ("state self", "self.total += <Tensor>.detach().mean(0)"),
    ("state self", "self.total = self.total * 0.5 + <tensor>.detach()[0]"),
    ("state self", "self.total[<Int> % 3] = <Number>"),
    ("draws", "torch.rand(2)"),
    ("print", 'print("at", <Int>)'),
    ("print", 'print(f"{<int>:03d} of {<tensor>.shape}")'),
    ("objects", "box.add(<Tensor>)"),
    ("objects", "box.value = <Tensor>"),
    ("objects", "box.count += <Int>"),
    ("objects", "class Local#:\n    def run(own, v):\n        return v + <tensor>\n<tensor=> = Local#().run(<Tensor>)"),
    ("objects", "box = Box(<Tensor>, <Int>)"),
    *[("keywords", "options[<Option>] = <Tensor>")] * 2,
    ("keywords", "options[<Option>] = <Number>"),
    ("keywords", "options.pop(<Option>, None)"),
    ("keywords", "<tensor=> = <tensor> + options.pop(<Option>, 1)"),
    ("keywords", "options.setdefault(<Option>, <Tensor>)"),
    ("keywords", "options.update(bias=<Tensor>, scale=<Number>)"),
    ("keywords", "options = options.copy()"),
    ("keywords", "options = {<Option>: <Tensor>} | options"),
    ("keywords", "options = {k: v for k, v in options.items() if k != <Option>}"),
    ("keywords", "options.clear()"),
    ("keywords", "same = options\nsame[<Option>] = <Int>"),
    ("keywords branches", "if <Test>:\n    options[<Option>] = <Tensor>"),
    *[("keywords", "<tensor=> = forwarded(<Tensor>, **options)")] * 2,
    ("keywords errors", "<tensor=> = needs_bias(<Tensor>, **options)"),
    ("keywords errors", "<tensor=> = adjusted(<Tensor>, scale=2, **options)"),
    ("keywords errors", "del options[<Option>]"),
    *[("carried", "<tensor=> = memory.update(<Tensor>)")] * 2,
    *[("carried", "past = stepped(<Tensor>, past)")] * 3,
    ("carried", "memory.store(0, <Tensor>)\nmemory.store(1, <Tensor>)"),
    ("carried", "memory.store(<Int> % 2, <Tensor>)"),
    ("carried", "memory.slots[<Key>] = <Tensor>"),
    ("carried", "memory.extra = <Tensor>"),
    ("carried", "memory = Memory()"),
    ("carried", "memory = Memory(<Tensor>, memory.rows)"),
    ("carried", "memory = dataclasses.replace(memory, last=<Tensor>)"),
    ("carried", "past = Memory(memory.update(<Tensor>))"),
    ("carried", "memory.update(<Tensor>)\npast = memory"),
    ("carried", "memory.update(<Tensor>)\nmemory, past = past or Memory(), memory"),
    ("carried", "past = None"),
    ("raise", 'assert <Test> or <Test>, "planned"'),
    ("raise", "if <Test> and <Test>:\n    raise <Error>"),
    ("errors branches", "gone = <Tensor>\nif <Test> and <Test>:\n    del gone\n<tensor=> = gone"),
    ("errors", "<int=> = 6 // (<Int> % 3)"),
    ("errors", "<tensor=> = <tensor> + <tensor>[<Int>]"),
    ("errors", "<tensor=> = <tensor>.reshape(2, -1).reshape(-1, 3)"),
    ("errors containers", '<tensor=> = table["r"]'),
    ("errors branches", "if <Test> or <Test>:\n    maybe = <Tensor>\n<tensor=> = maybe"),
    *[("helper", "<tensor=> = <helper>(<Tensor>, <Tensor>, <Int>)")] * 4,
    *[("generator", "<tensor=> = torch.stack([a, *<generator>(<Tensor>, <Tensor>, <Int>)]).sum(0)")] * 2,
    *[("closure", "<tensor=> = <closure>(<Tensor>)")] * 8,
    *[("yield", "yield <Tensor>")] * 8,
    ("yield", "yield from (<Tensor>, <Tensor>)"),
    ("exits in_loop", "if <Test>:\n    break"),
    ("exits in_loop", "if <Test>:\n    continue"),
]

ENDINGS = [
    ("return", "return <returned>"),
    ("exits in_loop", "break"),
    ("exits in_loop", "continue"),
    ("raise", "raise <Error>"),
    ("in_handler", "raise"),
    ("in_handler", "raise <Error> from None"),
]
"""What may stand last in a block that does not always run."""

# After the dots: `?` may end in an exit, `loop` is a loop's body, `+kind:name` adds a variable, `handler` is one.
COMPOUNDS = [
    ("branches", "if <Test>:\n    ... ?"),
    ("branches", "if <Test>:\n    ... ?"),
    ("branches", "if <Test>:\n    ... ?\nelse:\n    ... ?"),
    ("branches", "if <Test>:\n    ... ?\nelse:\n    ..."),
    ("branches", "if <Test>:\n    ... ?\nelif <Test>:\n    ... ?\nelif <Test>:\n    ...\nelse:\n    ... ?"),
    ("branches arguments", "if mask is not None:\n    ... ? +tensor:mask"),
    ("match", "match <Int>:\n    case 0:\n        ... ?\n    case 1 | 2:\n        ...\n    case _:\n        ... ?"),
    (
        "match",
        "match (<Int> % 2, <Int>):\n    case (0, m#) if <Test>:\n        ... ? +int:m#\n    case (_, 1):\n        ...",
    ),
    ("match", "match <bool>:\n    case True:\n        ...\n    case torch.Tensor():\n        ... ?"),
    (
        "match containers",
        "match items:\n    case [m#]:\n        ... +tensor:m#\n    case [*_, m#]:\n        ... ? +tensor:m#",
    ),
    ("match containers", 'match table:\n    case {"r": torch.Tensor() as m#}:\n        ... ? +tensor:m#'),
    (
        "match objects",
        "match box:\n    case Box(count=0):\n        ... ?\n    case Box(value=m#):\n        ... +tensor:m#",
    ),
    ("for", "for k# in range(<Count>):\n    ... loop +int:k#\n<else>"),
    ("for", "for k# in range(<Count>):\n    ... loop +int:k#\n<else>"),
    ("for", "for <int=> in range(<Count>, 0, -1):\n    ... loop\n<else>"),
    ("for", "for k# in reversed(range(<Count>)):\n    ... loop +int:k#"),
    ("for", "for k# in <tensor>.shape:\n    ... loop +int:k#\n<else>"),
    ("for", "for t# in (<Tensor>, <Tensor>):\n    ... loop +tensor:t#\n<else>"),
    ("for", "for k#, r# in enumerate(<tensor>[:3]):\n    <tensor=> = <tensor> + r#\n    ... loop +int:k#\n<else>"),
    ("for containers", "for t# in items[:3]:\n    ... loop +tensor:t#\n<else>"),
    ("for containers", "for k#, t# in zip(range(<Count>), items[:3]):\n    ... loop +int:k# +tensor:t#"),
    ("for containers", "for _, t# in list(table.items()):\n    ... loop +tensor:t#"),
    ("for keywords", "for _, v# in list(options.items()):\n    <tensor=> = <tensor> + v#\n    ... loop"),
    ("for carried", "for _ in range(<Count>):\n    past = stepped(<Tensor>, past)\n    ... loop\n<else>"),
    ("for carried", "for each# in memory.rows[:2]:\n    each#.add(<Tensor>)\n    ... loop"),
    ("for modules self", "for head in self.heads:\n    <tensor=> = head(<tensor>)\n    ... loop\n<else>"),
    ("for generator", "for t# in <generator>(<Tensor>, <Tensor>, <Int>):\n    ... loop +tensor:t#\n<else>"),
    ("while", "turn# = 0\nwhile turn# < 3 and <Test>:\n    turn# += 1\n    ... loop\n<else>"),
    ("while", "turn# = <Count>\nwhile turn# > 0:\n    turn# -= 1\n    ... loop\n<else>"),
    ("while", "turn# = torch.zeros(())\nwhile turn# < 2:\n    turn# += 1\n    ... loop\n<else>"),
    ("while", "turn# = 0\nwhile True:\n    turn# += 1\n    if turn# > <Count> % 4:\n        break\n    ... loop"),
    ("contexts", "with torch.no_grad():\n    ... ?"),
    ("contexts", "with torch.enable_grad(), torch.profiler.record_function('part'):\n    ..."),
    ("contexts", "with torch.set_grad_enabled(bool(<Test>)):\n    ..."),
    ("contexts expressions", "with torch.no_grad() if <Test> else contextlib.nullcontext():\n    ..."),
    ("contexts arguments", "with logged(log) as k#:\n    ... ? +int:k#"),
    ("try contexts arguments", "with Forgiving(log) as k#:\n    ... ? risky +int:k#"),
    ("try contexts arguments", "with forgiving(log):\n    ... ? risky"),
    ("finally", "try:\n    ... ?\nfinally:\n    ... ?"),
    ("try", "try:\n    ... ? risky\nexcept <Caught>:\n    ... ? handler"),
    (
        "try",
        "try:\n    ... risky\nexcept <Caught> as error:\n    <bool=> = isinstance(error, Planned)\n    ... handler",
    ),
    (
        "try finally",
        "try:\n    ... risky\nexcept Planned:\n    ...\nexcept <Caught>:\n    ... ?\n<else>\nfinally:\n    ...",
    ),
    ("try contexts", "with contextlib.suppress(Planned, KeyError):\n    ... risky"),
]
