"""Reading and writing files without changing or losing anything."""

from __future__ import annotations

import os
import shutil
import tokenize
from contextlib import suppress
from pathlib import Path


def decode(data: bytes) -> tuple[str, str]:
    """A Python file's text, with its own line ends, and the encoding that turns the text back into `data`."""
    lines = iter(data.splitlines())  # also at a lone CR, which `readline` would pass over
    encoding = "utf-8"
    try:
        encoding, _ = tokenize.detect_encoding(lambda: next(lines) + b"\n")
    except SyntaxError as error:
        if "encoding declaration" not in error.msg:  # that one is reported below, with its line
            raise SyntaxError(error.msg, (None, 1, None, None)) from None
    try:
        return data.decode(encoding), encoding
    except LookupError:
        raise SyntaxError(f"{encoding} is not a text encoding", (None, 1, None, None)) from None
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        message = f"not valid {error.encoding}; save the file as UTF-8, or name its encoding in a coding line"
        raise SyntaxError(message, (None, line, None, None)) from None


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old contents or the new, never a part. An existing file keeps its permissions."""
    temporary = path.with_name(f".{os.urandom(8).hex()}.astfx")
    try:
        with open(temporary, "xb") as file:
            file.write(data)
        with suppress(FileNotFoundError):
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise
