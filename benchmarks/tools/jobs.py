"""One function for each job. It checks its result against the model, on another input than the example."""

from __future__ import annotations

import copy
import functools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.testing import assert_close

import astfx
from astfx.ir.regions import all_graphs
from benchmarks.tools import models
from benchmarks.tools.models import Subject


class Job(NamedTuple):
    tool: str
    package: str
    model: str
    route: str
    run: Callable[[], str]


def _first(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def _traced(subject: Subject, **options: Any) -> fx.GraphModule:
    return astfx.symbolic_trace(subject.model, example_args=(subject.example,), **options)


def _agrees(module: Callable[..., Any], subject: Subject) -> str:
    assert_close(_first(module(subject.other)), _first(subject.model(subject.other)))
    return "equal to eager"


def _near(module: Callable[..., Any], subject: Subject) -> str:
    found, wanted = _first(module(subject.other)), _first(subject.model(subject.other))
    error = float((found - wanted).norm() / wanted.norm())
    assert error < 0.1, f"the relative error is {error:.0%}"
    return f"{error:.2%} from eager"


def _linears(module: nn.Module) -> int:
    return sum(type(layer) is nn.Linear for layer in module.modules())


def _calls(module: fx.GraphModule) -> int:
    return sum(node.op.startswith("call") for part in all_graphs(module) for node in part.graph.nodes)


def features(subject: Subject, extractor_of: Callable[[nn.Module, list[str]], nn.Module]) -> str:
    names, wanted = subject.blocks(), {}
    with astfx.fallback((subject.example,)):
        extractor = extractor_of(subject.model, names)
    found = extractor(subject.other)
    for name in names:
        subject.model.get_submodule(name).register_forward_hook(
            lambda _, args, result, name=name: wanted.update({name: result.clone()})
        )
    subject.model(subject.other)
    assert_close(dict(found), wanted)
    return f"{len(found)} blocks' features equal to what hooks see"


def torchvision_features(subject: Subject) -> str:
    from torchvision.models.feature_extraction import create_feature_extractor

    return features(subject, create_feature_extractor)


def timm_features(subject: Subject) -> str:
    from timm.models import GraphExtractNet

    return features(subject, functools.partial(GraphExtractNet, return_dict=True))


def quantization(subject: Subject) -> str:
    from torch.ao.quantization import QConfigMapping, default_qconfig
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    mapping = QConfigMapping().set_object_type(nn.Linear, default_qconfig)
    with astfx.fallback((subject.example,)):
        prepared = prepare_fx(copy.deepcopy(subject.model), mapping, (subject.example,))
    prepared(subject.example), prepared(subject.other)
    quantized = convert_fx(prepared)
    count = sum(isinstance(layer, torch.ao.nn.quantized.Linear) for layer in quantized.modules())
    return f"{count} of {_linears(subject.model)} linear layers static int8, {_near(quantized, subject)}"


def quantization_in_regions(subject: Subject) -> str:
    from torch.ao.quantization import get_default_qconfig_mapping
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    mapping = get_default_qconfig_mapping(torch.backends.quantized.engine)
    prepared = astfx.apply_pass(_traced(subject), lambda part: prepare_fx(part, mapping, ()))
    prepared(subject.example), prepared(subject.other)
    quantized = astfx.apply_pass(prepared, convert_fx)
    count = sum(isinstance(layer, torch.ao.nn.quantized.Conv2d) for layer in quantized.modules())
    total = sum(isinstance(layer, nn.Conv2d) for layer in subject.model.modules())
    return f"{count} of {total} convolutions static int8, {_near(quantized, subject)}"


def partitioner(subject: Subject) -> str:
    from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
    from torch.fx.passes.operator_support import create_op_support

    support = create_op_support(lambda _, node: node.op == "call_module")
    fused = astfx.apply_pass(
        _traced(subject), lambda part: CapabilityBasedPartitioner(part, support, True).partition_and_fuse()
    )
    count = sum(name.startswith("fused_") for name, _ in fused.named_children())
    return f"{count} partitions, {_agrees(fused, subject)}"


def constant_folding(subject: Subject) -> str:
    from torch.fx.experimental.const_fold import split_const_subgraphs

    traced = _traced(subject)
    folded = astfx.apply_pass(traced, split_const_subgraphs)
    return f"{_calls(traced)} calls to {_calls(folded)}, {_agrees(folded, subject)}"


def replace_pattern(subject: Subject) -> str:
    traced = _traced(subject)
    matches = fx.replace_pattern(traced, lambda x: F.silu(x), lambda x: x * torch.sigmoid(x))
    return f"{len(matches)} calls of `F.silu` replaced, {_agrees(traced, subject)}"


def to_hetero(body: Callable[[nn.Module, Tensor], Tensor]) -> str:
    import torch_geometric.nn as gnn

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.conv, self.norm = gnn.SAGEConv(4, 4), nn.Tanh()

        def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
            return body(self, F.dropout(self.conv(x, edge_index), 0.5, self.training))

    with astfx.fallback():
        hetero = gnn.to_hetero(Net().eval(), (["a", "b"], [("a", "to", "b"), ("b", "to", "a")]))
    edges = torch.tensor([[0, 1, 2], [2, 0, 1]])
    for sign in (1, -1):
        x = {"a": sign * torch.rand(3, 4), "b": sign * torch.rand(5, 4)}
        found = hetero(x, {("a", "to", "b"): edges, ("b", "to", "a"): edges})
        for source, target in ("ab", "ba"):
            model = Net().eval()
            model.conv = hetero.conv[f"{source}__to__{target}"]
            assert_close(found[target], model((x[source], x[target]), edges))  # type: ignore[arg-type]
    return "each node type equal to eager"


def _branch(net: Any, x: Tensor) -> Tensor:
    return x / len(x) if x.sum() > 0 else -x


def _layer_in_branch(net: Any, x: Tensor) -> Tensor:
    return net.norm(x) if x.sum() > 0 else -x


def brevitas(subject: Subject) -> str:
    from brevitas.graph.calibrate import calibration_mode
    from brevitas.graph.quantize import layerwise_quantize
    from brevitas.nn import QuantConv2d

    quantized = layerwise_quantize(copy.deepcopy(_traced(subject)))
    with torch.no_grad(), calibration_mode(quantized):
        quantized(subject.example), quantized(subject.other)
    count = sum(isinstance(layer, QuantConv2d) for layer in quantized.modules())
    return f"{count} convolutions quantized, {_near(quantized.eval(), subject)}"


def brevitas_graph(subject: Subject) -> str:
    from brevitas.nn import QuantConv2d

    from examples.quantize_with_brevitas import quantized

    module = quantized(subject.model, [subject.example, subject.other])
    count = sum(isinstance(layer, QuantConv2d) for layer in module.modules())
    norms = sum(isinstance(layer, nn.BatchNorm2d) for layer in module.modules())
    return f"{count} convolutions quantized, {norms} batch norms left, {_near(module, subject)}"


def llm_compressor(subject: Subject) -> str:
    from llmcompressor.pipelines.sequential.helpers import partition_graph, topological_partition

    layers = {subject.model.get_submodule(name) for name in subject.blocks()}
    traced = _traced(subject, leaf_modules=layers)
    pieces = partition_graph(traced, topological_partition(traced, layers))

    def run(ids: Tensor) -> Any:
        values = {node.name: node.args[0] for node in traced.graph.find_nodes(op="placeholder") if node.args}
        values.update(input_ids=ids)
        for piece in pieces:
            result = piece.forward(traced, **{name: values[name] for name in piece.input_names if name in values})
            if piece is not pieces[-1]:
                values.update(result)
        return result

    return f"{len(pieces)} subgraphs, {_agrees(run, subject)}"


def torchao(subject: Subject) -> str:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    traced = copy.deepcopy(_traced(subject))
    quantize_(traced, Int8WeightOnlyConfig())
    weights = [layer.weight for layer in traced.modules() if isinstance(layer, nn.Linear)]
    count = sum(type(weight).__module__.startswith("torchao") for weight in weights)
    return f"{count} of {len(weights)} linear layers with int8 weights, {_near(traced, subject)}"


def _same_count(count: Callable[[nn.Module], float], subject: Subject) -> str:
    found, wanted = count(_traced(subject)), count(subject.model)
    assert found == wanted > 0, f"it counts {found} for the graph and {wanted} for the model"
    return f"counts {found:,.0f}, as for the model"


def flop_counter(subject: Subject) -> str:
    from torch.utils.flop_counter import FlopCounterMode

    def count(module: nn.Module) -> float:
        with FlopCounterMode(display=False) as counter:
            module(subject.other)
        return counter.get_total_flops()

    return _same_count(count, subject)


def thop(subject: Subject) -> str:
    from thop import profile

    return _same_count(lambda module: profile(module, (subject.other,), verbose=False)[0], subject)


def pipelining() -> str:
    script = Path(__file__).parents[2] / "examples" / "pipeline.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-200:]
    return done.stdout.splitlines()[-1]


_MODELS = {
    "BERT": models.bert,
    "Llama": models.llama,
    "ViT": models.vit,
    "timm ViT, any image size": models.timm_vit,
    "Swin": models.swin,
    "RetinaNet": models.retinanet,
    "CNN with a branch": models.gated,
}


def _on(tool: str, package: str, route: str, job: Callable[[Subject], str], *names: str) -> list[Job]:
    return [Job(tool, package, name, route, lambda name=name: job(_MODELS[name]())) for name in names]  # type: ignore[misc]


_FALLBACK, _PASS, _GRAPH = "`fallback(example)`", "`apply_pass`", "on the graph"
JOBS = [
    *_on(
        "`create_feature_extractor`",
        "torchvision",
        _FALLBACK,
        torchvision_features,
        "ViT",
        "RetinaNet",
        "BERT",
        "Llama",
    ),
    *_on("`GraphExtractNet`", "timm", _FALLBACK, timm_features, "timm ViT, any image size"),
    *_on("FX quantization", "torch", _FALLBACK, quantization, "BERT", "Llama", "ViT", "timm ViT, any image size"),
    *_on("FX quantization", "torch", _PASS, quantization_in_regions, "CNN with a branch"),
    *_on("`CapabilityBasedPartitioner`", "torch", _PASS, partitioner, "BERT"),
    *_on("`split_const_subgraphs`", "torch", _PASS, constant_folding, "Swin"),
    *_on("`replace_pattern`", "torch", _GRAPH, replace_pattern, "Llama"),
    Job("`to_hetero`", "torch_geometric", "GNN with a branch", "`fallback()`", lambda: to_hetero(_branch)),
    Job("`to_hetero`", "torch_geometric", "a layer in a branch", "`fallback()`", lambda: to_hetero(_layer_in_branch)),
    *_on("Brevitas `layerwise_quantize`", "brevitas", _GRAPH, brevitas, "CNN with a branch"),
    *_on("Brevitas `quantize`", "brevitas", "a copy in its own fx", brevitas_graph, "CNN with a branch"),
    *_on("llm-compressor's partitioner", "llmcompressor", _GRAPH, llm_compressor, "Llama"),
    *_on("torchao `quantize_`", "torchao", _GRAPH, torchao, "Llama"),
    *_on("`FlopCounterMode`", "torch", _GRAPH, flop_counter, "Llama"),
    *_on("thop", "ultralytics-thop", _GRAPH, thop, "CNN with a branch"),
    Job("`pipelining`", "torch", "Llama on two processes", "`split_at_modules`", pipelining),
]
