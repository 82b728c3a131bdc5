"""`astfx explain`: what became of each line of a model, and why."""

from __future__ import annotations

import argparse
import functools
import json
import sys

import astfx
from astfx.cli import model
from astfx.cli.terminal import painter

_EXAMPLES = """\
examples:
  astfx explain model.py:Net
  astfx explain model.py:Net --input 2x16      also checks the graph, and torch.fx's, against eager
  astfx explain model.py:Net --input batch:2x16 --shapes
  astfx explain model.py:Net --json

"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Show what was staged, checked, guarded, specialized or kept opaque, and how torch.fx fares."
    parser.epilog = _EXAMPLES + model.EPILOG
    model.add_arguments(parser, checks=True)
    add = parser.add_argument_group("output").add_argument
    add("--shapes", action="store_true", help="also show the shapes that each line gives; needs --input")
    add("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    report = model.apply(functools.partial(astfx.explain, shapes=args.shapes), args)
    print(json.dumps(report.to_dict(), indent=2) if args.json else report.text(painter(sys.stdout)))
    differs = report.verification is not None and report.verification.status == "differs"
    return int(report.module is None or differs)
