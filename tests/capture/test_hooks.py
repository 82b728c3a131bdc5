"""Hooks on modules, on gradients and on saved tensors."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.capture.comparing import BATCHES, Cases, agree
from tests.capture.samples import WITH_GRADIENTS, StudentAndTeacher

case = Cases()


@case
class TemporaryHook(StudentAndTeacher):
    def forward(self, x):
        seen = []
        handle = self.student.register_forward_hook(lambda module, args, output: seen.append(output * 2))
        y = self.teacher(self.student(x))
        handle.remove()
        return self.student(y), seen


@case.on(*WITH_GRADIENTS)
def saved_tensor_hooks(x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().round(), lambda t: t):
        return x.sin()


@case.on(*[x.clone().requires_grad_() for x in BATCHES])
def gradient_hook_in_a_branch(x):
    y = x * 2
    if x.sum() > 0:
        scale = len(x)
        y.register_hook(lambda gradient: gradient * scale)
    return y


@case.on(
    *[x.clone().requires_grad_() for x in BATCHES],
    refused="the graph keeps a closure over 'scale', which is assigned again later",
)
def gradient_hook_sees_later_values(x):
    y, scale = x * 2, 1
    y.register_hook(lambda gradient: gradient * scale)
    scale = len(x)
    return y


def _double_output(module, args, output):
    return output * 2


def _shift_input(module, args, kwargs):
    return (args[0] + 1,), kwargs


@case
class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), 0
        for module in (self, self.block, self.block[0]):
            module.register_forward_hook(_double_output)
            module.register_forward_pre_hook(_shift_input, with_kwargs=True)
        self.block[1].register_forward_hook(self.count)

    def count(self, module, args, output):
        self.seen += 1

    def forward(self, x):
        return checkpoint(self.block[0], x, use_reentrant=False) + (self.block(x) if x.sum() > 0 else x) * self.seen


@case
class BackwardHooks(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.linear.register_full_backward_pre_hook(lambda module, gradients: (gradients[0] * 3,))

    def forward(self, x):
        y = self.linear(x)
        y.register_hook(lambda gradient: gradient * len(x))
        return y


@case
class CollectsFeaturesByHooks(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.features = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2)), {}
        for name, layer in self.body.named_children():
            layer.register_forward_hook(lambda module, args, output, name=name: self.features.__setitem__(name, output))

    def forward(self, x):
        self.features.clear()
        self.body(x)
        return [self.features[name] for name in ("0", "2")]


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
