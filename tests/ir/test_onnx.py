import pytest
import torch

import astfx
from tests.ir import test_lowering as graphs
from tests.ir.building import GATED_INPUTS, assert_agree, build, gated
from tests.passes.test_traced import Exits, Search

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


def in_onnxruntime(module, example, **options):
    """A function that runs the exported model, and the operators in that model's main graph."""
    model = torch.onnx.export(module.eval(), (example,), dynamo=True, verbose=False, **options).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])

    def run(x):
        return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])

    return run, {node.op_type for node in model.graph.node}


def test_both_arms_and_several_trip_counts():
    run, operators = in_onnxruntime(gated(), GATED_INPUTS[0])
    assert {"If", "Loop"} <= operators
    assert_agree(run, gated(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("forward", [graphs.switch, graphs.early_return, graphs.accumulating, graphs.nested])
def test_other_regions(forward):
    assert_agree(in_onnxruntime(build(forward), GATED_INPUTS[0])[0], build(forward))


@pytest.mark.parametrize("model", [Exits, Search])
def test_traced_models_with_early_exits(model):
    module = astfx.symbolic_trace(model().eval(), example_args=(GATED_INPUTS[0],))
    assert_agree(in_onnxruntime(module, GATED_INPUTS[0])[0], model().eval())


def test_a_loop_over_a_dynamic_size():
    module = build(graphs.counted)
    run, _ = in_onnxruntime(module, torch.ones(3, 2), dynamic_shapes=({0: "rows"},))
    assert_agree(run, module, [torch.rand(rows, 2) for rows in (1, 2, 5)])
