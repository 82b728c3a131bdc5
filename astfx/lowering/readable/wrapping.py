"""Breaks a long line of code inside its brackets, where Python ignores line ends."""

from __future__ import annotations

import itertools
import re

WIDTH = 120
INDENT = "    "

_STRING = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""")
_STATEMENT = re.compile(r"(return |(?:el)?if |while |.*? [-+*/@%&|^<>]{0,2}(?<![ ][<>])= )(.+?)(:?)")
_BREAKS = [
    re.compile(pattern)
    for pattern in (
        r"(?<=,) ",
        r" (?=if |else )",
        r" (?=[<>]=? |[=!]= )",
        r" (?=[|&^] )",
        r" (?=[-+] )",
        r" (?=[*/@%] |// )",
        r"(?<=\))(?=\.)",
    )
]
"""Where a line may be broken, loosest first. The last is between the calls of a chain."""


def wrapped(statement: str, indent: str) -> list[str]:
    """The lines of a statement, or of a block's header. What cannot be broken stays long."""
    if len(indent + statement) <= WIDTH:
        return [indent + statement]
    parts = _STATEMENT.fullmatch(_outline(statement))
    if parts and any(pattern.search(parts[2]) for pattern in _BREAKS):
        start, end = parts.span(2)
        statement = f"{statement[:start]}({statement[start:end]}){statement[end:]}"
    return _opened(statement, indent)


def _opened(text: str, indent: str) -> list[str]:
    """The contents of the longest pair of brackets go on lines of their own."""
    pair = max(re.finditer(r"(?<=[(\[{])#+", _outline(text)), key=lambda found: len(found[0]), default=None)
    if pair is None:
        return [indent + text]
    return [
        indent + text[: pair.start()],
        *_inside(text[slice(*pair.span())], indent + INDENT),
        indent + text[pair.end() :],
    ]


def _inside(text: str, indent: str) -> list[str]:
    """The lines for text that stands inside brackets."""
    if len(indent + text) <= WIDTH:
        return [indent + text]
    outline = _outline(text)
    for pattern in _BREAKS:
        if cuts := [found.start() for found in pattern.finditer(outline)]:
            pieces = (text[start:end].strip() for start, end in itertools.pairwise([0, *cuts, len(text)]))
            if pattern is _BREAKS[0]:
                pieces = (f"{piece.removesuffix(',')}," for piece in pieces)
            return [line for piece in pieces for line in _inside(piece, indent)]
    return _opened(text, indent)


def _outline(text: str) -> str:
    """The text with `#` in place of all that stands in brackets, and with its strings blanked out."""
    depth, characters = 0, []
    for character in _STRING.sub(lambda found: "_" * len(found[0]), text):
        depth -= character in ")]}"
        characters.append("#" if depth else character)
        depth += character in "([{"
    return "".join(characters)
