"""`astfx export`: a model as an ONNX file or as a saved `ExportedProgram`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

import astfx
from astfx.cli import model
from astfx.cli.terminal import CommandError

_EXAMPLES = """\
examples:
  astfx export model.py:Net --input 2x8 -o net.onnx
  astfx export model.py:Decoder --input ids=batch:1xlength:8:int64 --max-rounds 64 -o decoder.pt2

"""
_ONLY_FOR = {"state": ".onnx", "opset": ".onnx", "external_data": ".onnx", "max_rounds": ".pt2"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Export a model, with its branches and loops, for inference. The file is written only if it passes its check."
    )
    parser.epilog = _EXAMPLES + model.EPILOG
    model.add_arguments(parser, checks=True, exports=True)
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", type=Path, metavar="FILE", required=True, help="a .onnx or .pt2 file")
    add("--state", choices=["reset", "io"], help="io makes the model's state further inputs and outputs (.onnx)")
    add("--opset", type=model.whole_number, metavar="N", help="the version of the operator set (.onnx)")
    add("--external-data", action="store_true", default=None, help="put the weights into FILE.data (.onnx)")
    add("--max-rounds", type=model.whole_number, metavar="N", help="the bound of a growing loop that has none (.pt2)")


def run(args: argparse.Namespace) -> int:
    model.check_output(args.output, (".onnx", ".pt2"))
    for option, suffix in _ONLY_FOR.items():
        if getattr(args, option) is not None and args.output.suffix.lower() != suffix:
            raise CommandError(f"--{option.replace('_', '-')} is only for {suffix} files")
    if not args.input:
        raise CommandError("an export needs an example call; give one with --input")
    from astfx.deployment import files, onnx  # these import torch, which `--help` does without

    try:
        files.destination(args.output)
        if args.output.suffix.lower() == ".onnx":
            onnx.require_packages(args.check)
    except (OSError, ImportError) as error:
        raise CommandError(str(error)) from error
    print(model.apply(functools.partial(_export, args), args))
    return 0


def _export(args: argparse.Namespace, root: Any, example_args: Any, example_kwargs: Any, **options: Any) -> str:
    """Write the file, and give what to tell the user."""
    import torch

    from astfx.deployment import files
    from astfx.ir.regions import LoweringError

    if isinstance(root, torch.nn.Module) and args.mode is None:
        root.eval()
    try:
        with _progress(args.output):
            if args.output.suffix.lower() == ".pt2":
                program = astfx.export(root, example_args, example_kwargs, max_rounds=args.max_rounds, **options)
                with files.replacing(args.output) as scratch, scratch.open("wb") as file:
                    torch.export.save(program, file)
                return f"wrote {args.output}"
            options.update(
                state=args.state or "reset", opset_version=args.opset, external_data=bool(args.external_data)
            )
            graph = astfx.export_onnx(root, example_args, example_kwargs, args.output, **options).model.graph
    except LoweringError as error:
        raise CommandError(str(error), status=1) from error
    sides = {"input": graph.inputs, "output": graph.outputs}
    rows = [f"  {side:6} {each.name}: {str(each.dtype).lower()}{each.shape}" for side in sides for each in sides[side]]
    return "\n".join([f"wrote {args.output}", *rows])


class _Stages(logging.Handler):
    def __init__(self, line: tqdm[Any]) -> None:
        super().__init__(logging.INFO)
        self._line = line

    def emit(self, record: logging.LogRecord) -> None:
        self._line.set_postfix_str(record.getMessage())


@contextlib.contextmanager
def _progress(output: Path) -> Iterator[None]:
    """On a terminal, one line names the stage that the export has reached."""
    logger = logging.getLogger("astfx.deployment")
    form = "{desc}{postfix} [{elapsed}]"
    with tqdm(desc=f"exporting {output.name}", bar_format=form, file=sys.stderr, leave=False, disable=None) as line:
        handler, level = _Stages(line), logger.level
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
