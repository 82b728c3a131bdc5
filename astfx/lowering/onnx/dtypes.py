"""Finds ints and bools that a translation hands to an ONNX operator which is not defined for them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx
import onnx_ir as ir

from astfx.torch_private import translation


class _Parameter(NamedTuple):
    variable: str
    """Parameters with one variable, such as "T", have one type."""
    types: str


def rejected_dtype(nodes: Iterable[ir.Node]) -> ir.DataType | None:
    """Floats are left to the runtime, since each later opset takes more kinds of them."""
    inferred: dict[ir.Value, ir.DataType | None] = {}
    for node in (each for each in nodes if not each.domain):
        inputs, outputs = _signature(node.op_type, node.version or translation.BASE_OPSET)
        bound = {}
        for value, parameter in _paired(node.inputs, inputs):
            if (dtype := value.dtype or inferred.get(value)) and not dtype.is_floating_point():
                if f"tensor({dtype.name.lower()})" not in parameter.types:
                    return dtype
                bound[parameter.variable] = dtype
        inferred |= {value: bound.get(parameter.variable) for value, parameter in _paired(node.outputs, outputs)}
    return None


def _paired(values: Sequence[ir.Value | None], parameters: list[_Parameter]) -> Iterator[tuple[ir.Value, _Parameter]]:
    """The last parameter takes all the values that are left."""
    return ((each, parameters[min(at, len(parameters) - 1)]) for at, each in enumerate(values) if each is not None)


@functools.cache
def _signature(op_type: str, version: int) -> list[list[_Parameter]]:
    schema = onnx.defs.get_schema(op_type, version)
    return [
        [_Parameter(each.type_str, " ".join(each.types)) for each in side] for side in (schema.inputs, schema.outputs)
    ]
