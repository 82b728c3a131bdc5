"""Measures astfx's speed beside torch.fx, torch.export and eager, and prints each ratio next to its target."""

from __future__ import annotations

import argparse
import re
import sys

import torch

from benchmarks import isolation, report
from benchmarks.speed import exporting, generating, growth, rewriting, running, tracing
from benchmarks.speed.rows import Effort

_GROUPS = tracing, running, generating, growth, rewriting, exporting
MEASURES = {key: measure for group in _GROUPS for key, measure in group.MEASURES.items()}
_MET = {True: "yes", False: "**no**", None: ""}


def _parser() -> argparse.ArgumentParser:
    listing = (f"  {key:10} {measure.title}: {', '.join(measure.subjects)}" for key, measure in MEASURES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="rows:\n" + "\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--rows", nargs="+", choices=MEASURES, default=list(MEASURES), metavar="ROW", help="only these")
    parser.add_argument("-k", default="", metavar="REGEX", help="only the models whose name matches")
    parser.add_argument("--quick", action="store_true", help="fewer rounds, shallower models, a sample of the folder")
    return parser


def main() -> int:
    """Fails if a measurement could not be taken. A missed target only shows in the table."""
    parser = _parser()
    args = parser.parse_args()
    plan = [(MEASURES[key], name) for key in args.rows for name in MEASURES[key].subjects if re.search(args.k, name)]
    if not plan:
        parser.error(f"no model of these rows matches {args.k!r}")
    effort = Effort(rounds=2 if args.quick else 7, quick=args.quick)
    isolation.quiet_and_serial()
    isolation.preload(tracing.IMPORTS)
    print(report.environment())
    print(
        f"{'Quick mode. ' if args.quick else ''}Contenders take turns without gradients; each time is the best one.\n"
    )
    print(report.table_head("Measure", "Model", "astfx", "Beside", "Result", "Target", "Met"))
    failed = False
    for measure, name in plan:
        try:
            with torch.no_grad():
                for row in measure.run(name, effort):
                    subject = f"{name}, {row.detail}" if row.detail else name
                    cells = measure.title, subject, row.astfx, row.beside, row.result, row.target, _MET[row.met]
                    print(report.table_row(cells), flush=True)
        except Exception as error:  # one broken row should not cost a long run its others
            failed = True
            print(report.table_row([measure.title, name, "", "", isolation.describe(error), "", _MET[False]]))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
