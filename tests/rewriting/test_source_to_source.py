"""`rewrite`. The pairs of files under fixtures/ are the specification of its output."""

import ast
import sys
from pathlib import Path

import pytest

from astfx.rewriting import NotRewritable, rewrite, source_to_source

FIXTURES = Path(__file__).with_name("fixtures")
FUNCTION = "def f(x):\n    return x or 1\n"
STORED = "@_fx.traceable\ndef f(x):\n    return _fx.or_(x, lambda: 1)\n"
IMPORT = "from astfx.runtime import v1 as _fx\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("*.after")))
def test_fixture(name, newline):
    before, after = ((FIXTURES / f"{name}.{end}").read_text().replace("\n", newline) for end in ("before", "after"))
    assert rewrite(before) == after
    assert rewrite(after) == after


def test_what_is_left_alone():
    source = (FIXTURES / "left_alone.before").read_text()
    assert rewrite(source) == source


@pytest.mark.parametrize(
    "head, expected",
    [
        ("", IMPORT + "\n\n"),
        ("\ufeff", "\ufeff" + IMPORT + "\n\n"),
        ('"""Text."""\n', '"""Text."""\n' + IMPORT),
        ("from __future__ import annotations\n", "from __future__ import annotations\n" + IMPORT),
        ("import os\nX = 1\nimport re\n", "import os\n" + IMPORT + "X = 1\nimport re\n"),
        ("import os; X = 1\n", "import os; X = 1\n" + IMPORT),
        ("import os; \\\n  X = 1\n", "import os; \\\n  X = 1\n" + IMPORT),
        ("import os\n\fclass A:\n  x = 1\nB = A\n", "import os\n" + IMPORT + "\fclass A:\n  x = 1\nB = A\n"),
        ("from os import (\n  sep,\n)\n", "from os import (\n  sep,\n)\n" + IMPORT),
        ("@(\n  id\n)\nclass A: pass\n", IMPORT + "\n\n@(\n  id\n)\nclass A: pass\n"),
        ("#!/bin/python\n# coding: utf-8\n# On f.\n", "#!/bin/python\n# coding: utf-8\n" + IMPORT + "\n\n# On f.\n"),
    ],
)
def test_where_the_import_goes(head, expected):
    assert rewrite(head + FUNCTION) == expected + STORED


def test_a_function_added_later_shares_the_import():
    assert rewrite(rewrite(FUNCTION) + FUNCTION) == IMPORT + "\n\n" + STORED + STORED


def test_a_function_added_above_the_import_gets_one_of_its_own(load):
    assert load(rewrite(FUNCTION + IMPORT))["f"](0) == 1


@pytest.mark.parametrize("spelling", ["\f{}", "  \f{}", "\f\n{}", "# a\r{}", "# \x0b\x1c\x85\u2028\f a\n{}"])
def test_characters_that_only_look_like_line_ends_change_nothing(spelling):
    before, after = ((FIXTURES / f"branches.{end}").read_text() for end in ("before", "after"))
    source = "".join(map(spelling.format, before.splitlines(keepends=True)))
    assert ast.dump(ast.parse(rewrite(source))) == ast.dump(ast.parse(after))


def test_such_characters_stay_in_strings(load):
    text = "a\n\f b\x1c\x85\u2028\n  \fc"
    source = f"class A:\n\f    def f(self, x):\n\f        return x or '''{text}'''\n"
    assert load(rewrite(source))["A"]().f(0) == text
    assert load(rewrite(load(source)["A"].f))["f"](None, 0) == text


def test_a_live_function_after_a_form_feed(load):
    assert rewrite(load("\f" + FUNCTION)["f"]) == IMPORT + "\n\n" + STORED


def test_a_result_that_does_not_compile_is_an_error(monkeypatch):
    monkeypatch.setattr(source_to_source, "_IMPORT", "return {}")
    with pytest.raises(RuntimeError, match="does not compile .*line 1: 'return' outside function.* a bug in astfx"):
        rewrite(FUNCTION)


def test_the_users_own_fx_is_not_shadowed(load):
    namespace = load(rewrite("_fx = 5\ndef f(x):\n    return x or _fx\n"))
    assert namespace["f"](0) == namespace["_fx"] == 5


