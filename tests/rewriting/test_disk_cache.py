"""The disk cache saves work, and whatever happens to it never changes a result."""

import errno
import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from astfx.rewriting import NotRewritable, disk_cache, functions, is_rewritten, rewritten

SOURCE = "def f(n):\n    if n:\n        return lambda: n\n    return 'none'\n"
SCRIPT = """
import sys
from astfx.rewriting import rewritten
from model import f
print(rewritten(f)(0), "libcst" in sys.modules, "torch" in sys.modules)
"""
posix_only = pytest.mark.skipif(os.name != "posix", reason="POSIX permissions")


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Switches the cache on, and gives the folder of its entries."""
    monkeypatch.setenv("ASTFX_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "rewritten"


@pytest.fixture
def fresh(tmp_path):
    """A function from the same file each time, with a new code object, which is not remembered in memory."""

    def fresh(source=SOURCE, name="model.py"):
        path, namespace = tmp_path / name, {}
        path.write_text(source)
        exec(compile(source, str(path), "exec"), namespace)
        return namespace["f"]

    return fresh


@pytest.fixture
def rewrites(monkeypatch):
    """One item for each function that was really rewritten."""
    calls, both_stages = [], functions._both_stages
    monkeypatch.setattr(functions, "_both_stages", lambda *arguments: calls.append(None) or both_stages(*arguments))
    return calls


def test_a_warm_process_never_imports_libcst(entries, python, tmp_path):
    (tmp_path / "model.py").write_text(SOURCE)
    assert python("-c", SCRIPT, PYTHONHASHSEED="1") == "none True False"
    assert python("-c", SCRIPT, PYTHONHASHSEED="2") == "none False False"


def test_a_hit_is_as_good_as_a_rewrite(entries, fresh, rewrites):
    rewritten(fresh())
    result = rewritten(fresh())
    assert len(rewrites) == 1
    assert result(3)() == 3 and is_rewritten(result(3).__code__)


def test_the_key_covers_source_file_python_and_rewriter(entries, fresh, rewrites, monkeypatch):
    rewritten(fresh())
    assert rewritten(fresh(SOURCE.replace("none", "nil")))(0) == "nil"
    assert rewritten(fresh(name="other.py")).__code__.co_filename.endswith("other.py")
    monkeypatch.setattr(sys, "version", "another")
    rewritten(fresh())
    monkeypatch.setattr(disk_cache, "_rewriter_digest", lambda: b"another")
    rewritten(fresh())
    assert len(rewrites) == len(list(entries.iterdir())) == 5


def test_an_entry_for_an_edited_file_is_not_used_for_the_running_code(entries, fresh):
    running = fresh(SOURCE.replace("none", "nil"))
    rewritten(fresh())
    with pytest.raises(NotRewritable, match="edited"):
        rewritten(running)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"none", b"nine")]
)
def test_a_damaged_entry_is_replaced(damage, entries, fresh, rewrites):
    rewritten(fresh())
    [entry] = entries.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert rewritten(fresh())(0) == rewritten(fresh())(0) == "none"
    assert len(rewrites) == 2


def test_an_entry_under_another_name_is_ignored(entries, fresh):
    rewritten(fresh())
    rewritten(fresh(SOURCE.replace("none", "nil"), "other.py"))
    first, second = entries.iterdir()
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    assert rewritten(fresh())(0) == "none"


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_failed_write_leaves_nothing(number, entries, fresh, monkeypatch):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "replace", fail)
    assert rewritten(fresh())(0) == "none"
    assert not list(entries.iterdir())


def test_a_file_in_place_of_the_folder(entries, fresh):
    entries.parent.write_text("mine")
    assert rewritten(fresh())(0) == "none"
    assert entries.parent.read_text() == "mine"


def test_processes_write_at_once(entries, python, tmp_path):
    (tmp_path / "model.py").write_text(SOURCE)
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda _: python("-c", SCRIPT), range(3)))
    assert [output.split()[0] for output in outputs] == ["none"] * 3
    assert len(list(entries.iterdir())) == 1


@posix_only
def test_the_folder_is_private_and_is_not_trusted_otherwise(entries, fresh, rewrites):
    rewritten(fresh())
    assert stat.S_IMODE(entries.stat().st_mode) == 0o700
    entries.chmod(0o777)
    assert rewritten(fresh())(0) == "none"
    assert len(rewrites) == 2


def test_the_size_is_bounded_and_the_oldest_go_first(entries, fresh, rewrites, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 8000)
    for number in range(30):
        rewritten(fresh(name=f"model{number}.py"))
        assert sum(entry.stat().st_size for entry in entries.iterdir()) <= 8000
        for entry in entries.iterdir():  # a file system's clock may be too coarse to order them
            os.utime(entry, (entry.stat().st_mtime - 1,) * 2)
    rewritten(fresh(name="model29.py"))
    assert len(rewrites) == 30
    rewritten(fresh(name="model0.py"))
    assert len(rewrites) == 31


@pytest.mark.skipif(sys.platform != "linux", reason="the default differs")
def test_where_it_lives(tmp_path, fresh, rewrites, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    rewritten(fresh())
    assert not (tmp_path / ".cache").exists()  # switched off by the empty variable
    monkeypatch.delenv("ASTFX_CACHE_DIR")
    rewritten(fresh())
    assert len(list((tmp_path / ".cache/astfx/rewritten").iterdir())) == 1
    monkeypatch.setenv("XDG_CACHE_HOME", "/elsewhere")
    assert disk_cache.folder() == Path("/elsewhere/astfx/rewritten")
