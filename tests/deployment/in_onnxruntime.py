"""Runs an exported model in onnxruntime, and compares it with eager. A test that imports this needs the extra."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import astfx

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


def runner(source):
    """A function of tensors that runs a program or a file."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    model = source.model_proto.SerializeToString() if hasattr(source, "model_proto") else source
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def run(*args):
        given = zip(session.get_inputs(), tree_leaves(args), strict=True)
        return [
            torch.from_numpy(each)
            for each in session.run(
                None, {a.name: torch.tensor(b).numpy() if type(b) is int else b.numpy() for a, b in given}
            )
        ]

    return run


@torch.no_grad()
def agrees(model, *calls, **options):
    """The first call is the example."""
    program = astfx.export_onnx(model, copy.deepcopy(calls[0]), check=False, **options)
    run = runner(program)
    for call in calls:
        wanted = [
            torch.as_tensor(each, dtype=torch.float64 if type(each) is float else None)
            for each in tree_leaves(model(*copy.deepcopy(call)))
        ]
        torch.testing.assert_close(run(*call), wanted, atol=1e-4, rtol=1e-4, equal_nan=True)
    return program