def test_no_comment_is_lost():
    source = """
def f(x):  # 1
    # 2
    y = [  # 3
        k  # 4
        for k in x  # 5
        if  # 6
        k
    ]  # 7
    if (  # 8
        0 <  # 9
        len(y) < 3
    ):  # 10
        return y  # 11
        # 12
    # 13
    else:  # 14
        assert y, (  # 15
            "empty"
        )
    # 16
"""
    comments = [line.rpartition("# ")[2] for line in rewrite(source).splitlines() if "#" in line]
    assert sorted(map(int, comments)) == list(range(1, 17))


TWO_CLASSES = """
class A:
    def __init__(self, a): self.a = a
    def forward(self, x): return x or 1
    def helper(self, x): return x or 2
class B:
    def forward(self, x): return x or 3
def forward_all(x): return x or 4
"""


@pytest.mark.parametrize(
    "only, expected",
    [
        ((), ["A.forward", "A.helper", "B.forward", "forward_all"]),
        ("A", ["A.forward", "A.helper"]),
        ("forward", ["A.forward", "B.forward"]),
        (["B.forward", "helper"], ["A.helper", "B.forward"]),
        ("forward*", ["A.forward", "B.forward", "forward_all"]),
        ("A.__init__", ["A.__init__"]),
    ],
)
def test_choosing_functions(only, expected, load):
    namespace = load(rewrite(TWO_CLASSES, only=only))
    members = [*vars(namespace["A"]).values(), *vars(namespace["B"]).values(), namespace["forward_all"]]
    assert [member.__qualname__ for member in members if hasattr(member, "__astfx_traceable__")] == expected


def test_a_pattern_that_names_nothing():
    with pytest.raises(ValueError, match="no function or class is named 'C'"):
        rewrite(TWO_CLASSES, only=["A", "C"])


def test_decorated_methods_keep_working(load):
    source = """
import functools
class Base:
    def size(self, n): return n + 1
class C(Base):
    __hidden = 10
    def size(self, n): return n and super().size(n) + self.__hidden
    @staticmethod
    def static(n, /, *, k=2): return n or k
    @classmethod
    @functools.cache
    def cached(cls, n): return n or cls.__name__
    @property
    def value(self): return self._value
    @value.setter
    def value(self, n): self._value = n or "unset"
"""
    result = rewrite(source)
    instance = load(result)["C"]()
    instance.value = 0
    assert result.count("@_fx.traceable") == 4
    assert [instance.size(1), instance.static(0, k=3), instance.cached(0), instance.value] == [12, 3, "C", "unset"]


class Sample:
    def method(self, x):
        return x or """two
        lines"""  # fmt: skip


def test_live_objects(load):
    assert load(rewrite(Sample))["Sample"]().method(0) == Sample().method(0)
    assert load(rewrite(Sample.method))["method"].__astfx_traceable__(None, 0) == Sample().method(0)
    assert rewrite(Sample().method) == rewrite(Sample.method)
    assert rewrite(load(FUNCTION + "\n# Not part of f.\nX = 1\n")["f"]) == IMPORT + "\n\n" + STORED


def test_a_live_module(tmp_path, monkeypatch):
    (tmp_path / "rewrite_me.py").write_text(FUNCTION)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert rewrite(__import__("rewrite_me")) == rewrite(FUNCTION)
    finally:
        del sys.modules["rewrite_me"]


@pytest.mark.parametrize(
    "given, error, message",
    [
        (Sample(), TypeError, "not Sample"),
        (b"x = 1", TypeError, "not bytes"),
        (Path("model.py"), TypeError, "expected source text"),
        (lambda x: x or 1, NotRewritable, "write it with `def`"),
        (int, NotRewritable, "not available"),
    ],
)
def test_what_cannot_be_rewritten(given, error, message):
    with pytest.raises(error, match=message):
        rewrite(given)


@pytest.mark.parametrize("line", ["x = (", "x = '\0'", "if x: break"])
def test_invalid_source_is_reported_with_its_line(line):
    with pytest.raises(SyntaxError) as caught:
        rewrite(f"def f(x):\n    {line}\n")
    assert caught.value.lineno == 2


def test_a_function_that_cannot_be_lowered_is_left_with_a_warning():
    awkward = "def g(x):\n    while eval(x): pass\n    else: pass\n"
    with pytest.warns(UserWarning, match="line 3: g is left as it is: a `while` loop"):
        assert rewrite(FUNCTION + awkward) == IMPORT + "\n\n" + STORED + awkward
