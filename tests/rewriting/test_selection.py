"""Which functions `rewrite` changes, judged by what stock torch.fx makes of the result."""

import random
import textwrap

import numpy as np
import pytest
import torch
from torch import fx

from astfx.rewriting import rewrite, torch_names

HEAD = """\
import itertools, math, random, time
import numpy as np
import torch
import torch as th
import torch.nn.functional as F
from math import sqrt
from random import random as uniform
from torch import nn, randn
from torch.nn import Linear
"""
BUFFER = "self.register_buffer('table', torch.arange(32.).view(4, 8))"
NOISE = "self.register_buffer('eps', torch.zeros(4))"
NOISY = "class Noisy(nn.Module):\n    def forward(self, x): return x + randn(4)"
BASE = "class B(nn.Module):\n    e = property(lambda _: randn(4))"
SOURCE = "class E(nn.Module):\n    def forward(self): return randn(4)"
GETATTR = "def __getattr__(self, name): return randn(4) if name == 'noise' else super().__getattr__(name)"
HOOK = "self.p.register_forward_hook(lambda module, inputs, output: output + randn(4))"
PLAIN = "class Plain(nn.Module):\n    def forward(self, x): return x.relu()"


def model(forward, init="pass", members="", above="", below="", base="nn.Module"):
    """The source of a class `M`. A `forward` without a `return` is the expression to return."""
    body = forward if "return" in forward else f"return {forward}"
    members = f"def __init__(self):\n    super().__init__(); {init}\n{members}\ndef forward(self, x):\n    {body}\n"
    return f"{HEAD}{above}\nclass M({base}):\n{textwrap.indent(members, '    ')}{below}\n"


NEEDS_REWRITING = {
    "module alias": model("x + th.randn(4)"),
    "imported draw": model("x + randn(4)"),
    "renamed draw": model("x + uniform()"),
    "star import": model("x + rand(4)", above="from torch import *"),
    "assigned alias": model("x + draw(4)", above="draw = torch.randn"),
    "local alias": model("draw = torch.randn; return x + draw(4)"),
    "local import": model("from torch import rand; return x + rand(4)"),
    "draw named like an operation": model("x + relu(4)", above="from torch import randn as relu"),
    "rebound import": model("sqrt(x)", above="def sqrt(x): return x + randn(4)"),
    "numpy draw": model("x + np.random.rand()"),
    "own Random": model("x + self.rng.random()", "self.rng = random.Random(0)"),
    "global Random": model("x + RNG.random()", above="RNG = random.Random(0)"),
    "own distribution": model("x + self.d.sample()", "self.d = torch.distributions.Normal(0., 1.)"),
    "own generator": model("x + torch.rand(4, generator=self.g)", "self.g = torch.Generator().manual_seed(0)"),
    "own iterator": model("x + next(self.count)", "self.count = itertools.count()"),
    "stored function": model("x + self.draw(4)", "self.draw = torch.randn"),
    "stored lambda": model("self.add(x)", "self.add = lambda x: x + randn(4)"),
    "draw in place": model("x + self.eps.normal_()", NOISE),
    "draw in place by alias": model("eps = self.eps; eps.normal_(); return x + eps", NOISE),
    "draw by init": model("x + nn.init.normal_(self.eps)", NOISE),
    "dropout of a buffer": model("x + F.dropout(self.table[1, :4])", BUFFER),
    "draw like a buffer": model("x + torch.randn_like(self.eps)", NOISE),
    "self-only helper": model("self.again(); return x + self.eps", NOISE, "def again(self): self.eps.normal_()"),
    "chain of helpers": model("x + self.a()", members="def a(self): return self.b()\ndef b(self): return randn(4)"),
    "setup helper": model("self.reset_eps(); return x + self.eps", NOISE, "def reset_eps(self): self.eps.normal_()"),
    "helper given a literal": model("x + self.noise(4)", members="def noise(self, n): return randn(n)"),
    "helper given a buffer": model("self.f(x, self.eps)", NOISE, "def f(self, x, t): return x + F.dropout(t.exp())"),
    "helper with a default": model("f(x)", above="def f(x, t=torch.ones(4)): return x + F.dropout(t)"),
    "function without parameters": model("x + noise()", above="def noise(): return randn(4)"),
    "property": model("x + self.noise", members="@property\ndef noise(self): return randn(4)"),
    "__getattr__": model("x + self.noise", members=GETATTR),
    "inherited property": model("x + self.e", base="B", above=BASE),
    "mixin": model("x + self.e()", base="B, nn.Module", above="class B:\n    def e(self): return randn(4)"),
    "generator helper": model("self.parts(x).__next__()", members="def parts(self, x): yield x + randn(4)"),
    "layer without inputs": model("x + self.e()", "self.e = E()", above=SOURCE),
    "layer given a buffer": model("x + self.n(self.eps)", NOISE + "; self.n = Noisy()", above=NOISY),
    "layer in a Sequential": model("self.s(x)", "self.s = nn.Sequential(nn.ReLU(), Noisy())", above=NOISY),
    "layer replaced": model("self.f(x)", "self.f = nn.ReLU(); del self.f; self.f = lambda x: x + randn(4)"),
    "layer with a hook": model("self.p(x)", "self.p = Plain(); " + HOOK, above=PLAIN),
    "buffer cut by shape": model("x + self.table[0, : x.shape[0]].sum()", BUFFER),
    "buffer cut by a sum": model("x + self.table[0, 1 : x.shape[0] + 1].sum()", BUFFER),
    "buffer cut by alias": model("t = self.table; return x + t[0, : x.size(0)].sum()", BUFFER),
    "buffer narrowed": model("x + self.table.narrow(1, 0, x.shape[0]).sum()", BUFFER),
    "buffer expanded": model("x + self.eps.expand(x.shape[0], -1)", NOISE),
    "global cut by shape": model("x + TABLE[: x.shape[0]].sum()", above="TABLE = torch.arange(9.)"),
    "list indexed by shape": model("x * self.scales[x.shape[0]]", "self.scales = [1, 2, 3, 4, 5, 6]"),
    "computing with a buffer": model("x + self.table.sum()", BUFFER),
    "operator on a buffer": model("x + 2 * self.eps", NOISE),
    "factory by alias": model("th.ones(x.shape[0], 4) + x"),
    "mode of a layer": model("F.dropout(x, 0.5, self.d.training)", "self.d = nn.Dropout()"),
    "mode by a helper": model("F.dropout(x, 0.5, self.on())", members="def on(self): return self.training"),
    "own list": model("self.seen.append(1); return x * len(self.seen)", "self.seen = []"),
    "is_tensor": model("x * torch.is_tensor(x)"),
    "callable": model("x * callable(x)"),
    "formatting": model("x, '%d' % x.shape[0]"),
    "shape before a change": model("y = x + 1; s = y.shape; y.unsqueeze_(0); return y.new_ones(s)"),
    "no_grad helper": model("x + self.f(x)", members="@torch.no_grad()\ndef f(self, x): return x * 2"),
    "no_grad forward": model("x * 2", members="@th.no_grad()"),
}  # fmt: skip

