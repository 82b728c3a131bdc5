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


def checked(x):
    assert x.size(0) < 9
    for row in x:
        if row.sum() > 0:
            if row.max() > 100:
                raise ValueError("too large")
            x = x + 1
    return x


@pytest.mark.parametrize("has_gradients", [False, True])
def test_checks_fail_at_run_time(has_gradients):
    with torch.set_grad_enabled(has_gradients):
        run, _ = in_onnxruntime(astfx.symbolic_trace(checked), torch.ones(3, 2), dynamic_shapes=({0: "rows"},))
    assert run(torch.ones(4, 2))[0].tolist() == [5, 5]
    for x in (torch.ones(9, 2), torch.tensor([[1.0, 1], [1, 101]])):
        with pytest.raises(Exception, match="Gather"):
            run(x)


def test_what_export_assumes_of_a_size_fails_at_run_time():
    module = astfx.symbolic_trace(lambda x: (x + 0 if x.sum() > 0 else -x).narrow(0, 2, 3))
    run, _ = in_onnxruntime(module, torch.ones(6), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert run(torch.arange(5.0)).tolist() == [2, 3, 4]
    with pytest.raises(Exception, match="Gather"):
        run(torch.ones(4))
