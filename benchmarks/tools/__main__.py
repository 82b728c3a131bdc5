"""Prints the table of docs/tools.md. Tools that are not installed are skipped."""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
from importlib import metadata

import torch

import astfx
from benchmarks.isolation import describe, quiet_and_serial
from benchmarks.report import table_head, table_row
from benchmarks.tools.jobs import JOBS, Job


def outcome(job: Job) -> str:
    torch.manual_seed(0)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return job.run()
    except astfx.TraceError:
        return "refused with a `TraceError`"
    except Exception as error:
        return f"**fails**: {describe(error, 120)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tools", description=__doc__)
    parser.add_argument("-k", default="", help="only the tools whose name has this text")
    wanted = parser.parse_args().k
    quiet_and_serial()
    print(table_head("Tool", "Version", "Model", "Route", "Result"))
    for job in JOBS:
        if wanted.lower() not in job.tool.lower():
            continue
        try:
            version = f"{job.package} {metadata.version(job.package).partition('+')[0]}"
        except metadata.PackageNotFoundError:
            print(f"skipped {job.tool}: {job.package} is not installed", file=sys.stderr)
            continue
        print(table_row([job.tool, version, job.model, job.route, outcome(job)]), flush=True)


if __name__ == "__main__":
    main()
