"""`astfx trace`: print or save the graph of a model."""

from __future__ import annotations

import argparse
import contextlib
import io
from pathlib import Path
from typing import Any

import astfx
from astfx.cli import model
from astfx.cli.terminal import CommandError, one_line

_EXAMPLES = """\
examples:
  astfx trace model.py:Net
  astfx trace model.py:Net --arg 16 --arg bias=False --input 2x16 --input mask=2x16:bool
  astfx trace model.py:Net --input batch:2x16 --shapes
  astfx trace torchvision.models:resnet18 --mode eval --format table
  astfx trace model.py:Net -o net.pt           load it with torch.load("net.pt", weights_only=False)
  astfx trace model.py:Net -o net_graph.py

"""


def _table(traced: Any) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        traced.graph.print_tabular()
    return printed.getvalue()


def _text(traced: Any, args: argparse.Namespace) -> str:
    if args.format == "source":
        return astfx.to_source(traced, shapes=args.shapes, source_lines=args.source_lines)
    return traced.print_readable(print_output=False) if args.format == "readable" else _table(traced)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Trace a model, and print or save its graph."
    parser.epilog = _EXAMPLES + model.EPILOG
    model.add_arguments(parser, checks=True)
    group = parser.add_argument_group("output")
    output = group.add_mutually_exclusive_group()
    output.add_argument(
        "--format",
        choices=["source", "readable", "table"],
        default="source",
        help="Python with native control flow (default), fx's annotated code with regions, or the root's nodes",
    )
    output.add_argument("-o", "--output", type=Path, metavar="FILE", help="save the graph (.pt) or its source (.py)")
    group.add_argument("--shapes", action="store_true", help="note each value's shape in the source; needs --input")
    group.add_argument("--source-lines", action="store_true", help="note the model's own lines in the source")


def run(args: argparse.Namespace) -> int:
    model.check_output(args.output, (".py", ".pt", ".pth"))
    saves_graph = args.output and args.output.suffix.lower() != ".py"
    if (args.shapes or args.source_lines) and (saves_graph or args.format != "source"):
        raise CommandError("--shapes and --source-lines are notes in the source, so they go with no other format")
    traced = model.apply(model.trace_with_shapes if args.shapes else astfx.symbolic_trace, args)
    try:
        if saves_graph:
            model.write(args.output, _saved(traced), args.target)
            return 0
        text = _text(traced, args).strip("\n")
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