HARMLESS = {
    "layers": model("self.b(F.relu(self.a(x)))", "self.a = nn.Linear(4, 4); self.b = Linear(4, 2)"),
    "dropout layer": model("x + self.d(x)", "self.d = nn.Dropout() if True else nn.Identity()"),
    "Sequential": model("self.s(x)", "self.s = nn.Sequential(nn.Linear(4, 4), Plain())", above=PLAIN),
    "own layer": model("self.p(x) * 2", "self.p = Plain()", above=PLAIN),
    "methods": model("y = x.view(x.shape[0], -1).to(torch.float32); return -y[:, 1:].T.softmax(dim=0)"),
    "functions": model("th.cat([torch.tanh(x), torch.einsum('ij->ij', x)], dim=1) / sqrt(x.size(1)) * math.pi"),
    "parameter": model("x @ self.w.t() + self.w[0] * 2", "self.w = nn.Parameter(torch.randn(4, 4))"),
    "operands": model("(x + self.eps) * self.scale / EPS", NOISE + "; self.scale = sqrt(2)", above="EPS = 1e-1"),
    "helpers": model("a, b = self.f(x); return a + b", members="def f(self, x): return x, -x"),
    "own function": model("g(x, 2)", above="def g(x, n): return x * n"),
    "unpacking": model("y, (h, c) = self.r(x); a, b = y.chunk(2, -1); return a * b", "self.r = nn.LSTM(4, 4)"),
}  # fmt: skip


def seed(number):
    torch.manual_seed(number), random.seed(number), np.random.seed(number)


