"""`astfx rewrite`."""

import errno
import io
import os
import stat
import sys

import pytest

from astfx.cli import main
from astfx.rewriting import rewrite, source_to_source

BRANCHY = "def f(x):\n    return x or 'é'\n"
PLAIN = "def g(x):\n    return x + 1\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsysbinary):
    """Run the command in the test's folder. Gives its exit code, its output as bytes, and its messages."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        code = main(["rewrite", *arguments])
        output, messages = capsysbinary.readouterr()
        return code, output, messages.decode()

    return run


@pytest.fixture
def write(tmp_path):
    def write(name, contents):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return path

    return write


def files_under(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("head, encoding", [("", "utf-8"), ("", "utf-8-sig"), ("# coding: latin-1\n", "latin-1")])
def test_encoding_and_line_ends_are_kept(head, encoding, newline, run, write):
    path = write("a.py", (head + BRANCHY).replace("\n", newline).encode(encoding))
    expected = rewrite(head + BRANCHY).replace("\n", newline).encode(encoding)
    assert run("a.py") == (0, expected, "")
    assert run("a.py", "--in-place") == (0, b"", "1 rewritten, 0 unchanged\n")
    assert path.read_bytes() == expected


def test_check(run, write):
    path = write("m/a.py", BRANCHY)
    write("m/b.py", PLAIN)
    assert run("m", "--check") == (1, os.fsencode(os.path.join("m", "a.py")) + b"\n", "1 to rewrite, 1 unchanged\n")
    assert path.read_bytes() == BRANCHY.encode()
    run("m", "--in-place")
    assert run("m", "--check") == (0, b"", "0 to rewrite, 2 unchanged\n")


def test_diff(run, write):
    path = write("a.py", "import os\ndef f(x):\n    return x or 1")
    code, output, _ = run("a.py", "--diff")
    assert code == 0 and path.read_text().endswith("x or 1")
    assert output.decode().splitlines() == [
        "--- a.py",
        "+++ a.py",
        "@@ -1,3 +1,5 @@",
        " import os",
        "+from astfx.runtime import v1 as _fx",
        "+@_fx.traceable",
        " def f(x):",
        "-    return x or 1",
        "\\ No newline at end of file",
        "+    return _fx.or_(x, lambda: 1)",
        "\\ No newline at end of file",
    ]


def test_output_folder(run, write, tmp_path):
    write("m/a.py", BRANCHY)
    write("m/sub/b.py", PLAIN)
    for name in ("m/notes.txt", "m/.git/hook.py", "m/env/pyvenv.cfg", "m/env/lib.py"):
        write(name, BRANCHY)
    for _ in range(2):  # the second run must not take its own output for input
        assert run("m", "-o", "m/out")[0] == 0
        assert files_under(tmp_path / "m/out") == {"a.py": rewrite(BRANCHY).encode(), "sub/b.py": PLAIN.encode()}


def test_output_file(run, write, tmp_path):
    write("a.py", BRANCHY)
    (tmp_path / "existing").mkdir()
    for output, written in [("new/b.py", "new/b.py"), ("existing", "existing/a.py"), ("folder/", "folder/a.py")]:
        assert run("a.py", "-o", output)[0] == 0
        assert (tmp_path / written).read_bytes() == rewrite(BRANCHY).encode()


def test_only(run, write):
    write("a.py", BRANCHY + BRANCHY.replace("def f", "def h"))
    output = run("a.py", "--only", "h")[1]
    assert BRANCHY.encode() + b"@_fx.traceable\ndef h" in output and output.count(b"@") == 1
    code, _, messages = run("a.py", "--only", "missing")
    assert code == 2 and "no function or class is named 'missing'" in messages


@pytest.mark.parametrize(
    "contents, message",
    [
        (b"x = 1\ndef f(:\n", "b.py:2: error: invalid syntax"),
        (b"x = 1\n\nx = '\xe9'\n", "b.py:3: error: not valid utf-8"),
        (b"# coding: nonsense\n", "b.py:1: error: unknown encoding: nonsense"),
        (b"# coding: hex\n", "b.py:1: error: hex is not a text encoding"),
        ("x = 1\n".encode("utf-16"), "b.py:1: error: not valid utf-8"),
    ],
)
def test_a_bad_file_is_reported_and_the_others_go_on(contents, message, run, write, tmp_path):
    write("m/a.py", BRANCHY), write("m/b.py", contents), write("m/c.py", BRANCHY)
    code, _, messages = run("m", "--in-place")
    assert code == 2 and message in messages and messages.endswith("2 rewritten, 0 unchanged, 1 failed\n")
    done = rewrite(BRANCHY).encode()
    assert files_under(tmp_path / "m") == {"a.py": done, "b.py": contents, "c.py": done}


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["missing.py"], "missing.py: no such file or folder"),
        (["empty"], "empty: no Python files"),
        (["one", "-o", "two/a.py"], "is a file, but"),
        (["one/a.py", "two/a.py", "-o", "out"], "would both be written to"),
        (["notebook.ipynb", "--in-place"], "notebook.ipynb: a notebook is not Python source"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, run, write, tmp_path):
    for name in ("one/a.py", "two/a.py", "empty/notes.txt", "notebook.ipynb"):
        write(name, BRANCHY)
    before = files_under(tmp_path)
    code, output, messages = run(*arguments)
    assert (code, output, messages.count("\n")) == (2, b"", 1) and message in messages
    assert files_under(tmp_path) == before


@pytest.mark.parametrize("mode", [[], ["--in-place"], ["-o", "b.py"], ["--diff"], ["--check"]])
def test_a_result_that_does_not_compile_goes_nowhere(mode, run, write, tmp_path, monkeypatch):
    write("a.py", BRANCHY)
    monkeypatch.setattr(source_to_source, "_IMPORT", "return {}")
    code, output, messages = run("a.py", *mode)
    assert (code, output) == (2, b"") and messages.startswith("a.py: error:") and "a bug in astfx" in messages
    assert files_under(tmp_path) == {"a.py": BRANCHY.encode()}


def test_a_failed_write_leaves_the_file_whole(run, write, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    write("a.py", BRANCHY)
    monkeypatch.setattr(os, "replace", full)
    code, _, messages = run("a.py", "--in-place")
    assert code == 2 and "cannot write a.py: No space left" in messages
    assert files_under(tmp_path) == {"a.py": BRANCHY.encode()}


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions and links")
def test_in_place_keeps_permissions_links_and_untouched_files(run, write, tmp_path):
    script, plain = write("script.py", BRANCHY), write("m/plain.py", PLAIN)
    script.chmod(0o750)
    (tmp_path / "m/link.py").symlink_to(script)
    inode = plain.stat().st_ino
    assert run("m", "--in-place")[0] == 0
    assert (tmp_path / "m/link.py").is_symlink() and b"_fx" in script.read_bytes()
    assert stat.S_IMODE(script.stat().st_mode) == 0o750 and plain.stat().st_ino == inode


def test_a_terminal_gets_a_progress_bar(run, write, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    write("m/a.py", BRANCHY), write("m/b.py", BRANCHY)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    run("m", "--in-place")
    assert "0/2" in terminal.getvalue()


def test_workers_import_neither_torch_nor_the_users_code(python, write, tmp_path):
    write("torch.py", "raise SystemExit('torch was imported')")
    source = "import torch\nraise SystemExit('the file was imported')\n" + BRANCHY
    for number in range(8):
        write(f"m/model{number}.py", source)
    driver = """
import argparse
from astfx.cli import rewrite
if __name__ == "__main__":
    rewrite.add_arguments(parser := argparse.ArgumentParser())
    print(rewrite.run(parser.parse_args()))
"""
    assert python(write("driver.py", driver), "m", "--in-place", "--jobs", "2") == "0"
    assert list(files_under(tmp_path / "m").values()) == [rewrite(source).encode()] * 8
