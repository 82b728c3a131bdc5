"""What `trace`, `explain`, `draw` and `export` share: their options, and getting from those to a graph."""

from __future__ import annotations

import argparse
import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import astfx
from astfx.cli import values
from astfx.cli.terminal import CommandError, one_line, painter
from astfx.errors import TraceWarning

EPILOG = """\
values:
  8, 0.5, True, None, "[1, 2]", gelu   a Python literal; a bare word is a string
  2x3, 1x16:int64, 5:float32, :bool    a tensor of this shape and dtype (--input only)
  batch:2xlength:8:int64               the same with named axes, which vary while all others are fixed
  "[3x8x8, 3x4x4]", "{ids=2x8:int64}"  a list, tuple or dict of such values
  name=VALUE                           a keyword argument

exit status: 0 on success, 1 if the model cannot be traced or fails its check, 2 after a mistake in the command"""
_REPEATED: dict[str, Any] = {"action": "append", "default": []}


def add_arguments(parser: argparse.ArgumentParser, *, checks: bool, exports: bool = False) -> None:
    """`checks` says whether the command holds the graph against eager when it has an example.

    One that `exports` has no options for tracing.
    """
    parser.add_argument(
        "target",
        metavar="TARGET",
        help="FILE.py:NAME or MODULE:NAME, naming a module class, a module, a factory or a function; it is imported",
    )
    add = parser.add_argument_group("the model").add_argument
    add("-a", "--arg", metavar="VALUE", help="an argument of the class or factory; may be repeated", **_REPEATED)
    add("-i", "--input", metavar="VALUE", help="an argument of the example call; may be repeated", **_REPEATED)
    add("--range", metavar="AXIS=MIN..MAX", help="the sizes that a named axis may have; may be repeated", **_REPEATED)
    add("--static", action="store_true", help="fix the sizes of --input even if no axis is named (default: all vary)")
    default = "eval" if exports else "as built"
    add("--mode", choices=["train", "eval"], help=f"switch the model to this mode first (default: {default})")
    add = parser.add_argument_group("tracing").add_argument
    if not exports:
        _add_tracing_options(add)
    parser.set_defaults(check=checks, exports=exports)
    if checks:
        add("--no-check", dest="check", action="store_false", help="do not run the graph beside the model on --input")
    add("--traceback", action="store_true", help="show the traceback of an error")


def _add_tracing_options(add: Callable[..., object]) -> None:
    add("--control-flow", choices=["keep", "specialize"], default="keep", help="specialize follows the example's path")
    add("--training", choices=["guard", "both"], default="guard", help="both also stages `if self.training`")
    add(
        "--library-path",
        choices=["traceable", "eager"],
        default="traceable",
        help="eager hides the tracing from libraries, which then take their fast paths",
    )
    add("--strict", action="store_true", help="refuse rather than specialize or keep a call opaque")
    add("--leaf", metavar="TARGET", help="a module class or function to keep as one call; may be repeated", **_REPEATED)
    add("--max-nodes", type=whole_number, metavar="N", help="give up when the graph grows past this")


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def apply(function: Callable[..., Any], args: argparse.Namespace) -> Any:
    """Call a function such as `symbolic_trace` on the model and with the options that the command line gives."""
    # What the model's code prints must not end up in JSON or SVG.
    with contextlib.redirect_stdout(sys.stderr), _plain_warnings():
        root, options = _prepare(args)
        try:
            return function(root, **options)
        except CommandError:
            raise
        except astfx.TraceError as error:
            raise CommandError(str(error), status=1) from error
        except Exception as error:
            raise CommandError(f"{one_line(error)} (--traceback shows more)", status=1) from error


def trace_with_shapes(root: Any, **options: Any) -> Any:
    """The graph, with the shapes of the declared sizes, or else with those of the example."""
    traced = astfx.symbolic_trace(root, **options)
    if "dynamic_shapes" not in options:
        astfx.propagate_shapes(traced, options["example_args"], options["example_kwargs"], dynamic_shapes={})
    return traced


def _prepare(args: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    import torch  # `--help` does without it

    from astfx.cli import targets

    if not args.input and args.control_flow == "specialize":
        raise CommandError("--control-flow specialize follows an example; give one with --input")
    if args.static and not args.input:
        raise CommandError("--static fixes the sizes of an example; give one with --input")
    if getattr(args, "shapes", False) and not args.input:
        raise CommandError("--shapes needs an example; give one with --input")
    torch.manual_seed(0)
    example = values.Example(args.input, args.range)
    root = targets.build(args.target, *values.parse_call(args.arg, values.constant))
    is_module = isinstance(root, torch.nn.Module)
    if args.mode and not is_module:
        raise CommandError(f"--mode needs a module, and {args.target} is a function")
    if args.mode:
        root.train(args.mode == "train")

    options = {} if args.exports else _tracing_options(args)
    if args.input:
        try:
            declared = example.dynamic_shapes(inspect.signature(root.forward if is_module else root))
        except TypeError as error:
            raise CommandError(f"--input does not fit the model's parameters: {error}") from error
        options.update(example_args=example.args, example_kwargs=example.kwargs, check=args.check)
        if example.has_named_axes or args.static:
            options["dynamic_shapes"] = declared
    return root, options


def _tracing_options(args: argparse.Namespace) -> dict[str, Any]:
    from astfx.cli import targets

    leaves = [targets.find(name) for name in args.leaf]
    options: dict[str, Any] = {
        name: getattr(args, name) for name in ("control_flow", "training", "strict", "library_path")
    }
    options["leaf_modules"] = tuple(leaf for leaf in leaves if isinstance(leaf, type))
    options["leaf_functions"] = tuple(leaf for leaf in leaves if not isinstance(leaf, type))
    if args.max_nodes is not None:
        options["max_nodes"] = args.max_nodes
    return options


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    def show(message: Warning | str, category: type[Warning], *rest: Any) -> None:
        if issubclass(category, TraceWarning):
            print(f"{painter(sys.stderr)('warning', 'warning:')} {message}", file=sys.stderr)
        else:
            usual(message, category, *rest)

    with warnings.catch_warnings():
        usual, warnings.showwarning = warnings.showwarning, show  # type: ignore[assignment]
        yield


def check_output(path: Path | None, suffixes: tuple[str, ...]) -> None:
    """Before tracing, which may take a while."""
    if path is not None and path.suffix.lower() not in suffixes:
        raise CommandError(f"{path}: the name must end in {', '.join(suffixes[:-1])} or {suffixes[-1]}")
    if path is not None and not path.parent.is_dir():
        raise CommandError(f"{path.parent}: no such folder")


def write(path: Path, data: bytes, target: str) -> None:
    """Write a command's output, but never over the file that `target` names."""
    from astfx.rewriting.files import write_atomically

    source = Path(target.rpartition(":")[0])
    if path.exists() and source.is_file() and path.samefile(source):
        raise CommandError(f"{path} is the model's own file; choose another name")
    try:
        write_atomically(path.resolve(), data)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
