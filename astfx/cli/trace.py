"""`astfx trace`: print or save the graph of a model."""

from __future__ import annotations

import argparse
import contextlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import astfx
from astfx.cli import model
from astfx.cli.terminal import CommandError, one_line

_EXAMPLES = """\
examples:
  astfx trace model.py:Net
  astfx trace model.py:Net --arg 16 --arg bias=False --input 2x16 --input mask=2x16:bool
  astfx trace torchvision.models:resnet18 --mode eval --format table
  astfx trace model.py:Net -o net.pt           load it with torch.load("net.pt", weights_only=False)
  astfx trace model.py:Net -o net_graph.py

"""


def _table(traced: Any) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        traced.graph.print_tabular()
    return printed.getvalue()


_FORMATS: dict[str, Callable[[Any], str]] = {
    "source": lambda traced: astfx.to_source(traced),
    "readable": lambda traced: traced.print_readable(print_output=False),
    "table": _table,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Trace a model, and print or save its graph."
    parser.epilog = _EXAMPLES + model.EPILOG
    model.add_arguments(parser, checks=True)
    output = parser.add_argument_group("output").add_mutually_exclusive_group()
    output.add_argument(
        "--format",
        choices=_FORMATS,
        default="source",
        help="Python with native control flow (default), fx's annotated code with regions, or the root's nodes",
    )
    output.add_argument("-o", "--output", type=Path, metavar="FILE", help="save the graph (.pt) or its source (.py)")


def run(args: argparse.Namespace) -> int:
    model.check_output(args.output, (".py", ".pt", ".pth"))
    traced = model.apply(astfx.symbolic_trace, args)
    try:
        if args.output and args.output.suffix.lower() != ".py":
            model.write(args.output, _saved(traced), args.target)
            return 0
        text = _FORMATS[args.format](traced).strip("\n")
    except CommandError:
        raise
    except Exception as error:
        raise CommandError(
            f"the model is traced, but its graph cannot be written: {one_line(error)}", status=1
        ) from error
    if args.output:
        model.write(args.output, f"{text}\n".encode(), args.target)
    else:
        print(text)
    return 0


def _saved(traced: Any) -> bytes:
    import torch  # `--help` does without it

    buffer = io.BytesIO()
    torch.save(traced, buffer)
    return buffer.getvalue()
