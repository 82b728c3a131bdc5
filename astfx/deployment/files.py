"""Putting an exported model on disk, so that a reader finds the old one or the new one and never a mixture."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


def destination(path: str | os.PathLike[str]) -> Path:
    """The file that `path` names, behind any links. Raises at once if it could not be written after the long work."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"the file to write is given by its path, not by a {type(path).__name__}")
    found = Path(path).resolve()
    if found.exists() and not found.is_file():
        raise OSError(f"cannot write {path}: it is {'a folder' if found.is_dir() else 'not a regular file'}")
    if not found.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {found.parent}")
    if not os.access(found.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {found.parent} is read-only")
    return found


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A scratch path to write to. If the block succeeds, that file takes the place of `path` and keeps its permissions.

    Files that the block writes beside it are moved first, so they are there when the file that names them appears.
    """
    target = destination(path)
    with tempfile.TemporaryDirectory(prefix=".astfx-", dir=target.parent) as folder:
        scratch = Path(folder, target.name)
        yield scratch
        for written in sorted(Path(folder).iterdir(), key=lambda each: each == scratch):
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, written)
            os.replace(written, target.with_name(written.name))
