"""`astfx draw`: the graph of a model as SVG, PNG or DOT."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import astfx
from astfx.cli import model
from astfx.cli.terminal import CommandError

_EXAMPLES = """\
examples:
  astfx draw model.py:Net -o net.svg
  astfx draw torchvision.models:resnet18 --depth 1 -o resnet.svg
  astfx draw model.py:Net --input batch:2x8 -o net.png    with shapes on the arrows
  astfx draw model.py:Net | dot -Tpdf > net.pdf

"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Draw a model's graph, with regions and modules as nested boxes. SVG and PNG need Graphviz."
    parser.epilog = _EXAMPLES + model.EPILOG
    model.add_arguments(parser, checks=False)
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="a .svg, .png or .dot file (default: print)")
    add("--format", choices=["svg", "png", "dot"], help="default: by the file's name, and dot when printing")
    add("--depth", type=model.whole_number, metavar="N", help="open only this many levels of modules (default: all)")
    add("--bookkeeping", action="store_true", help="also draw guards, and the work on sizes, dtypes and devices")


def run(args: argparse.Namespace) -> int:
    from astfx.passes.drawing import draw
    from astfx.passes.drawing.dot import GraphvizError  # these import torch, which `--help` does without

    if args.format is None:
        model.check_output(args.output, (".svg", ".png", ".dot", ".gv"))
    if args.format == "png" and not args.output and sys.stdout.isatty():
        raise CommandError("a PNG cannot be shown in a terminal; name a file with -o")
    traced = model.apply(model.trace_with_shapes if args.input else astfx.symbolic_trace, args)
    by_name = args.output.suffix[1:].lower() if args.output else "dot"
    try:
        drawn = draw(traced, depth=args.depth, format=args.format or by_name, bookkeeping=args.bookkeeping)
    except GraphvizError as error:
        raise CommandError(str(error), status=1) from error
    if args.output:
        model.write(args.output, drawn if isinstance(drawn, bytes) else drawn.encode(), args.target)
    elif isinstance(drawn, bytes):
        sys.stdout.buffer.write(drawn)
    else:
        sys.stdout.write(drawn)
    return 0
