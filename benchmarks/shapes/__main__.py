"""Notes the shape of each of torch's operators with all sizes varying, and holds it against eager at other sizes.

The exit status is 1 if a note is false.
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter

from benchmarks import isolation
from benchmarks.operators.running import operator_names
from benchmarks.shapes.judge import judge_all

_BATCH = 20


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the operators whose names match")
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="for each operator and dtype")
    parser.add_argument("--calls", type=int, default=12, metavar="N", help="for each operator, at most")
    parser.add_argument("-v", "--verbose", action="store_true", help="list the calls without a note too")
    options = parser.parse_args()
    names, counts = operator_names(options.k), Counter[str]()
    batches = [names[start : start + _BATCH] for start in range(0, len(names), _BATCH)]
    while batches:
        batch = batches.pop(0)
        try:
            outcomes = isolation.isolated(judge_all, batch, options.samples, options.calls, seconds=30 * len(batch))
        except isolation.ProcessFailed as error:  # some of torch's kernels crash on sizes that they do not expect
            outcomes = [("crashed", f"{batch[0]}: {error}")] if len(batch) == 1 else []
            batches[:0] = [[name] for name in batch] if len(batch) > 1 else []
        for verdict, detail in outcomes:
            counts[verdict] += 1
            if verdict != "true" and (verdict != "missing" or options.verbose):
                print(f"{verdict}: {detail}", flush=True)
    print(f"{len(names)} operators; calls: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return int("false" in counts)


if __name__ == "__main__":
    sys.exit(main())
