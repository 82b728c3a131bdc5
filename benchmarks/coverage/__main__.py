"""Traces each model of a list once, calls the graph with other sizes and masks, and compares with eager."""

from __future__ import annotations

import argparse
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from tqdm import tqdm

from benchmarks import isolation, report
from benchmarks.coverage.judging import VERDICTS, Verdict, judge, verify
from benchmarks.tracers import TRACERS

Results = dict[str, dict[str, Verdict]]  # by tracer, then by model

# Imported once rather than in every process.
_IMPORTS = {
    "astfx": "astfx.api",
    "torch.export": "torch.export._trace",
    "astfx.export": "astfx.deployment.program",
    "torch.onnx": "onnxscript.optimizer",
    "astfx.export_onnx": "astfx.deployment.onnx_program",
    "torchvision": "torchvision",
    "timm": "timm",
    "transformers": "transformers.models.bert.modeling_bert",
    "diffusers": "diffusers.models.unets",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the models whose name matches")
    parser.add_argument("--tracers", nargs="+", choices=TRACERS, default=list(TRACERS), help="only these")
    parser.add_argument("--seconds", type=float, default=180, help="limit for one model and tracer (default: 180)")
    parser.add_argument("--verify", action="store_true", help="also report what astfx.verify says of astfx's graphs")
    return parser


def _library(entry: str) -> str:
    return entry.partition("/")[0]


def _judge_all(entries: list[str], tracers: list[str], seconds: float) -> Results:
    needed = [*tracers, *dict.fromkeys(map(_library, entries))]
    isolation.preload([judge.__module__, *(_IMPORTS[name] for name in needed if name in _IMPORTS)])
    results: Results = {tracer: {} for tracer in tracers}
    with tqdm(list(product(entries, tracers)), unit="trace", leave=False, disable=None) as progress:
        for entry, tracer in progress:
            progress.set_postfix_str(f"{entry}, {tracer}")
            try:
                results[tracer][entry] = isolation.isolated(judge, entry, tracer, seconds=seconds)
            except isolation.ProcessFailed as error:
                results[tracer][entry] = Verdict("unjudged", str(error))
    return results


def _summary(entries: list[str], results: Results) -> Iterator[str]:
    yield report.table_head("", "Models", *results)
    for library, total in Counter(map(_library, entries)).items():
        members = [entry for entry in entries if _library(entry) == library]
        whole = (sum(verdicts[entry].kind == "whole" for entry in members) for verdicts in results.values())
        yield report.table_row([f"whole, {library}", total, *whole])
    counts = [Counter(verdict.kind for verdict in verdicts.values()) for verdicts in results.values()]
    yield report.table_row(["**whole**", len(entries), *(f"**{count['whole']}**" for count in counts)])
    for kind in list(VERDICTS)[1:]:
        yield report.table_row([kind, "", *(count[kind] for count in counts)])
    yield ""
    yield from (f"- {kind}: {meaning}" for kind, meaning in VERDICTS.items())


def _failures(results: Results) -> Iterator[str]:
    for tracer, verdicts in results.items():
        if failed := [(entry, *verdict) for entry, verdict in verdicts.items() if verdict.kind != "whole"]:
            yield f"\nNot whole with {tracer}:\n"
            yield report.table_head("Model", "Verdict", "Reason")
            yield from map(report.table_row, failed)


def _verifications(entries: list[str], seconds: float) -> Iterator[str]:
    yield "\n" + report.table_head("Model", "astfx.verify", "Warnings while tracing")
    for entry in entries:
        try:
            yield report.table_row([entry, *isolation.isolated(verify, entry, seconds=seconds)])
        except isolation.ProcessFailed as error:
            yield report.table_row([entry, f"not run: {error}", ""])


def main() -> int:
    """Fails if astfx is wrong on any model."""
    parser = _parser()
    args = parser.parse_args()
    listed = Path(__file__).with_name("models.txt").read_text().split()
    entries = [entry for entry in listed if re.search(args.k, entry)]
    if not entries:
        parser.error(f"no model matches {args.k!r}")
    if skipped := [entry for entry in entries if find_spec(_library(entry)) is None]:
        print(f"Skipped, because the package is not installed: {', '.join(skipped)}.\n")
        entries = [entry for entry in entries if entry not in skipped]
    start = time.perf_counter()
    results = _judge_all(entries, args.tracers, args.seconds)
    print(f"{report.environment(*map(_library, entries))}\nThe run took {time.perf_counter() - start:.0f} s.\n")
    print(*_summary(entries, results), *_failures(results), sep="\n")
    if args.verify:
        print(*_verifications(entries, args.seconds), sep="\n")
    ours = (verdicts.values() for tracer, verdicts in results.items() if tracer.startswith("astfx"))
    return int(any(verdict.kind == "wrong" for verdicts in ours for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
