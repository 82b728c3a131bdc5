"""Keeps rewritten code on disk, so that a later process neither rewrites it again nor imports libcst.

The cache is only ever an optimisation: whatever goes wrong with it counts as a miss.
"""

from __future__ import annotations

import functools
import hashlib
import marshal
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from types import CodeType

from astfx.rewriting.files import write_atomically

MAX_BYTES = 64 * 1024 * 1024
_DIGEST_SIZE = hashlib.sha256().digest_size

# Bytes written to each folder since its size was last checked. A process checks at its first write.
_unchecked: dict[Path, int] = {}


def folder() -> Path | None:
    """Where entries live, or None if the cache is switched off."""
    root = os.environ.get("ASTFX_CACHE_DIR")
    if root is None:
        root = os.path.join(_user_cache(), "astfx")
        if not os.path.isabs(root):  # there is no home folder
            return None
    # A folder of its own, since pruning deletes files.
    return Path(os.path.expanduser(root), "rewritten") if root else None


def _user_cache() -> str:
    if sys.platform == "win32":
        return os.environ.get("LOCALAPPDATA", "")
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(default)


def entry_for(live: CodeType, lines: list[str], *context: object) -> Path | None:
    """The file for the rewrite of `live`, whose source is `lines`, or None if it cannot be cached."""
    directory = folder()
    if directory is None or not lines or not _rewriter_digest():
        return None
    try:
        code = marshal.dumps(live, 2)  # later formats depend on reference counts
    except ValueError:  # a tool has put an arbitrary object among the constants
        return None
    text = ascii((sys.version, sys.flags.optimize, lines, context))
    return directory / hashlib.sha256(_rewriter_digest() + code + text.encode()).hexdigest()


def load(entry: Path) -> CodeType | None:
    """The entry's code, or None if it is missing, damaged, or in a folder that others can write to."""
    try:
        if not _is_private(entry.parent):
            return None
        data = entry.read_bytes()
    except OSError:
        return None
    digest, payload = data[:_DIGEST_SIZE], data[_DIGEST_SIZE:]
    if digest != _digest(entry, payload):  # marshal can crash the interpreter on damaged input
        return None
    with suppress(OSError):
        os.utime(entry)  # pruning removes the entries used least recently
    code: CodeType = marshal.loads(payload)
    return code


def store(entry: Path, code: CodeType) -> None:
    """Write the entry if that is possible, and now and then prune the folder."""
    payload = marshal.dumps(code)
    directory = entry.parent
    with suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(directory):
            return
        write_atomically(entry, _digest(entry, payload) + payload)
        _unchecked[directory] = _unchecked.get(directory, MAX_BYTES) + len(payload)
        if _unchecked[directory] > _slack():
            _unchecked[directory] = 0
            _prune(directory)


def _slack() -> int:
    """How much a process may write before it checks the folder's size again."""
    return MAX_BYTES // 8


def _prune(directory: Path) -> None:
    """Leave room for what a process may write before it checks again."""
    entries = []
    for item in os.scandir(directory):
        with suppress(OSError):  # another process may be pruning too
            status = item.stat()
            entries.append((status.st_mtime_ns, status.st_size, item.path))
    room = MAX_BYTES - _slack()
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                os.unlink(path)


def _is_private(directory: Path) -> bool:
    """Entries are executed, so nobody else may be able to put one there."""
    status = directory.stat()
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(entry: Path, payload: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + payload).digest()


@functools.cache
def _rewriter_digest() -> bytes:
    """Changes with any change to this package. Empty if its source cannot be read."""
    try:
        sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    except OSError:
        return b""
    return hashlib.sha256(b"".join(sources)).digest() if sources else b""
