"""Hooks beside torch's own, on compiled wrappers, for all modules, and when `forward` raises."""

import pytest
import torch
from torch import nn
from torch.nn.modules import module as registry
from torch.nn.utils import prune

import astfx
from tests.capture.comparing import BATCHES, POSITIVE, Cases, agree, assert_same_calls, build, operations, regions
from tests.capture.samples import WITH_GRADIENTS

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
case = Cases()

RECOMPUTING = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


def scale_by_weight(module, args):
    return args[0] * module.weight.norm()


class ReadsTheWeightInAHook(nn.Module):
    def __init__(self, recompute, prepend, is_temporary):
        super().__init__()
        self.layer, self.prepend, self.is_temporary = recompute(nn.Linear(4, 4)), prepend, is_temporary
        if not is_temporary:
            self.layer.register_forward_pre_hook(scale_by_weight, prepend=prepend)

    def forward(self, x):
        if not self.is_temporary:
            return self.layer(x)
        with self.layer.register_forward_pre_hook(scale_by_weight, prepend=self.prepend):
            return self.layer(x)


@pytest.mark.parametrize("is_temporary", [False, True])
@pytest.mark.parametrize("prepend", [False, True])
@pytest.mark.parametrize("recompute", RECOMPUTING.values(), ids=RECOMPUTING)
def test_a_pre_hook_keeps_its_place_beside_torchs(recompute, prepend, is_temporary):
    def made():
        torch.manual_seed(0)
        return ReadsTheWeightInAHook(recompute, prepend, is_temporary)

    graph, eager = astfx.symbolic_trace(made(), example_args=(POSITIVE,), strict=True), made()
    with torch.no_grad():
        for x in BATCHES:
            for parameter in (*graph.parameters(), *eager.parameters()):
                parameter.add_(0.5)
            torch.testing.assert_close(graph(x), eager(x))


def double_result(module, args, result):
    return result * 2


def clip_gradient(module, gradients):
    return (gradients[0].clamp(max=0.25),)


@case.on(*WITH_GRADIENTS)
class BackwardHookSeesTheHookedResult(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.layer.register_forward_hook(double_result)
        self.layer.register_full_backward_pre_hook(clip_gradient)

    def forward(self, x):
        return self.layer(x)


class Picky(nn.Module):
    def forward(self, x):
        if x.sum() < 0:
            raise ValueError("negative")
        return x * 2


def mark_input(module, args, result):
    args[0].add_(1 if result is None else 10)


def fail_on_large(module, args, result):
    if result is None or len(result) > 4:
        raise ValueError("large")


class Tolerant(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Picky()

    def forward(self, x):
        try:
            return self.inner(x)
        except ValueError:
            return x


@case
class AlwaysCalledAfterForwardRaises(Tolerant):
    def __init__(self):
        super().__init__()
        self.inner.register_forward_hook(mark_input, always_call=True)
        self.inner.register_forward_hook(double_result)


@case
class AlwaysCalledOnceAfterAHookRaises(Tolerant):
    def __init__(self):
        super().__init__()
        for hook in (mark_input, fail_on_large, mark_input):
            self.inner.register_forward_hook(hook, always_call=True)


@case
class AlwaysCalledOnTheRoot(Picky):
    def __init__(self):
        super().__init__()
        self.register_forward_hook(mark_input, always_call=True)


@case
class AlwaysCalledAndTemporary(Tolerant):
    def forward(self, x):
        with self.inner.register_forward_hook(mark_input, always_call=True):
            return super().forward(x)


@case.on(POSITIVE, POSITIVE[:, :3])
class AlwaysCalledOnALeaf(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.depth = nn.Linear(4, 4), 0
        self.layer.register_forward_pre_hook(self.enter)
        self.layer.register_forward_hook(self.leave, always_call=True)

    def enter(self, module, args):
        self.depth += 1

    def leave(self, module, args, result):
        self.depth -= 1

    def forward(self, x):
        return self.layer(x) + self.depth


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_ordinary_hooks_leave_no_region():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_forward_hook(double_result)
    graph = agree(model)
    assert operations(graph) == ["0", "mul"] and not regions(graph)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(4, 4), 0

    def forward(self, x):
        return self.linear(x) + self.calls


def count_and_shift(module, args):
    module.calls += 1
    return args[0] + module.calls


@pytest.mark.parametrize("is_root", [False, True])
def test_hooks_on_a_compiled_wrapper(is_root):
    def made():
        inner = build(Counting)
        inner.register_forward_hook(lambda module, args, result: result + 1)
        compiled = torch.compile(inner, backend="eager")
        compiled.register_forward_pre_hook(count_and_shift)
        compiled.register_forward_hook(double_result)
        return compiled if is_root else nn.Sequential(compiled)

    model, eager = made(), made()
    graph = astfx.symbolic_trace(model, strict=True)
    assert (model if is_root else model[0]).calls == 0
    with torch.compiler.set_stance("force_eager"):
        for x in BATCHES:
            torch.testing.assert_close(graph(x), eager(x))


def test_backward_hook_on_a_compiled_wrapper():
    def made():
        compiled = torch.compile(build(Counting), backend="eager")
        compiled.register_full_backward_pre_hook(clip_gradient)
        return nn.Sequential(compiled)

    with pytest.warns(astfx.TraceWarning, match="it has backward hooks"):
        graph = astfx.symbolic_trace(made())
    with torch.compiler.set_stance("force_eager"):
        assert_same_calls(graph, made(), WITH_GRADIENTS)
    with pytest.raises(astfx.TraceError, match="the root module has backward hooks"):
        astfx.symbolic_trace(made()[0])


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_a_hook_for_all_modules_is_refused(kind, monkeypatch):
    monkeypatch.setattr(registry, "_global_is_full_backward_hook", None)  # torch would remember the kind for good
    with getattr(registry, f"register_module_{kind}_hook")(lambda *_: None):
        agree(Counting, refused="a hook is registered for all modules")
