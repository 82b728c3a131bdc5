"""Arguments written on the command line: `8`, `bias=False`, `2x3`, `ids=batch:2xlength:8:int64`, `[3x8x8,3x4x4]`."""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from astfx.cli.terminal import CommandError

_NAME = r"[^\W\d]\w*"
_AXIS = rf"(?:({_NAME}):)?(\d+)"
_TENSOR = re.compile(rf"(?P<shape>{_AXIS}(?P<more>x{_AXIS})*)?(?::(?P<dtype>\w+))?")
_STRING = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ENTRY = re.compile(rf"({_STRING}|[^:=]+?)\s*[:=]\s*(.+)", re.DOTALL)
_RANGE = re.compile(rf"({_NAME})=(\d*)\.\.(\d*)")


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


class Example:
    """The call that the `--input` values spell, and the sizes that their named axes declare."""

    def __init__(self, inputs: Iterable[str], ranges: Iterable[str] = ()) -> None:
        self._ranges = dict(map(_range, ranges))
        self._dims: dict[str, tuple[Any, int]] = {}  # each name's Dim, and its size in the example
        self._axes: dict[int, dict[int, Any]] = {}  # by the id of each tensor
        self.args, self.kwargs = parse_call(inputs, self._value)
        if unused := sorted(self._ranges.keys() - self._dims.keys()):
            raise CommandError(f"--range names {unused[0]}, but no --input has such an axis, as in {unused[0]}:2x8")

    @property
    def has_named_axes(self) -> bool:
        return bool(self._dims)

    def dynamic_shapes(self, signature: inspect.Signature) -> dict[str, Any]:
        """The declaration in which the named axes vary, and all others are fixed."""
        arguments = signature.bind(*self.args, **self.kwargs).arguments
        return {name: self._declared(value) for name, value in arguments.items()}

    def _declared(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._declared(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return type(value)(map(self._declared, value))
        return self._axes.get(id(value))

    def _value(self, text: str) -> Any:
        if text[:1] + text[-1:] in ("[]", "()", "{}"):
            with contextlib.suppress(CommandError):
                return constant(text)
            return self._container(text)
        match = _TENSOR.fullmatch(text)
        if match and (match["dtype"] or match["more"]):  # `8` is a number, and `cuda:0` a string
            return self._tensor(match)
        value = constant(text)
        starts_like_a_shape = value is text and re.match(rf"[\d:]|{_NAME}(:\d+x|x\d+:\w+$)", text)
        if starts_like_a_shape or re.fullmatch(r"\d+(,\d+)+", text):  # `2,3` would pass for a tuple
            raise CommandError(f"{text!r} is not a shape; write it like 2x3, 2x3:int64, 5:float32 or batch:2x3")
        return value

    def _container(self, text: str) -> Any:
        """As Python writes it, but `(2x3)` is a tuple too, and a dict may have `=` in place of `:`."""
        items = list(_items(text))
        if not all(items):
            raise CommandError(f"{text!r} has an empty item")
        if text[0] != "{":
            return (list if text[0] == "[" else tuple)(map(self._value, items))
        found = {}
        for item in items:
            if not (entry := _ENTRY.fullmatch(item)) or entry[1][0] in "([{":
                raise CommandError(f"{item!r} in {text!r} needs a word, string or number as its key, as in {{a=2x3}}")
            if (key := constant(entry[1])) in found:
                raise CommandError(f"{text!r} has the key {key!r} twice")
            found[key] = self._value(entry[2])
        return found

    def _tensor(self, match: re.Match[str]) -> Any:
        """Floating-point tensors are drawn from a normal distribution. Others hold ones, which suit ids and masks."""
        import torch  # `--help` does without it

        dtype = getattr(torch, match["dtype"] or "float32", None)
        if not isinstance(dtype, torch.dtype):
            raise CommandError(f"{match['dtype']!r} in {match[0]!r} is not a dtype of torch, such as float32 or int64")
        axes = [(name, int(size)) for name, size in re.findall(rf"{_AXIS}x?", match["shape"] or "")]
        shape = [size for _, size in axes]
        try:
            tensor = torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.ones(shape, dtype=dtype)
        except (RuntimeError, TypeError) as error:
            raise CommandError(f"cannot make the tensor {match[0]}: {str(error).splitlines()[0]}") from error
        self._axes[id(tensor)] = {at: self._dim(name, size) for at, (name, size) in enumerate(axes) if name}
        return tensor

    def _dim(self, name: str, size: int) -> Any:
        import torch

        low, high = self._ranges.get(name, (0, None))
        if size < low or (high is not None and size > high):
            raise CommandError(f"the axis {name} is {size} in --input, which is outside its --range")
        dim, first = self._dims.setdefault(name, (torch.export.Dim(name, min=low, max=high), size))
        if size != first:
            raise CommandError(f"axes with one name are equal, but {name} is both {first} and {size}")
        return dim


def _range(text: str) -> tuple[str, tuple[int, int | None]]:
    if not (match := _RANGE.fullmatch(text)):
        raise CommandError(f"{text!r} is not a range; write it like length=1..512 or batch=1..")
    low, high = int(match[2] or 0), int(match[3]) if match[3] else None
    if high is not None and high <= low:
        raise CommandError(f"the range {text} must end above its start; an axis without a name is fixed")
    return match[1], (low, high)


def _items(container: str) -> Iterator[str]:
    """What stands between the commas. Those in strings and in inner brackets do not count."""
    inside, depth, start = container[1:-1], 0, 0
    for token in re.finditer(rf"{_STRING}|[][(){{}},]", inside):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth < 0:
            break
        if token[0] == "," and not depth:
            yield inside[start : token.start()].strip()
            start = token.end()
    if depth:
        raise CommandError(f"the brackets in {container!r} do not match")
    if last := inside[start:].strip():
        yield last
