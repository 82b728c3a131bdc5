"""Arguments written on the command line: `8`, `bias=False`, `2x3`, `input_ids=1x16:int64`."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable
from typing import Any

from astfx.cli.terminal import CommandError

_TENSOR = re.compile(r"(?P<shape>\d+(?:x\d+)*)?(?::(?P<dtype>\w+))?")


def parse_call(words: Iterable[str], parse: Callable[[str], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments, where `name=` marks the latter."""
    args, kwargs = [], {}
    for word in words:
        name, equals, text = word.partition("=")
        if not (equals and name.isidentifier()):
            args.append(parse(word))
        elif name in kwargs:
            raise CommandError(f"the argument {name} is given twice")
        else:
            kwargs[name] = parse(text)
    return tuple(args), kwargs


def constant(text: str) -> Any:
    """A Python literal. A bare word is a string, since the shell takes the quotes away."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        if not text or text[0] in "([{'\"":
            raise CommandError(f"{text!r} is not a Python literal") from None
        return text


def tensor_or_constant(text: str) -> Any:
    """Floating-point tensors are drawn from a normal distribution. Others hold ones, which suit ids and masks."""
    import torch  # `--help` does without it

    match = _TENSOR.fullmatch(text)
    if not match or not (match["dtype"] or "x" in text):
        value = constant(text)
        starts_like_a_shape = value is text and re.match(r"[\d:]", text)
        if starts_like_a_shape or re.fullmatch(r"\d+(,\d+)+", text):  # `2,3` would pass for a tuple
            raise CommandError(f"{text!r} is not a shape; write it like 2x3, 2x3:int64 or 5:float32")
        return value
    dtype = getattr(torch, match["dtype"] or "float32", None)
    if not isinstance(dtype, torch.dtype):
        raise CommandError(f"{match['dtype']!r} in {text!r} is not a dtype of torch, such as float32 or int64")
    shape = [int(size) for size in re.findall(r"\d+", match["shape"] or "")]
    try:
        return torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.ones(shape, dtype=dtype)
    except (RuntimeError, TypeError) as error:
        raise CommandError(f"cannot make the tensor {text}: {str(error).splitlines()[0]}") from error