def calls(module):
    """The results of several calls, on several sizes, in both modes, while the buffers change."""
    results = []
    for number, (training, rows) in enumerate([(True, 2), (True, 2), (False, 3), (False, 5), (True, 1)]):
        seed(number)
        result = module.train(training)(torch.randn(rows, 4, requires_grad=True))
        parts = result if isinstance(result, tuple) else [result]
        results += [(part.tolist(), part.requires_grad) if torch.is_tensor(part) else part for part in parts]
        for name, buffer in module.named_buffers():
            if name in ("table", "eps"):  # a graph has further buffers for its constants
                buffer.add_(1)
    return results


@pytest.fixture
def build(load):
    def build(source):
        seed(0)
        return load(source)["M"]()

    return build


@pytest.mark.parametrize("source", NEEDS_REWRITING.values(), ids=NEEDS_REWRITING)
def test_stock_tracing_of_the_result_matches_eager(source, build):
    result, expected = rewrite(source), calls(build(source))
    assert calls(build(result)) == expected
    assert calls(fx.symbolic_trace(build(result))) == expected
    assert rewrite(result) == result


@pytest.mark.parametrize("source", HARMLESS.values(), ids=HARMLESS)
def test_what_stock_tracing_gets_right_is_left_alone(source, build):
    assert rewrite(source) == source
    assert calls(fx.symbolic_trace(build(source))) == calls(build(source))


def test_an_override_makes_the_inherited_forward_unproven(build):
    below = "B = M\nclass Sub(B):\n    def f(self, x): return x + self.e\n    e = property(lambda _: randn(4))\nM = Sub"
    source = model("self.f(x)", members="def f(self, x): return x", below=below)
    assert calls(fx.symbolic_trace(build(rewrite(source)))) == calls(build(source))


def test_a_layer_from_a_file_that_is_not_rewritten(build, tmp_path, monkeypatch):
    (tmp_path / "noisy_layers.py").write_text(HEAD + NOISY)
    monkeypatch.syspath_prepend(tmp_path)
    source = model("self.n(x)", "self.n = Noisy()", above="from noisy_layers import Noisy")
    assert calls(fx.symbolic_trace(build(rewrite(source)))) == calls(build(source))


def test_only_a_caller_is_enough(build):
    source = model("self.f(x)", members="def f(self, x): return x + randn(4)")
    assert calls(fx.symbolic_trace(build(rewrite(source, only="forward")))) == calls(build(source))


@pytest.mark.parametrize("body", ["x + uniform()", "x.add(uniform())", "x + T[: x.shape[0]].sum()", "x.add(noise())"])
def test_a_function_as_the_root(body, load):
    source = f"{HEAD}T = torch.arange(9.)\ndef noise(): return randn(4)\ndef f(x): return {body}\n"
    graph, function = fx.symbolic_trace(load(rewrite(source))["f"]), load(source)["f"]
    for rows in (2, 3):
        seed(rows)
        expected = function(torch.ones(rows, 4))
        seed(rows)
        assert torch.equal(graph(torch.ones(rows, 4)), expected)


def test_a_function_that_formats_a_size_is_no_housekeeping(load):
    graph = fx.symbolic_trace(load(rewrite("def f(x): return str(x.shape[0])\n"))["f"])
    assert graph(torch.ones(3)) == "3"


def test_unpacking_a_shape_keeps_its_error(build):
    graph = fx.symbolic_trace(build(rewrite(model("rows, columns = x.shape; return x * rows"))))
    with pytest.raises(ValueError, match="too many values"):
        graph(torch.ones(2, 3, 4))


def test_code_that_is_no_part_of_a_model_is_left_alone():
    source = """
import json, logging, os
from pathlib import Path
import torch
log = logging.getLogger(__name__)
def read(root, name):
    log.info("reading %s", name)
    return json.loads((Path(root) / "configs" / name).read_text())
def stem(path): return os.path.basename(path).lower() + ".bak"
def area(width, height): return width * height
class Registry(dict):
    def find(self, name): return self.entries.get(name)
class Base(torch.nn.Module):
    def forward(self, x): raise NotImplementedError("abstract")
"""
    assert rewrite(source) == source


def test_recursion_ends_the_proof():
    assert rewrite("def f(x): return g(x)\ndef g(x): return f(x)\n").count("@_fx.traceable") == 2


def test_each_listed_operation_is_one_that_a_proxy_can_override():
    overridable = torch.overrides.get_testing_overrides()
    ignored = {name for name in torch_names.OPERATIONS | torch_names.JOINS if getattr(torch, name) not in overridable}
    assert ignored == set()
