"""Programs that repeat one construct any number of times, for measuring how the cost of tracing grows with it.

Lines and functions count as distinct places only if they are distinct in the source, so the programs are generated.
"""

from __future__ import annotations

import importlib.util
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

_HEADER = """\
import functools, random, re
import torch
from torch import nn

STACK = nn.Sequential(nn.ReLU(), nn.Tanh())

class Ignoring:
    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        return kind is not None

"""


def _repeated(count: int, text: str) -> str:
    return "".join(text.replace("#", str(index)) + "\n" for index in range(count))


def _model(body: str, members: str = "pass", definitions: str = "") -> str:
    return (
        f"{_HEADER}{definitions}\nclass Model(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{textwrap.indent(members, ' ' * 8)}\n"
        f"    def forward(self, x):\n{textwrap.indent(body, ' ' * 8)}\n        return x\n"
    )


def _layers(count: int, layer: str = "nn.Tanh()") -> str:
    return f"self.layers = nn.ModuleList({layer} for i in range({count}))"


def _calls(count: int, definition: str) -> str:
    return _model(_repeated(count, "x = step_#(x)"), definitions=_repeated(count, definition))


_UNTRACEABLE = "    return x + len(re.sub('a', lambda found: 'b' * random.randint(1, 1), 'a'))"


def _opaque_layers(count: int) -> str:
    layer = "class Layer#(nn.Module):\n    def forward(self, x):\n        self.last = x\n    " + _UNTRACEABLE
    members = f"self.layers = nn.Sequential({_repeated(count, 'Layer#(),')})"
    return _model("x = self.layers(x)", members, _repeated(count, layer))


def _cached_properties(count: int) -> str:
    layer = """\
class Layer(nn.Module):
    @functools.cached_property
    def axes(self):
        return [0]

    def forward(self, x):
        return x.tanh() + x.mean(self.axes)
"""
    return _model("for layer in self.layers:\n    x = layer(x)", _layers(count, "Layer()"), layer)


def _nested_loops(count: int, loop: str) -> str:
    chain = "".join(f"def level_{i}(x):\n{loop.replace('#', str(i + 1))}\n    return x\n" for i in range(count))
    return _model("x = level_0(x)", definitions=f"{chain}def level_{count}(x):\n    return x + 1\n")


_PICKED = "m = self.layers[0]\nfor i, layer in enumerate(self.layers):\n    m = {}\n{}"

PROGRAMS: dict[str, Callable[[int], str]] = {
    "specialized lines": lambda count: _model(_repeated(count, "x = STACK[: x.size(0)](x)")),
    "specialized branches": lambda count: _calls(
        count, "def step_#(x):\n    if x.size(0) > 1:\n        x = STACK[: x.size(0)](x)\n    return x"
    ),
    "opaque functions": lambda count: _calls(count, "def step_#(x):\n" + _UNTRACEABLE),
    "opaque layers": _opaque_layers,
    "memoized draws": lambda count: _calls(count, "@functools.cache\ndef step_#(x):\n    return x + 0 * torch.rand(1)"),
    "cached properties": _cached_properties,
    "watched with statements": lambda count: _model(_repeated(count, "with Ignoring():\n    x = x.tanh() + x[2]")),
    "lasting attributes": lambda count: _model(
        _repeated(count, "self.calls_# += 1\nx = unseen(x) + self.calls_#\nassert x.sum() > 0"),
        _repeated(count, "self.calls_# = 0"),
        "import astfx\n@astfx.wrap\ndef unseen(x):\n    return x.abs()\n",
    ),
    "early returns": lambda count: _model(
        "for layer in self.layers:\n    x = layer(x)\n    if x.max() > 100:\n        return -x", _layers(count)
    ),
    "loops nested across calls": lambda count: _nested_loops(count, "    while x.sum() < 20:\n        x = level_#(x)"),
    "loops with a break nested across calls": lambda count: _nested_loops(
        count, "    while True:\n        x = level_#(x)\n        if x.sum() > 20:\n            break"
    ),
    "one of two layers picked again": lambda count: _model(
        _PICKED.format("self.layers[i % 2] if x.sum() > i else m", "    x = m(x)"), _layers(count)
    ),
    "one more layer picked by each branch": lambda count: _model(
        _PICKED.format("layer if x.sum() > i else m", "x = m(x)"), _layers(count, "nn.LeakyReLU(i / 100)")
    ),
    "shuffled numbers": lambda count: _model(
        f"order = list(range({count}))\nrandom.shuffle(order)\nx = x.sum() * torch.tensor(order)"
    ),
    "sampled numbers": lambda count: _model(
        f"x = x.sum() * torch.tensor(random.sample(list(range({count})), {count // 2}))"
    ),
}
"""For each construct, the source of a class `Model` that has it a given number of times and takes a 3 by 4 tensor."""


def model_class(construct: str, count: int, folder: Path) -> Any:
    """The source is written to the folder, where the tracer has to find it."""
    path = folder / f"{construct.replace(' ', '_')}_{count}.py"
    path.write_text(PROGRAMS[construct](count))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Model
