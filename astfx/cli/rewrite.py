"""`astfx rewrite`: rewrite source files so that stock torch.fx can trace them. It never imports them, or torch."""

from __future__ import annotations

import argparse
import difflib
import functools
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from astfx.cli.terminal import CommandError, wants_colour
from astfx.rewriting.errors import BrokenRewrite
from astfx.rewriting.files import decode, write_atomically
from astfx.rewriting.source_to_source import rewrite_text

if TYPE_CHECKING:
    from tqdm import tqdm

_EXAMPLES = """\
examples:
  astfx rewrite model.py                       print the rewritten file
  astfx rewrite model.py --only Block.forward  rewrite one method
  astfx rewrite models/ -o traceable/          write the rewritten Python files to another folder
  astfx rewrite models/ --in-place             replace the files
  astfx rewrite models/ --check                exit with 1 if any file would change

exit status: 0 on success, 1 if --check found a file to change, 2 after a mistake or a bad file"""
_FEWEST_FILES_FOR_A_WORKER = 4  # it has to earn its import of libcst
_DIFF_COLOURS = {b"+": b"\x1b[32m", b"-": b"\x1b[31m", b"@": b"\x1b[36m"}


class _Job(NamedTuple):
    source: Path
    target: Path | None  # where to write the result, if anywhere


class _Outcome(NamedTuple):
    before: bytes = b""
    after: bytes = b""
    matched: frozenset[str] = frozenset()
    messages: tuple[str, ...] = ()
    failed: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Rewrite Python files so that stock torch.fx can trace them, control flow included."
    parser.epilog = _EXAMPLES
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="Python files, or folders to search")
    destination = parser.add_mutually_exclusive_group()
    destination.add_argument("-o", "--output", metavar="PATH", help="write to this file or folder")
    destination.add_argument("-i", "--in-place", action="store_true", help="replace the files that change")
    parser.add_argument("--diff", action="store_true", help="print the changes instead of the result")
    destination.add_argument("--check", action="store_true", help="write nothing, and name the files that would change")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="NAME",
        help="rewrite only this class, function or Class.method; takes shell patterns and may be repeated",
    )
    parser.add_argument("-j", "--jobs", type=_positive, metavar="N", help="worker processes (default: all cores)")


def run(args: argparse.Namespace) -> int:
    try:
        jobs = _plan(args)
    except OSError as error:
        raise CommandError(str(error)) from error
    changed = failed = 0
    unmatched = set(args.only)
    with _progress(len(jobs)) as progress:
        for job, outcome in zip(jobs, _outcomes(jobs, args.only, args.jobs or _cores())):
            with progress.external_write_mode():
                _show(job, outcome, args, among_several=len(jobs) > 1)
            progress.update()
            changed += outcome.before != outcome.after
            failed += outcome.failed
            unmatched -= outcome.matched
    for pattern in sorted(unmatched):
        print(f"astfx rewrite: no function or class is named {pattern!r}", file=sys.stderr)
    if args.check or args.in_place or args.output:
        summary = f"{changed} {'to rewrite' if args.check else 'rewritten'}, {len(jobs) - changed - failed} unchanged"
        print(summary + (f", {failed} failed" if failed else ""), file=sys.stderr)
    return 2 if failed or unmatched else int(args.check and changed > 0)


def _plan(args: argparse.Namespace) -> list[_Job]:
    output = None if args.output is None else Path(args.output)
    # A `Path` forgets the final slash that asks for a folder.
    to_folder = output is not None and (output.is_dir() or args.output.endswith(("/", os.sep)))
    jobs: dict[Path, _Job] = {}
    for path in args.paths:
        if not path.exists():
            raise CommandError(f"{path}: no such file or folder")
        if path.suffix == ".ipynb":  # its JSON can pass for a Python expression
            raise CommandError(f"{path}: a notebook is not Python source; call astfx.rewrite() in the notebook")
        sources = list(_python_files(path, skip=output)) if path.is_dir() else [path]
        if not sources:
            raise CommandError(f"{path}: no Python files in this folder")
        for source in sources:
            target = source if args.in_place else None
            if output is not None:
                target = _target(source, path, output, to_folder, among_several=len(args.paths) > 1)
            jobs.setdefault(source.resolve() if target is None else target.resolve(), _Job(source, target))
            if target is not None and not jobs[target.resolve()].source.samefile(source):
                raise CommandError(f"{jobs[target.resolve()].source} and {source} would both be written to {target}")
    return list(jobs.values())


