"""Runs a function in a process that has imported the libraries and done nothing else."""

from __future__ import annotations

import io
import logging
import multiprocessing
import warnings
from collections.abc import Callable, Iterable
from contextlib import redirect_stderr, redirect_stdout
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class ProcessFailed(Exception):
    """The function raised, ran out of time, or took its process down."""


def preload(modules: Iterable[str]) -> None:
    """Import these once, in the server that every process is forked from. Call it before the first `isolated`."""
    multiprocessing.get_context("forkserver").set_forkserver_preload([__name__, *modules])


def isolated(function: Callable[..., T], *args: Any, seconds: float | None = None) -> T:
    context = multiprocessing.get_context("forkserver")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(sender, function, args))
    process.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            raise ProcessFailed(f"no result within {seconds:g} s")
        failure, result = receiver.recv()
    except EOFError:
        process.join()
        raise ProcessFailed(f"the process ended with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
        receiver.close()
    if failure:
        raise ProcessFailed(failure)
    return result


def quiet_and_serial() -> None:
    """One thread makes timings comparable, and the libraries' remarks would bury the table."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)


def describe(error: BaseException, width: int = 200) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:width]


def _answer(sender: Connection, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    quiet_and_serial()
    try:
        # A torch.export that fails prints its whole partial graph.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            sender.send((None, function(*args)))
    except Exception as error:
        sender.send((describe(error), None))
