import re
import shutil
from xml.etree import ElementTree

import pytest
import torch
from torch import fx, nn

import astfx
from astfx.passes.drawing import draw

needs_graphviz = pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        while x.sum() < 10:
            if x.mean() > 0:
                x = self.linear(x)
            x = x.abs() + 1
        return x


@pytest.fixture(scope="module")
def traced():
    return astfx.symbolic_trace(nn.Sequential(nn.Sequential(Looping(), nn.ReLU()), nn.Tanh()))


def nesting(dot):
    """For each label, the titles of the groups around it."""
    found, around = {}, []
    for line in map(str.strip, dot.splitlines()):
        if label := re.search(r'label="(.*?)"[,;]', line):
            found[label[1]] = list(around)
            around += [label[1]] if line.startswith("label") else []
        elif line == "}" and around:
            around.pop()
    return found


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_regions_and_modules_are_nested_boxes(traced):
    around = [re.sub(r"line \d+: ", "", title) for title in nesting(draw(traced, format="dot"))["0.0.linear\\nLinear"]]
    assert around == ["0: Sequential", "0.0: Looping", "while x.sum() < 10:", "if x.mean() > 0:", "then"]


def test_modules_collapse_to_a_depth(traced):
    assert list(nesting(draw(traced, depth=0, format="dot"))) == ["input", "0\\nSequential", "1\\nTanh", "return"]
    assert nesting(draw(traced, depth=1, format="dot"))["0.0\\nLooping"] == ["0: Sequential"]


def test_arrows_follow_the_values():
    dot = draw(fx.symbolic_trace(lambda x: torch.add(x.sin(), x)), format="dot")
    labels = dict(re.findall(r'(n\d+) \[label="(.*?)"', dot))
    arrows = {(labels[source], labels[target]) for source, target in re.findall(r"(n\d+) -> (n\d+)", dot)}
    assert arrows == {("x", ".sin"), (".sin", "add"), ("x", "add"), ("add", "return")}


def arrows_of(traced, **options):
    """The label of each arrow, by those of its ends."""
    dot = draw(traced, format="dot", **options)
    labels = dict(re.findall(r'^ *(n\d+) \[label="(.*?)"', dot, re.MULTILINE))
    found = re.findall(r'(n\d+) -> (n\d+)(?: \[label=" (.*?)")?', dot)
    return {(labels[source], labels[target]): shape for source, target, shape in found}


class Folding(nn.Module):
    def forward(self, x, mask=None):
        rows, columns = x.shape
        assert columns % 2 == 0
        if not self.training and mask is None and x.sum() > 0:
            x = x[:, : columns // 2]
        return x.reshape(rows * 2, -1).to(x.dtype)


def test_bookkeeping_is_drawn_only_on_request():
    traced = astfx.symbolic_trace(Folding().eval(), example_args=(torch.ones(3, 4),))
    boxes = ["x", ".sum", "_ > 0", "if", "_[:, :…]", "pass", "end if", ".reshape\\n…, -1", ".to\\ndtype", "return"]
    assert {label for ends in arrows_of(traced) for label in ends} == set(boxes)
    assert {("x", ".shape"), ("_ * 2", ".reshape\\n_, -1")} < {
        (source.partition("\\n")[0], target) for source, target in arrows_of(traced, bookkeeping=True)
    }
    astfx.simplify(traced)
    assert " guards" in draw(traced, format="dot", bookkeeping=True) and "guard" not in draw(traced, format="dot")


def test_arrows_have_shapes():
    x = torch.ones(3, 4)
    traced = astfx.symbolic_trace(Folding().eval(), example_args=(x,))
    assert not any(arrows_of(traced).values())
    astfx.propagate_shapes(traced, (x,), dynamic_shapes=({0: torch.export.Dim("batch", min=1)},))
    arrows = arrows_of(traced)
    assert arrows["x", ".sum"] == "float32[batch, 4]" and arrows["_ > 0", "if"] == "bool[]"
    assert arrows["_[:, :2]", "end if"] == "float32[batch, 2]"
    assert re.fullmatch(r"float32\[batch, u\d+\]", arrows["end if", ".reshape\\n2*batch, -1"])


@needs_graphviz
def test_the_suffix_chooses_the_format(traced, tmp_path):
    assert draw(traced, tmp_path / "a.dot") == (tmp_path / "a.dot").read_text(encoding="utf-8")
    draw(traced, tmp_path / "a.svg")
    assert "0.0.linear" in texts((tmp_path / "a.svg").read_bytes())
    png = draw(traced, tmp_path / "a.png")
    assert png.startswith(b"\x89PNG") and png == (tmp_path / "a.png").read_bytes()


@needs_graphviz
@pytest.mark.parametrize("name", ['say "hi"', "<b>bold</b>", "a\\", "\\N\\l", "&lt;&", "{a|b}", "größe", "a\nb\0"])
def test_names_stay_text(name):
    model = nn.Sequential()
    model.add_module(name, nn.ReLU())
    shown = texts(draw(astfx.symbolic_trace(model)))
    assert shown == ["input", name.replace("\n", "\\n").replace("\0", "\\x00"), "ReLU", "return"]


@needs_graphviz
def test_a_notebook_shows_the_picture(traced):
    assert "0.0.linear" in texts(traced._repr_mimebundle_()["image/svg+xml"])
    assert traced.graph._repr_mimebundle_() == traced._repr_mimebundle_()


def test_without_graphviz(traced, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert traced._repr_mimebundle_() == {}
    with pytest.raises(RuntimeError, match="install Graphviz"):
        draw(traced)


def test_mistakes_are_named(traced):
    with pytest.raises(TypeError, match="trace the model first"):
        draw(nn.ReLU())
    with pytest.raises(ValueError, match="not 'gif'"):
        draw(traced, "graph.gif")
    with pytest.raises(ValueError, match="depth"):
        draw(traced, depth=-1)
