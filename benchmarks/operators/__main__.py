"""Traces a branch on the result of each of torch's operators, and holds the graph against eager mode.

With --onnx, exports each operator without the export's own check, and holds onnxruntime against eager mode.
The exit status is 1 if a graph is wrong, refuses its own example, or meets a bug in astfx.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections import Counter, defaultdict

import torch
from tabulate import tabulate

from benchmarks.operators.cases import SPELLINGS
from benchmarks.operators.outcomes import Outcome, Verdict
from benchmarks.operators.probes import ASPECTS
from benchmarks.operators.running import operator_names, sweep


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the operators whose names match")
    parser.add_argument("--samples", type=int, metavar="N", help="for each operator and dtype")
    parser.add_argument("--onnx", action="store_true", help="judge the export to ONNX")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes at a time")
    parser.add_argument("-v", "--verbose", action="store_true", help="list every sample, and guards and refusals too")
    options = parser.parse_args()
    if options.jobs < 1 or (options.samples is not None and options.samples < 1):
        parser.error("--samples and --jobs must be at least 1")
    try:
        torch.empty(0, device=options.device)
    except (RuntimeError, AssertionError) as error:
        parser.error(f"--device {options.device}: {error}")
    try:
        names = operator_names(options.k)
    except re.error as error:
        parser.error(f"-k is not a regular expression: {error}")
    if not names:
        parser.error(f"no operator's name matches {options.k!r}")

    outcomes = sweep(names, options.samples, options.device, options.jobs, options.onnx)
    for verdict in Verdict:
        if verdict.fails or verdict is Verdict.CRASHES or (options.verbose and verdict is not Verdict.AGREES):
            print_details(verdict, outcomes, options.verbose)
    print_counts(outcomes, options.onnx)
    if idle := sorted(set(names) - {outcome.operator for outcome in outcomes}):
        print(f"\nNo sample ran on {options.device} for: {', '.join(idle)}")
    return int(any(outcome.verdict.fails for outcome in outcomes))


def print_details(verdict: Verdict, outcomes: list[Outcome], every_sample: bool) -> None:
    groups = defaultdict(list)
    for outcome in outcomes:
        if outcome.verdict is verdict:
            groups[outcome.operator, outcome.spelling, outcome.aspect].append(outcome)
    for (operator, spelling, aspect), group in groups.items():
        listed = group if every_sample else group[:1]
        more = f" and {len(group) - len(listed)} more" if len(listed) < len(group) else ""
        for outcome in listed:
            print(f"{verdict.value}: {operator} [{spelling}] {aspect}: {outcome.sample}{more}\n    {outcome.detail}")


def print_counts(outcomes: list[Outcome], onnx: bool) -> None:
    """Each count is of aspects of calls, but the last row counts the operators that got the verdict at least once."""
    keys = sorted({outcome.aspect for outcome in outcomes}) if onnx else ASPECTS + SPELLINGS
    rows = {key: Counter(o.verdict for o in outcomes if key in (o.aspect, o.spelling)) for key in keys}
    rows["total"] = Counter(outcome.verdict for outcome in outcomes)
    rows["operators"] = Counter(verdict for verdict, _ in {(o.verdict, o.operator) for o in outcomes})
    absent = [Verdict.NOT_TRACED] if onnx else [Verdict.NOT_LOWERED, Verdict.NO_KERNEL]
    verdicts = [verdict for verdict in Verdict if verdict not in absent]
    table = [[key, *(counts[verdict] for verdict in verdicts)] for key, counts in rows.items()]
    print(f"\n{tabulate(table, headers=['', *(verdict.value for verdict in verdicts)])}")


if __name__ == "__main__":
    sys.exit(main())
