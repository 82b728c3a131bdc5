"""Markdown for the benchmarks' results."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path


def table_row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def table_head(*titles: str) -> str:
    return table_row(titles) + "\n" + table_row("---" for _ in titles)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def environment(*others: str) -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in dict.fromkeys(
        ["astfx", "torch", "libcst", "torchvision", "timm", "transformers", "diffusers", *others]
    ):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{_processor()}, {cores()} cores (torch uses one), {platform.system()}.\n{', '.join(versions)}."


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
