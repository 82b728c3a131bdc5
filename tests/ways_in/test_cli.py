import inspect
import json
import runpy
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

from astfx.cli import main, values

MODELS = """\
import torch
from torch import nn

print("importing")


class Net(nn.Module):
    def __init__(self, width=3, act="relu"):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.act = act

    def forward(self, x, mask=None):
        if mask is not None:
            x = x * mask
        if x.sum() > 0:
            x = getattr(torch, self.act)(self.linear(x))
        return x


class Needy(Net):
    def __init__(self, width):
        super().__init__(width)


def factory():
    return nn.Sequential(Net())


def function(x):
    return x.sin() if x.sum() > 0 else x


built = Net()
number = 3
"""


@pytest.fixture
def astfx(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds cli_models.py. Gives the status, the output and the errors."""
    (tmp_path / "cli_models.py").write_text(MODELS)
    (tmp_path / "cli_broken.py").write_text("import torch\nundefined\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    yield run
    sys.modules.pop("cli_models", None)


@pytest.mark.parametrize(
    "target", ["cli_models.py:Net", "cli_models:Net", "cli_models:factory", "cli_models:function", "cli_models:built"]
)
def test_trace_prints_the_graph(astfx, target):
    status, out, _ = astfx(f"trace {target}")
    assert status == 0 and "def forward" in out and "if " in out and "importing" not in out


def test_constructor_arguments_and_examples(astfx):
    status, out, _ = astfx("trace cli_models.py:Net -a 5 -a act=tanh -i 2x5 -i mask=2x5:bool --control-flow specialize")
    assert status == 0 and "mask" in out
    assert "tanh" in astfx("trace cli_models.py:Net -a act=tanh --format readable")[1]
    assert "call_module" in astfx("trace cli_models.py:factory --leaf cli_models:Net --format table")[1]


def test_a_file_inside_a_package(astfx):
    Path("cli_package").mkdir()
    Path("cli_package/__init__.py").write_text("WIDTH = 3\n")
    Path("cli_package/net.py").write_text("from . import WIDTH\n\ndef f(x):\n    return x * WIDTH\n")
    assert "x * 3" in astfx("trace cli_package/net.py:f")[1]


def test_trace_saves_the_graph_or_its_source(astfx):
    assert astfx("trace cli_models.py:function -o graph.pt")[:2] == (0, "")
    x = torch.ones(2)
    torch.testing.assert_close(torch.load("graph.pt", weights_only=False)(x), x.sin())
    assert astfx("trace cli_models.py:function -o graph.py")[:2] == (0, "")
    assert Path("graph.py").read_text() == astfx("trace cli_models.py:function")[1]
    assert runpy.run_path("graph.py")


def test_explain(astfx):
    status, out, _ = astfx("explain cli_models.py:Net")
    assert status == 0 and "cli_models.py:16 in forward" in out and "\x1b" not in out
    report = json.loads(astfx("explain cli_models.py:Net -i 2x3 --json")[1])
    assert [note["line"] for note in report["notes"]] == [16]


def test_shapes_are_the_declared_ones_or_the_examples(astfx):
    source = astfx("trace cli_models.py:Net -i batch:2x3 --range batch=1..9 --shapes --source-lines --no-check")[1]
    assert "# float32[batch, 3]" in source and "batch=(1, 9)" in source and "# cli_models.py:17: " in source
    assert "# float32[2, 3]" in (source := astfx("trace cli_models.py:Net -i 2x3 --shapes --no-check")[1])
    assert "guard_sizes" not in source
    assert "guard_sizes" in astfx("trace cli_models.py:Net -i 2x3 --static --no-check")[1]
    assert "shape: x is float32[n, 3]" in astfx("explain cli_models.py:Net -i n:2x3 --shapes --no-check")[1]
    assert 'label=" float32[2, 3]"' in astfx("draw cli_models.py:Net -i 2x3")[1]


def test_a_list_of_images(astfx):
    Path("cli_images.py").write_text("def f(images, extra):\n    return images[1].sum(0) + extra['shift']\n")
    status, out, _ = astfx("trace cli_images.py:f -i [3x4x4,3xh:5xw:6] -i {shift=w:6:float32} --shapes")
    assert status == 0 and out.endswith("# float32[h, w]\n")


def test_colour_only_on_a_terminal(astfx, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[32mstaged" in astfx("explain cli_models.py:Net")[1]
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in astfx("explain cli_models.py:Net")[1]


def test_draw(astfx):
    status, out, _ = astfx("draw cli_models.py:factory --depth 0")
    assert status == 0 and out.startswith("digraph") and "cluster" not in out
    assert astfx("draw cli_models.py:factory -o graph.dot")[0] == 0
    assert "cluster" in Path("graph.dot").read_text(encoding="utf-8")


@pytest.mark.parametrize("command", ["trace", "explain", "draw"])
def test_a_refusal_exits_with_1(astfx, command):
    status, out, err = astfx(f"{command} cli_models.py:Net --max-nodes 3")
    assert status == 1 and "cli_models.py:" in out + err and "Traceback" not in err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "required: COMMAND"),
        ("tarce", "invalid choice"),
        ("trace cli_models.py", "expected FILE.py:NAME"),
        ("trace missing.py:Net", "missing.py: no such file"),
        ("trace no_such_module:Net", "No module named 'no_such_module'"),
        ("trace cli_broken.py:Net", "cli_broken.py:2: NameError"),
        ("trace cli_models.py:Nett", "did you mean 'Net'"),
        ("trace cli_models.py:number", "number is a int"),
        ("trace cli_models.py:Needy", "'width'; give its arguments with --arg"),
        ("trace cli_models.py:Net -a wide", "cannot build Net"),
        ("trace cli_models.py:Net -a [1,", "not a Python literal"),
        ("trace cli_models.py:built -a 1", "takes no --arg"),
        ("trace cli_models.py:Net -i 2x", "not a shape"),
        ("trace cli_models.py:Net -i 2,3", "not a shape"),
        ("trace cli_models.py:Net -i 2x3:float33", "not a dtype"),
        ("trace cli_models.py:Net -i batch:2xwidth", "not a shape"),
        ("trace cli_models.py:Net -i batchx3:int64", "not a shape"),
        ("trace cli_models.py:Net -i n:2xn:3", "n is both 2 and 3"),
        ("trace cli_models.py:Net -i n:2x3 --range n=3..", "outside its --range"),
        ("trace cli_models.py:Net -i n:2x3 --range n=2..2", "must end above"),
        ("trace cli_models.py:Net -i n:2x3 --range n=2", "not a range"),
        ("trace cli_models.py:Net -i n:2x3 --range m=1..", "no --input has such an axis"),
        ("explain cli_models.py:Net --shapes", "give one with --input"),
        ("trace cli_models.py:Net --source-lines -o graph.pt", "no other format"),
        ("trace cli_models.py:Net --static", "give one with --input"),
        ("trace cli_models.py:Net -i [2x3,,2x3]", "empty item"),
        ("trace cli_models.py:Net -i [2x3],[2x3]", "do not match"),
        ("trace cli_models.py:Net -i {2x3}", "as its key"),
        ("trace cli_models.py:Net -i {a=2x3,a=2x3}", "the key 'a' twice"),
        ("trace cli_models.py:Net -i y=2x3", "does not fit"),
        ("trace cli_models.py:Net --control-flow specialize", "give one with --input"),
        ("trace cli_models.py:Net -o graph.txt", "must end in"),
        ("trace cli_models.py:Net -o nowhere/graph.pt", "no such folder"),
        ("trace cli_models.py:Net -o cli_models.py", "the model's own file"),
        ("draw cli_models.py:Net --depth=-1", "whole number"),
    ],
)
def test_a_mistake_is_one_line(astfx, line, words):
    status, out, err = astfx(line)
    (message,) = [each for each in err.splitlines() if each != "importing"]
    assert (status, out) == (2, "") and message.startswith("astfx") and words in message


def test_values():
    example = values.Example(["2x3", "0x4:int64", ":bool", "7", "x", "cuda:0", "index:1", "a=[1, 0x10]", "b=None"])
    args, kwargs = example.args, example.kwargs
    assert [(each.shape, each.dtype) for each in args[:3]] == [
        ((2, 3), torch.float32),
        ((0, 4), torch.int64),
        ((), torch.bool),
    ]
    assert args[3:] == (7, "x", "cuda:0", "index:1") and kwargs == {"a": [1, 16], "b": None}
    assert not example.has_named_axes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[3x8x8,3x4x4]", [(3, 8, 8), (3, 4, 4)]),
        ("(2x3)", ((2, 3),)),
        ("( 2x3, None, 'a, ]', word, )", ((2, 3), None, "a, ]", "word")),
        ("[{boxes=n:2x4, labels:n:2:int64}]", [{"boxes": (2, 4), "labels": (2,)}]),
        ("{'a:b': [2x3, [1, 2]], 0: :bool}", {"a:b": [(2, 3), [1, 2]], 0: ()}),
    ],
)
def test_containers_of_tensors(text, expected):
    (value,) = values.Example([text]).args
    assert tree_map_only(torch.Tensor, lambda tensor: tuple(tensor.shape), value) == expected


def test_named_axes():
    example = values.Example(["batch:2xmax_x:8:int64", "[3xx:4, 7]", "mask=batch:2:bool"], ["max_x=1..9", "x=2.."])
    declared = example.dynamic_shapes(inspect.signature(lambda ids, *rest, **more: None))
    assert example.args[0].shape == (2, 8) and example.args[1][0].shape == (3, 4)
    batch, length, x = *declared["ids"].values(), declared["rest"][0][0][1]
    assert declared == {"ids": {0: batch, 1: length}, "rest": ([{1: x}, None],), "more": {"mask": {0: batch}}}
    assert [(dim.__name__, dim.min) for dim in (batch, length, x)] == [("batch", 0), ("max_x", 1), ("x", 2)]
    assert length.max == 9


@pytest.mark.parametrize("command", ["", "trace", "explain", "draw", "rewrite"])
def test_help_has_examples(astfx, command):
    status, out, _ = astfx(f"{command} --help")
    assert status == 0 and f"examples:\n  astfx {command}" in out


def test_version(astfx):
    assert astfx("--version") == (0, f"astfx {version('astfx')}\n", "")


@pytest.mark.parametrize("line", ["rewrite cli_models.py", "trace --help"])
def test_torch_is_not_imported(astfx, line):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "astfx", *line.split()], capture_output=True, text=True
    )
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert done.returncode == 0 and done.stdout and "astfx.cli" in imported and "torch" not in imported
