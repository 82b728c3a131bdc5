"""`astfx draw`: the graph of a model as SVG or DOT."""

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
  astfx draw model.py:Net | dot -Tpng > net.png

"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Draw the graph of a model, with regions and modules as nested boxes. SVG needs Graphviz."
    parser.epilog = _EXAMPLES + model.EPILOG
    model.add_arguments(parser, checks=False)
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="a .svg or .dot file (default: print)")
    add("--format", choices=["svg", "dot"], help="default: by the file's name, and dot when printing")
    add("--depth", type=model.whole_number, metavar="N", help="open only this many levels of modules (default: all)")


def run(args: argparse.Namespace) -> int:
    from astfx.passes.drawing import draw
    from astfx.passes.drawing.dot import GraphvizError  # these import torch, which `--help` does without

    if args.format is None:
        model.check_output(args.output, (".svg", ".dot", ".gv"))
    traced = model.apply(astfx.symbolic_trace, args)
    by_name = args.output.suffix[1:].lower() if args.output else "dot"
    try:
        text = draw(traced, depth=args.depth, format=args.format or by_name)
    except GraphvizError as error:
        raise CommandError(str(error), status=1) from error
    if args.output:
        model.write(args.output, text.encode(), args.target)
    else:
        sys.stdout.write(text)
    return 0
