"""The `astfx` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from astfx.cli.terminal import CommandError, painter

_COMMANDS = {
    "trace": "print or save the graph of a model",
    "explain": "show what became of each line of a model, and why",
    "draw": "draw the graph of a model as SVG, PNG or DOT",
    "export": "write a model as an ONNX file or as an exported program",
    "rewrite": "rewrite source files so that stock torch.fx can trace them",
}
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports them: 128 plus the number of the signal
_EXAMPLES = """\
examples:
  astfx trace model.py:Net
  astfx explain model.py:Net --input 2x8
  astfx draw torchvision.models:resnet18 --depth 1 -o resnet.svg
  astfx export model.py:Net --input 2x8 -o net.onnx
  astfx rewrite models/ --diff

`astfx COMMAND --help` has the options of each."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # slow to import

        print(f"astfx {version('astfx')}")
        parser.exit()


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    description = "Turn PyTorch models into torch.fx graphs by rewriting their source."
    parser = _Parser(prog="astfx", description=description, epilog=_EXAMPLES, formatter_class=raw)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, formatter_class=raw)
        if name == chosen:  # no command pays for another's imports
            module = importlib.import_module(f"astfx.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and give its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    args = _parser(next((word for word in argv if not word.startswith("-")), None)).parse_args(argv)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except CommandError as error:
        if getattr(args, "traceback", False):
            raise
        print(f"{painter(sys.stderr)('error', f'astfx {args.command}:')} {error}", file=sys.stderr)
        return error.status
    except BrokenPipeError:  # as in `astfx trace ... | head`; Python would report it again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        return _INTERRUPTED
