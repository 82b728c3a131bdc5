"""How fast `astfx rewrite` gets through a large folder, and how many cores it keeps busy."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from benchmarks.report import cores
from benchmarks.speed.rows import Effort, Measure, Row, duration

_BUSY_SHARE = 0.8  # starting up and the last file are serial


def _folder(library: str, effort: Effort) -> Iterator[Row]:
    models = Path(str(resources.files(library)), "models")
    folders = sorted(models.glob("[a-z]*/"))[::64] if effort.quick else [models]
    folders = [folder for folder in folders if any(folder.rglob("*.py"))]
    lines = sum(file.read_bytes().count(b"\n") for folder in folders for file in folder.rglob("*.py"))
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "astfx", "rewrite", *map(str, folders), "--output", output]
        start, used = time.perf_counter(), _children_seconds()
        done = subprocess.run(command, capture_output=True, text=True)
        elapsed, used = time.perf_counter() - start, _children_seconds() - used
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
    busy, least = used / elapsed, _BUSY_SHARE * cores()
    yield Row(duration(elapsed), "", f"{lines / elapsed:,.0f} lines a second", detail=f"{lines:,} lines")
    yield Row(f"{duration(used)} of CPU", "", f"{busy:.1f} of {cores()} cores", f"≥ {least:.1f}", busy >= least)


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


MEASURES = {"rewrite": Measure("`astfx rewrite`", ("transformers",), _folder)}
