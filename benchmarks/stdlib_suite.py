"""Runs CPython's own tests on rewritten copies of pure-Python standard library modules.

    python benchmarks/stdlib_suite.py [--stored] [MODULE ...]

Each module is tested twice, in fresh processes: as it is, and with its functions rewritten. Only a test that passes in
the first run and fails in the second counts against the rewriter. The interpreter needs its `test` package.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import importlib.util
import io
import json
import os
import subprocess
import sys
import tempfile
import unittest
import warnings
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

MODULES = (
    "argparse base64 calendar configparser contextlib copy difflib fnmatch fractions getopt graphlib ipaddress "
    "optparse plistlib pprint reprlib shlex string textwrap"
).split()
# The tests of the language itself are their own subject: the test functions are rewritten.
MODULES += [
    f"test.test_{name}"
    for name in "augassign class compare contains decorators dictcomps exception_variations fstring generators grammar "
    "iter keywordonlyarg named_expressions patma positional_only_arg raise scope super with yield_from".split()
]
# These count a traceback's frames or `sys.settrace`'s line events, and rewritten code has more of both.
INTROSPECTIVE = ("TestExitStack.test_exit_exception_traceback", "TestTracebackType.test_attrs", "patma.TestTracing.")


def rewrite_in_memory(module: ModuleType) -> tuple[int, list[str]]:
    """Put both stages' code into the module's existing function objects, so that every reference to them sees it."""
    from astfx.rewriting import NotRewritable, rewritten

    warnings.filterwarnings("ignore", "Assigning a code object")  # a generator's forwarding code is no generator
    count, refused = 0, []
    for function in gc.get_objects():
        if type(function) is FunctionType and function.__globals__ is vars(module):
            try:
                function.__code__ = _forwarding_code(function, rewritten(function))
                count += 1
            except NotRewritable as error:
                if not error.no_source and "async" not in str(error):
                    refused.append(f"{function.__qualname__}: {error}")
    return count, refused


def _forwarding_code(function: FunctionType, replacement: FunctionType) -> Any:
    """Code that calls `replacement`. A function's closure cannot be replaced, and the rewritten one is longer."""
    cells = ", ".join(f"cell{index}" for index in range(len(function.__code__.co_freevars)))
    source = f"lambda {cells}: lambda *args, **kwargs: [...][0](*args, **kwargs) if args is not None else [{cells}]"
    outer = eval(source).__code__
    code = next(constant for constant in outer.co_consts if isinstance(constant, type(outer)))
    return code.replace(co_consts=tuple(replacement if constant is ... else constant for constant in code.co_consts))


def import_stored(name: str, folder: str) -> tuple[int, list[str]]:
    """Import the module from the file that `astfx rewrite` would write."""
    from astfx.rewriting.source_to_source import rewrite_text

    result = rewrite_text(Path(importlib.import_module(name).__file__ or "").read_text(encoding="utf-8"), ["*"])
    path = Path(folder, "stored.py")
    path.write_text(result.text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return result.text.count("@_fx.traceable"), [str(skipped) for skipped in result.skipped]


def run_tests(name: str, mode: str) -> dict[str, Any]:
    count, refused = 0, []
    if mode == "memory":
        count, refused = rewrite_in_memory(importlib.import_module(name))
    elif mode == "stored":
        count, refused = import_stored(name, os.getcwd())
    tests = importlib.import_module(name if name.startswith("test.") else f"test.test_{name}")
    result = unittest.TextTestRunner(io.StringIO()).run(unittest.defaultTestLoader.loadTestsFromModule(tests))
    failed = {getattr(test, "test_case", test).id(): trace for test, trace in result.failures + result.errors}
    return {"functions": count, "refused": refused, "tests": result.testsRun - len(result.skipped), "failed": failed}


def in_fresh_process(name: str, mode: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, os.path.abspath(__file__), "--worker", mode, name]
        environment = {**os.environ, "ASTFX_CACHE_DIR": ""}
        subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
        report: dict[str, Any] = json.loads(Path(folder, "report.json").read_text())
        return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modules", nargs="*", default=MODULES, metavar="MODULE")
    parser.add_argument("--stored", action="store_true", help="test the output of `astfx rewrite`")
    parser.add_argument("-v", "--verbose", action="store_true", help="print each refusal, and each failure's traceback")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        path = Path("report.json").resolve()
        path.write_text(json.dumps(run_tests(args.modules[0], args.worker)))
        return 0

    totals = [0, 0, 0, 0, 0]
    row = "{:32}{:>10}{:>9}{:>7}{:>15}{:>14}".format
    print(row("module", "functions", "refused", "tests", "introspective", "new failures"))
    for name in args.modules:
        known = in_fresh_process(name, "original")["failed"]
        report = in_fresh_process(name, "stored" if args.stored else "memory")
        new = {test: trace for test, trace in report["failed"].items() if test not in known}
        excused = [new.pop(test) for test in list(new) if any(part in test for part in INTROSPECTIVE)]
        counts = report["functions"], len(report["refused"]), report["tests"], len(excused), len(new)
        totals = [total + count for total, count in zip(totals, counts)]
        print(row(name, *counts), flush=True)
        for refusal in report["refused"] if args.verbose else ():
            print(f"    {refusal}")
        for test, trace in new.items():
            print(f"    {test}\n{trace}" if args.verbose else f"    {test}")
    print(row("total", *totals))
    return int(totals[-1] > 0)


if __name__ == "__main__":
    sys.exit(main())
