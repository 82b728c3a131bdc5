"""Source as people really have it."""

import linecache
import os
import py_compile
import sys
import zipfile
from pathlib import Path

import pytest

import astfx
from astfx.rewriting import NotRewritable, rewrite, rewritten
from astfx.rewriting.files import decode

SOURCE = '''\
# A comment.
class Model:
    def f(self, n):
        text = """é
in column 0"""
# So is this.
        if n > 1:
            return text
        return n or "none"


f = Model().f
'''
FORMS = {
    "LF": SOURCE.encode(),
    "CRLF": SOURCE.replace("\n", "\r\n").encode(),
    "CR": SOURCE.replace("\n", "\r").encode(),
    "mixed line ends": SOURCE.replace(":\n", ":\r\n").encode(),
    "BOM": SOURCE.encode("utf-8-sig"),
    "coding line": ("# -*- coding: latin-1 -*-\n" + SOURCE).encode("latin-1"),
    "coding line and CR": ("# coding: cp1252\n" + SOURCE).replace("\n", "\r").encode("cp1252"),
    "tabs": SOURCE.replace("    ", "\t").encode(),
    "form feeds": SOURCE.replace("class", "\f\nclass")
    .replace("    def", "\f    def")
    .replace("# So", "\f\n# So")
    .encode(),
    "form feed in a body": SOURCE.replace("        if", "\f        if").encode(),
    "other line separators": SOURCE.replace("é", "\u2028\x85\x1c").encode(),
    "non-ASCII names": SOURCE.replace("text", "größe_变量").encode(),
    "names that normalise": SOURCE.replace("text", "µ_ﬁ").encode(),
    "one-line bodies": b"class Model:\n  def f(self, n):\n    if n > 1: n += 1; return n\n    else: return 7\n"
    b"f = Model().f",
    "one-line function": b"def f(n): n += 1; return n if n > 1 else None\n",
    "no final newline": b"def f(n):\n    if n:\n        return n",
    "backslashes": b"def f \\\n(n):\n    if n and \\\n  n > 1:\n        return \\\nn\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_rewritten_in_memory(form, load):
    original = load(FORMS[form])["f"]
    result = rewritten(getattr(original, "__func__", original))
    instance = [original.__self__] if hasattr(original, "__self__") else []
    assert [result(*instance, n) for n in range(3)] == [original(n) for n in range(3)]


@pytest.mark.parametrize("form", FORMS)
def test_stored(form, load):
    text, encoding = decode(FORMS[form])
    assert text.encode(encoding) == FORMS[form]
    result = rewrite(text)
    assert rewrite(result) == result
    original, stored = load(FORMS[form])["f"], load(result.encode(encoding))["f"]
    routed = rewritten(stored.__astfx_traceable__)
    instance = [stored.__self__] if hasattr(stored, "__self__") else []
    for n in range(3):
        assert stored(n) == routed(*instance, n) == original(n)


def test_lambdas_that_share_a_line_are_told_apart(load):
    functions = load("fs = lambda n: n or 1, lambda n: n or 2, (lambda: lambda n: n or 3)()")["fs"]
    assert [rewritten(function)(0) for function in functions] == [1, 2, 3]


def test_a_wrapper_is_rewritten_as_itself(load):
    source = """
import functools
def doubled(function):
    @functools.wraps(function)
    def wrapper(n):
        return 2 * function(n) if n else "wrapper"
    return wrapper
@doubled
def f(n):
    return n or "wrapped"
"""
    function = load(source)["f"]
    assert [rewritten(function)(0), rewritten(function)(2)] == ["wrapper", 4]
    assert rewritten(function.__wrapped__)(0) == "wrapped"


EDITED = (
    "def f(n, m=1):\n    try:\n        k = n // m\n        n = k + 1\n    except ZeroDivisionError:\n        pass\n"
)
EDITED += "    return n if n > 0 else 0.0\n"


@pytest.mark.parametrize(
    "old, new",
    [
        ("+ 1", "+ 2"),
        ("+ 1", "+ True"),
        ("+ 1", "- 1"),
        ("n > 0", "n >= 0"),
        ("n > 0", "m > 0"),
        ("0.0", "-0.0"),
        ("ZeroDivisionError", "KeyError"),
        ("n, m=1", "m, n=1"),
        ("    try:\n        k = n // m\n", "    k = n // m\n    try:\n"),
        ("def f", "def g(n, m=1):\n    return n\ndef f"),
        ("else 0.0", "else ("),
        (EDITED, "\n"),
    ],
)
def test_a_file_edited_since_import_is_refused(old, new, load):
    namespace = load(EDITED)
    Path(namespace["__file__"]).write_text(EDITED.replace(old, new))
    with pytest.raises(NotRewritable, match="edited since it was imported") as caught:
        rewritten(namespace["f"])
    assert not caught.value.no_source


def test_an_edit_that_changes_no_code_is_harmless(load):
    namespace = load(EDITED)
    Path(namespace["__file__"]).write_text(EDITED.replace("pass", "pass  # Why not.") + "def g(): pass\n")
    assert rewritten(namespace["f"])(4, 2) == 3


def test_a_reloaded_file_is_read_again(load):
    namespace = load("def f(n): return n or 'old'")
    old, path = namespace["f"], Path(namespace["__file__"])
    assert linecache.getlines(str(path))
    path.write_text("def f(n): return n or 'new'")
    exec(compile(path.read_text(), str(path), "exec"), namespace)
    assert [rewritten(old)(0), rewritten(namespace["f"])(0)] == ["old", "new"]


def test_code_from_exec_has_no_source():
    with pytest.raises(NotRewritable, match="source is not available") as caught:
        rewritten(eval("lambda n: n or 1"))
    assert caught.value.no_source


def checked_by_pytest(n):
    assert n > 1, "too small"
    return [k for k in range(n) if k]


def test_a_function_whose_asserts_pytest_rewrote():
    assert "@pytest_ar" in checked_by_pytest.__code__.co_names
    assert rewritten(checked_by_pytest)(3) == [1, 2]
    with pytest.raises(AssertionError, match="too small"):
        rewritten(checked_by_pytest)(1)


REPORT = """
from astfx.rewriting import NotRewritable, rewritten
try:
    print(rewritten(f)(0))
except NotRewritable as error:
    print("no source" if error.no_source else error)
"""
MODULE = "def f(n):\n    return n or 'é'.isalpha()\n"


def test_main(python, tmp_path):
    (tmp_path / "script.py").write_bytes((MODULE + "import os; os.chdir('..')" + REPORT).encode())
    assert python("script.py") == python("-m", "script") == "True"


def test_python_dash_c(python):
    keeps_the_command = sys.version_info >= (3, 13)
    assert python("-c", MODULE + REPORT) == ("True" if keeps_the_command else "no source")


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_zip_import(encoding, python, tmp_path):
    with zipfile.ZipFile(tmp_path / "library.zip", "w") as archive:
        archive.writestr("zipped.py", f"# coding: {encoding}\n{MODULE}".replace("\n", "\r\n").encode(encoding))
    assert python("-c", "import sys; sys.path.append('library.zip'); from zipped import f" + REPORT) == "True"


def test_pyc_only(python, tmp_path):
    path = tmp_path / "compiled.py"
    path.write_bytes(MODULE.encode())
    py_compile.compile(str(path), str(path.with_suffix(".pyc")))
    path.unlink()
    assert python("-c", "from compiled import f" + REPORT) == "no source"


@pytest.mark.parametrize("option", ["-O", "-OO"])
def test_optimised_python_drops_asserts(option, python, tmp_path):
    (tmp_path / "script.py").write_text("def f(n):\n 'Text.'\n assert n\n if not n: return 'ran'" + REPORT)
    assert python(option, "script.py") == "ran"


def test_cells_in_a_real_kernel(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    manager = pytest.importorskip("jupyter_client.manager")
    monkeypatch.setenv("PYTHONPATH", str(Path(astfx.__file__).parents[1]))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))

    def run(cell):
        messages = []
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=120)["content"]
        assert reply["status"] == "ok", reply
        return "".join(message["content"].get("text", "") for message in messages).strip()

    kernel, client = manager.start_new_kernel(startup_timeout=120, cwd=str(tmp_path))
    try:
        run(
            "%config Completer.use_jedi = False\nimport math\ndef f(n):\n    if n: return 1\n    return math.floor(2.5)"
        )
        assert run(REPORT) == "2"
        run("\n\nold = f\nclass C:\n    def __m(n):\n        return n or 'redefined'\nf = C._C__m")
        assert run(REPORT) == "redefined"
        assert run("f = old" + REPORT) == "2"
        run("  def f(n):\n      return n or 'indented'")
        assert run(REPORT) == "indented"
        run("import asyncio\nawait asyncio.sleep(0)\nf = lambda n: n or 'awaited'")
        assert run(REPORT) == "awaited"
        run("def f(n):\n    %config Completer.use_jedi = False\n    return n or 'magic'")
        assert run(REPORT) == "magic"
        run("class Net:\n    def forward(self, x):\n        return x or 1")
        assert "_fx.or_(x" in run("from astfx.rewriting import rewrite; print(rewrite(Net.forward))")
        assert "_fx.or_(x" in run("print(rewrite(Net))")
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
