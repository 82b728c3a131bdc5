"""What `rewritten` keeps of a function besides its behaviour, and how much it can take."""

import gc
import sys
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import astfx
from astfx.rewriting import NotRewritable, is_rewritten, original_code, rewrite, rewritten

FAILING = """\
def f(n, items):
    if n == 0:
        items.missing
    elif 1 / (n - 1) and n == 2:
        return [
            item.missing
            for item in items
        ]
    for _ in items:
        with open(__file__) as file:
            total = (
                n
                if n != 3
                else items[5]
            )
    assert n != 4, "four"
    while n == 5 and items[9]:
        pass
    try:
        first, second = items if n == 6 else (1, 2)
    finally:
        n += 1
    (items
        .copy()
        .remove(n if n == 8 else 0))
    raise KeyError(n)
"""


def innermost_place(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    frames = [frame for frame in traceback.extract_tb(caught.tb) if frame.filename == function.__code__.co_filename]
    return caught.type, frames[-1].lineno, frames[-1].line


@pytest.mark.parametrize("n", range(9))
def test_a_traceback_shows_the_users_file_and_line(n, load):
    original = load(FAILING)["f"]
    assert innermost_place(rewritten(original), n, [0]) == innermost_place(original, n, [0])


def test_names_defaults_and_docstring_are_kept(load):
    source = "class C:\n def f(self, a=[], /, *b, c=2, **d):\n  'Text.'\n  if c: return lambda: a"
    original = load(source)["C"].f
    result = rewritten(original)
    assert (result.__name__, result.__qualname__, result.__doc__) == ("f", "C.f", "Text.")
    assert result(None)() is original.__defaults__[0]
    assert result(None).__qualname__ == "C.f.<locals>.<lambda>"
    assert result(None, c=0) is None


def test_functions_that_share_code_keep_their_own_cells_and_globals(load):
    source = """
def counter(total):
    def add():
        nonlocal total
        if STEP:
            total += STEP
        return total
    return add
"""
    first, second = load(source, STEP=1), load(source, STEP=100)
    small, large = first["counter"](0), first["counter"](10)
    assert [rewritten(small)(), rewritten(large)(), small(), rewritten(second["counter"](0))()] == [1, 11, 2, 100]
    first["STEP"] = 5
    assert rewritten(small)() == 7


def test_rewritten_code_is_recognised(load):
    original = load("def f(n):\n return lambda: n or 1")["f"]
    result = rewritten(original)
    assert not is_rewritten(original.__code__)
    assert is_rewritten(result.__code__) and is_rewritten(result(0).__code__)
    assert original_code(result.__code__) is original.__code__
    assert rewritten(result) is result
    assert rewritten(original).__code__ is result.__code__


def test_nothing_outlives_the_function(load):
    namespace = load("def f(n):\n return n or 1")
    references = weakref.ref(namespace["f"].__code__), weakref.ref(rewritten(namespace["f"]).__code__)
    del namespace
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_threads_agree_on_one_rewrite(load):
    original = load(FAILING)["f"]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(rewritten, [original] * 8))
    assert len({id(result.__code__) for result in results}) == 1


def nested(headers):
    lines = [" " * depth + header for depth, header in enumerate(headers, 1)]
    return "\n".join(["def f(n):", *lines, " " * (len(lines) + 1) + "return 'inside'", " return 'outside'\n"])


LARGE = {
    "30 nested ifs": nested([f"if n > {level}:" for level in range(30)]),
    "15 loops and 15 ifs": nested(["for _ in [0]:", "if n > 3:"] * 15),
    "200 elif arms": "def f(n):\n if n < 0: n = 0\n"
    + "".join(f" elif n == {arm}: return -{arm}\n" for arm in range(200)),
    "200 cases": "def f(n):\n match n:\n" + "".join(f"  case {arm}: return -{arm}\n" for arm in range(200)),
    "200 exits in a row": "def f(n):\n" + "".join(f" if n == {arm}: return -{arm}\n" for arm in range(200)),
    "200 operands": "def f(n):\n return " + " or ".join(f"n == {arm}" for arm in range(200)),
    "30 conditionals": "def f(n):\n return " + "".join(f"-{arm} if n == {arm} else " for arm in range(30)) + "n",
}


@pytest.mark.parametrize("name", LARGE)
def test_large_functions(name, load):
    original = load(LARGE[name])["f"]
    stored = load(rewrite(LARGE[name]))["f"]
    assert stored.__astfx_traceable__
    for n in (0, 17, 29, 30, 199, 200):
        assert rewritten(original)(n) == stored(n) == original(n)


def test_too_many_blocks_are_refused(load):
    source = "return n"
    for _ in range(6):
        source = "try:\n " + source.replace("\n", "\n ") + "\nfinally: pass"
    with pytest.raises(NotRewritable, match="too many statically nested blocks"):
        rewritten(load("def f(n):\n " + source.replace("\n", "\n "))["f"])


def test_async_functions_are_refused(load):
    with pytest.raises(NotRewritable, match="async") as caught:
        rewritten(load("async def f(): pass")["f"])
    assert not caught.value.no_source


@pytest.mark.skipif(sys.version_info < (3, 11), reason="new syntax")
def test_except_star_is_refused(load):
    with pytest.raises(NotRewritable, match=r"except\*"):
        rewritten(load("def f():\n try: pass\n except* KeyError: pass")["f"])


NEW_SYNTAX = {
    "generic function": "def f[T: int, *Ts](n: T) -> T:\n return (T.__name__, Ts.__name__) if n else n",
    "generic class": "class C[T]:\n def m[U](self, n): return n and (T.__name__, U.__name__)\nf = C().m.__func__\n"
    "f.__defaults__ = (1,)",
    "nested generics": "def f(n):\n type A[T] = list[T] if n else T\n def g[U](k: U = n or 5): return k and U\n"
    " if n: return str(A.__value__), str(g())",
    "reused quotes": 'def f(n):\n return f"{"yes" if n else f"{"no"!r:>{n or 6}}"} {"\\n".join(["a", "b"])}"',
    "a field over lines": 'def f(n):\n if n < 2: return f"{\n  n or "none"  # a comment\n} {n and 1 = }"',
}


@pytest.mark.skipif(sys.version_info < (3, 12), reason="PEP 695 and PEP 701")
@pytest.mark.parametrize("name", NEW_SYNTAX)
def test_new_syntax(name, load):
    original = load(NEW_SYNTAX[name])["f"]
    stored = load(rewrite(NEW_SYNTAX[name]))["f"].__astfx_traceable__
    stored.__defaults__ = original.__defaults__
    for n in (0, 1):
        assert rewritten(original)(n) == stored(n) == rewritten(stored)(n) == original(n)


def test_deleting_a_variable_that_one_path_left_unbound_raises():
    def forward(x):
        if x.sum() > 0:
            y = x * 2
        z = x + 1
        del (y, [x]), ()
        return z

    graph = astfx.symbolic_trace(forward)
    assert graph(torch.ones(1)).tolist() == [2]
    with pytest.raises(UnboundLocalError):
        graph(-torch.ones(1))
