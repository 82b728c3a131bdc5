"""python -m tests.programs: run many random programs, and print the failing ones after shrinking them."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import json
import multiprocessing
import os
import re
import signal
import sys
import textwrap
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from tabulate import tabulate
from tqdm import tqdm

from tests.programs import grammar, harness
from tests.programs.exports import TARGETS
from tests.programs.generator import features_up_to, generate
from tests.programs.harness import Outcome
from tests.programs.modes import MODES
from tests.programs.shrinking import shrink_failure

_ALL_FEATURES = features_up_to(len(grammar.LEVELS))
_ALL_MODES = [*MODES, *TARGETS]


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
    add("--only", type=int, nargs="+", metavar="SEED", help="run these seeds")
    add("--level", type=int, choices=range(1, len(grammar.LEVELS) + 1), default=len(grammar.LEVELS))
    add("--without", nargs="+", default=[], choices=_ALL_FEATURES, metavar="FEATURE")
    add("--modes", nargs="+", default=list(MODES), choices=_ALL_MODES, metavar="MODE", help=" ".join(_ALL_MODES))
    add("--jobs", type=int, default=1, help="worker processes")
    add("--log", type=Path, help="add each outcome to this file as it comes, and go on from where it ends")
    add("--show", type=int, default=5, metavar="N", help="shrink and print this many failures (default: 5)")
    add("--no-shrink", action="store_true")
    add("--refusals", action="store_true", help="count refusals as failures, so that they are shrunk and printed")
    add("--print", action="store_true", help="print the programs instead of running them")
    add("--file", type=Path, help="run this program, such as a shrunk one, on the inputs of --seed")
    add("--timeout", type=int, default=60, metavar="SECONDS", help="of CPU time; shrinking gets five times it")
    return parser


@contextlib.contextmanager
def _time_limit(seconds: int) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise _OutOfTime

    signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _source(options: argparse.Namespace, seed: int) -> str:
    if options.file:
        return options.file.read_text()
    return generate(seed, [name for name in features_up_to(options.level) if name not in options.without])


def _check(options: argparse.Namespace, seed: int) -> tuple[int, list[Outcome], float]:
    start = time.process_time()
    try:
        with _time_limit(options.timeout):
            outcomes = harness.check(_source(options, seed), seed, options.modes)
    except _OutOfTime:
        outcomes = [Outcome("any", "crash", f"no answer in {options.timeout} s")]
    return seed, outcomes, time.process_time() - start


def _report(options: argparse.Namespace, seed: int, outcome: Outcome) -> str:
    source = _source(options, seed)
    if not options.no_shrink and outcome.mode in _ALL_MODES:
        with contextlib.suppress(_OutOfTime), _time_limit(5 * options.timeout):
            source = shrink_failure(source, seed, outcome)
            (outcome,) = harness.check(source, seed, [outcome.mode])
    heading = f"==== seed {seed}, {outcome.mode}: {outcome.verdict}: {outcome.detail[:500]}"
    return "\n".join([heading, source, textwrap.indent("\n".join(outcome.trace.splitlines()[-16:]), "# ")])


def _logged(path: Path | None) -> dict[int, list[Outcome]]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {entry["seed"]: [Outcome(*each) for each in entry["outcomes"]] for entry in map(json.loads, lines)}


def _run(options: argparse.Namespace, seeds: Sequence[int]) -> Iterator[tuple[int, list[Outcome]]]:
    """Each seed with its outcomes. Those that the log has already are not run again."""
    known = _logged(options.log)
    yield from ((seed, known[seed]) for seed in seeds if seed in known)
    with contextlib.ExitStack() as stack:
        each = stack.enter_context(multiprocessing.Pool(options.jobs)).imap_unordered if options.jobs > 1 else map
        log = options.log and stack.enter_context(options.log.open("a"))
        for seed, outcomes, seconds in each(functools.partial(_check, options), sorted(set(seeds) - set(known))):
            if log:
                entry = {"seed": seed, "seconds": round(seconds, 2), "outcomes": [each[:3] for each in outcomes]}
                print(json.dumps(entry), file=log, flush=True)
            yield seed, outcomes


def _worst(outcomes: list[Outcome]) -> Outcome | None:
    return next(
        (each for verdict in (*harness.FAILURES, "refused") for each in outcomes if each.verdict == verdict), None
    )


def _summarize(results: dict[int, list[Outcome]]) -> None:
    tally: dict[str, Counter[str]] = defaultdict(Counter)
    reasons: dict[tuple[str, str], list[int]] = defaultdict(list)
    for seed, outcomes in sorted(results.items()):
        for outcome in outcomes:
            tally[outcome.mode][outcome.verdict] += 1
        if worst := _worst(outcomes):
            reasons[worst.verdict, re.sub(r"^call \d+: |tensor\(.*|\[\S+\]", "", worst.detail)[:100]].append(seed)
    for (verdict, reason), found in sorted(reasons.items(), key=lambda item: (item[0][0], -len(item[1]))):
        print(f"{len(found):5} {verdict}: {reason}  (seeds {' '.join(map(str, found[:4]))})")
    rows = [[mode, *(counts[verdict] for verdict in harness.VERDICTS)] for mode, counts in tally.items()]
    print(tabulate(rows, ["mode", *harness.VERDICTS]))


def main() -> int:
    options = _parser().parse_args()
    seeds = options.only or range(options.seed, options.seed + (1 if options.file else options.count))
    if options.print:
        print("\n\n".join(f"# seed {seed}\n{_source(options, seed)}" for seed in seeds))
        return 0
    os.environ["ASTFX_CACHE_DIR"] = ""  # no program is seen twice, so caching them would only evict real entries
    torch.set_num_threads(1)
    gc.freeze()  # a tenth of the time would go to collections that look through torch
    failing = harness.FAILURES + ("refused",) * options.refusals
    results, failed = {}, 0
    for seed, outcomes in tqdm(_run(options, seeds), total=len(seeds), unit="program", disable=None, leave=False):
        results[seed] = outcomes
        if (worst := _worst(outcomes)) and worst.verdict in failing:
            failed += 1
            if failed <= options.show:
                tqdm.write(_report(options, seed, worst))
    _summarize(results)
    print(f"{len(seeds) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