def _target(source: Path, given: Path, output: Path, to_folder: bool, among_several: bool) -> Path:
    if not (to_folder or given.is_dir() or among_several):
        return output
    if output.is_file():
        raise CommandError(f"{output} is a file, but there is a folder or several files to write")
    if not given.is_dir():
        return output / source.name
    return output / (given.resolve().name if among_several else "") / source.relative_to(given)


def _python_files(root: Path, skip: Path | None) -> Iterator[Path]:
    """Passes over hidden folders, virtual environments and the output folder."""
    for path in sorted(root.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            if path.suffix == ".py":
                yield path
        elif not (path.is_symlink() or (path / "pyvenv.cfg").exists() or (skip and path.resolve() == skip.resolve())):
            yield from _python_files(path, skip)


def _outcomes(jobs: list[_Job], patterns: Sequence[str], workers: int) -> Iterable[_Outcome]:
    process = functools.partial(_process, patterns=patterns)
    workers = min(workers, len(jobs) // _FEWEST_FILES_FOR_A_WORKER)
    if workers < 2:
        yield from map(process, jobs)
        return
    from concurrent.futures import ProcessPoolExecutor

    pool = ProcessPoolExecutor(workers)
    try:
        yield from pool.map(process, jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def _process(job: _Job, patterns: Sequence[str]) -> _Outcome:
    try:
        before = job.source.read_bytes()
        text, encoding = decode(before)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the compiler's remarks on the user's code are not this command's business
            result = rewrite_text(text, patterns)
        after = before if result.text == text else result.text.encode(encoding)
        if job.target is not None and (after != before or job.target != job.source):
            job.target.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(job.target.resolve(), after)
    except SyntaxError as error:
        return _Outcome(messages=(f"{job.source}:{error.lineno or 1}: error: {error.msg}",), failed=True)
    except BrokenRewrite as error:
        return _Outcome(messages=(f"{job.source}: error: {error}",), failed=True)
    except OSError as error:
        action = "read" if error.filename == str(job.source) else f"write {job.target}"
        return _Outcome(messages=(f"{job.source}: error: cannot {action}: {error.strerror}",), failed=True)
    messages = tuple(f"{job.source}:{skipped.line}: warning: {skipped}" for skipped in result.skipped)
    return _Outcome(before, after, frozenset(result.matched), messages)


def _show(job: _Job, outcome: _Outcome, args: argparse.Namespace, among_several: bool) -> None:
    for message in outcome.messages:
        print(message, file=sys.stderr)
    name = os.fsencode(job.source)
    if args.diff:
        output = b"".join(_diff(name, outcome.before, outcome.after))
    elif args.check:
        output = name + b"\n" if outcome.before != outcome.after else b""
    elif job.target is not None or outcome.failed:
        output = b""
    else:
        output = b"# ==> %s <==\n%s\n" % (name, outcome.after) if among_several else outcome.after
    # As bytes, so that redirecting the output keeps the file's encoding and line ends.
    sys.stdout.flush()
    sys.stdout.buffer.write(output)
    sys.stdout.buffer.flush()


def _diff(name: bytes, before: bytes, after: bytes) -> Iterator[bytes]:
    coloured = wants_colour(sys.stdout)
    for line in difflib.diff_bytes(difflib.unified_diff, before.splitlines(True), after.splitlines(True), name, name):
        if not line.endswith((b"\n", b"\r")):
            line += b"\n\\ No newline at end of file\n"
        colour = _DIFF_COLOURS.get(line[:1]) if coloured else None
        yield colour + line + b"\x1b[0m" if colour else line


def _progress(total: int) -> tqdm:
    from tqdm import tqdm

    return tqdm(total=total, unit="file", leave=False, disable=total < 2 or not sys.stderr.isatty())


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)
