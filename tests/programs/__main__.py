"""python -m tests.programs: run many random programs, and print the failing ones after shrinking them."""

from __future__ import annotations

import argparse
import contextlib
import functools
import multiprocessing
import os
import re
import signal
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from tabulate import tabulate
from tqdm import tqdm

from tests.programs import grammar, harness
from tests.programs.generator import features_up_to, generate
from tests.programs.harness import Outcome
from tests.programs.modes import MODES
from tests.programs.shrinking import shrink_failure

_ALL_FEATURES = features_up_to(len(grammar.LEVELS))


class _OutOfTime(BaseException):
    pass


def _parser() -> argparse.ArgumentParser:
    levels = [f"  {level}: {' '.join(features)}" for level, features in enumerate(grammar.LEVELS, 1)]
    verdicts = [f"  {verdict}: {meaning}" for verdict, meaning in harness.VERDICTS.items()]
    parser = argparse.ArgumentParser(
        prog="python -m tests.programs",
        description="Hold random programs against eager. Program number k has the seed SEED + k.",
        epilog="\n".join(["features that each level adds:", *levels, "", "verdicts:", *verdicts]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--count", type=int, default=100)
    add("--seed", type=int, default=0)
    add("--level", type=int, choices=range(1, len(grammar.LEVELS) + 1), default=len(grammar.LEVELS))
    add("--without", nargs="+", default=[], choices=_ALL_FEATURES, metavar="FEATURE")
    add("--modes", nargs="+", default=list(MODES), choices=MODES, metavar="MODE", help=" ".join(MODES))
    add("--jobs", type=int, default=1, help="worker processes")
    add("--show", type=int, default=5, metavar="N", help="shrink and print this many failures (default: 5)")
    add("--no-shrink", action="store_true")
    add("--refusals", action="store_true", help="count refusals as failures, so that they are shrunk and printed")
    add("--print", action="store_true", help="print the programs instead of running them")
    add("--file", type=Path, help="run this program, such as a shrunk one, on the inputs of --seed")
    add("--timeout", type=int, default=60, metavar="SECONDS", help="for one program; shrinking gets five times this")
    return parser


@contextlib.contextmanager
def _time_limit(seconds: int) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise _OutOfTime

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def _source(options: argparse.Namespace, seed: int) -> str:
    if options.file:
        return options.file.read_text()
    return generate(seed, [name for name in features_up_to(options.level) if name not in options.without])


def _check(options: argparse.Namespace, seed: int) -> list[Outcome]:
    try:
        with _time_limit(options.timeout):
            return harness.check(_source(options, seed), seed, options.modes)
    except _OutOfTime:
        return [Outcome("any", "crash", f"no answer in {options.timeout} s")]


def _report(options: argparse.Namespace, seed: int, outcome: Outcome) -> str:
    source = _source(options, seed)
    if not options.no_shrink and outcome.mode in MODES:
        with contextlib.suppress(_OutOfTime), _time_limit(5 * options.timeout):
            source = shrink_failure(source, seed, outcome)
            (outcome,) = harness.check(source, seed, [outcome.mode])
    heading = f"==== seed {seed}, {outcome.mode}: {outcome.verdict}: {outcome.detail[:500]}"
    return "\n".join([heading, source, textwrap.indent("\n".join(outcome.trace.splitlines()[-16:]), "# ")])


def main() -> int:
    options = _parser().parse_args()
    seeds = range(options.seed, options.seed + (1 if options.file else options.count))
    if options.print:
        print("\n\n".join(f"# seed {seed}\n{_source(options, seed)}" for seed in seeds))
        return 0
    os.environ["ASTFX_CACHE_DIR"] = ""  # no program is seen twice, so caching them would only evict real entries
    torch.set_num_threads(1)
    failing = harness.FAILURES + ("refused",) * options.refusals
    tally: dict[str, Counter[str]] = defaultdict(Counter)
    reasons: dict[tuple[str, str], set[int]] = defaultdict(set)
    failed = 0
    with contextlib.ExitStack() as stack:
        each = stack.enter_context(multiprocessing.Pool(options.jobs)).imap if options.jobs > 1 else map
        results = each(functools.partial(_check, options), seeds)
        for seed, outcomes in zip(seeds, tqdm(results, total=len(seeds), unit="program", disable=None, leave=False)):
            for outcome in outcomes:
                tally[outcome.mode][outcome.verdict] += 1
            first = next(
                (each for verdict in (*failing, "refused") for each in outcomes if each.verdict == verdict), None
            )
            if first:
                reasons[first.verdict, re.sub(r"^call \d+: |tensor\(.*|\[\S+\]", "", first.detail)[:100]].add(seed)
            if first and first.verdict in failing:
                failed += 1
                if failed <= options.show:
                    tqdm.write(_report(options, seed, first))

    for (verdict, reason), found in sorted(reasons.items(), key=lambda item: (item[0][0], -len(item[1]))):
        print(f"{len(found):5} {verdict}: {reason}  (seeds {' '.join(map(str, sorted(found)[:4]))})")
    rows = [[mode, *(counts[verdict] for verdict in harness.VERDICTS)] for mode, counts in tally.items()]
    print(tabulate(rows, ["mode", *harness.VERDICTS]))
    print(f"{len(seeds) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
