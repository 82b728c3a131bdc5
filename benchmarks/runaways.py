"""Traces programs that never end, with the default options, under a cap on time and memory.

Run it as `python -m benchmarks.runaways`, on Linux. It exits with 1 if a trace hits a cap.
"""

from __future__ import annotations

import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import astfx
from benchmarks import isolation, report

SECONDS, GIGABYTES = 60, 1


def recursion_on_a_value(x):
    return recursion_on_a_value(x / 2) if x.max() > 1 else x


def recursion_in_two_places(x):
    return recursion_in_two_places(x / 2) + recursion_in_two_places(x / 3) if x.max() > 1 else x


def endless_recursion(x):
    return endless_recursion(x + 1)


def endless_loop_of_operations(x):
    while True:
        x = x + 1


def endless_loop_of_branches(x):
    while True:
        x = x + 1 if x.sum() > 0 else -x


def endless_plain_loop(x):
    count = 0
    while count >= 0:
        count += 1
    return x


def list_that_feeds_its_loop(x):
    rows = [x]
    for row in rows:
        rows.append(row)
    return x


def endless_generator(x):
    def ones():
        while True:
            yield 1

    return x * sum(ones())


PROGRAMS = [
    recursion_on_a_value,
    recursion_in_two_places,
    endless_recursion,
    endless_loop_of_operations,
    endless_loop_of_branches,
    endless_plain_loop,
    list_that_feeds_its_loop,
    endless_generator,
]


def _capped_trace(program: Callable[..., Any]) -> tuple[str, float, float]:
    astfx.symbolic_trace(lambda x: x if x else -x)  # so that imports are not counted
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + GIGABYTES * 10**9, resource.RLIM_INFINITY))
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    try:
        outcome = f"a graph of {len(astfx.symbolic_trace(program).graph.nodes)} nodes"
    except astfx.TraceError as error:
        outcome = error.reason
    return outcome, time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3


def main() -> int:
    isolation.preload(["astfx.api"])
    print(report.table_head("Program", "Outcome", "CPU time", "Memory"))
    failed = False
    for program in PROGRAMS:
        try:
            outcome, seconds, megabytes = isolation.isolated(_capped_trace, program, seconds=SECONDS)
            cells = [outcome, f"{seconds:.1f} s", f"{megabytes:.0f} MB"]
        except isolation.ProcessFailed as error:
            cells, failed = [f"**{error}**", "", ""], True
        print(report.table_row([program.__name__.replace("_", " "), *cells]), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
