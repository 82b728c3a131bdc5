"""Gradients, function transforms and checkpoints inside `forward`."""

import pytest
import torch
from torch import nn

from tests.capture.comparing import BATCHES, POSITIVE, WHOLE, Cases, agree
from tests.capture.samples import WITH_GRADIENTS, Base

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
case = Cases()


@case.on(notes=["opaque"], blind=WHOLE)
class InnerOptimization(nn.Module):
    def forward(self, x):
        z = torch.zeros(4, requires_grad=True)
        optimizer = torch.optim.SGD([z], lr=0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            (z - x).pow(2).sum().backward()
            optimizer.step()
        return z.detach()


@case.on(*WITH_GRADIENTS, POSITIVE)
def questions_about_gradients(x):
    y = x * 2
    return 1 if y.requires_grad else 2, y.grad_fn is None, x.grad is None, y.is_leaf


@case
class ReadsGradients(Base):
    def forward(self, x):
        first = self.linear.weight.grad is None
        self.linear(x).sum().backward()
        return first, sum(p.grad.norm() for p in self.parameters() if p.grad is not None)


@case.on(*[x.clone().requires_grad_() for x in BATCHES])
def forward_mode_derivative(x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.detach(), torch.ones_like(x))
        return torch.autograd.forward_ad.unpack_dual(dual.sin()).tangent


@case.on(notes=["opaque"])
def functional_derivatives(x):
    jacobian = torch.autograd.functional.jacobian(lambda y: y.sin() * len(x), x[0])
    return jacobian, torch.func.jvp(torch.sin, (x,), (x,)), torch.func.vjp(torch.sin, x)[1](x)


@case
def branch_inside_checkpoint_changes_a_list(x):
    seen = []

    def block(y):
        seen.append(y.sum())
        return y.sin()

    return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False), seen


@case
def vectorized(x):
    outer = torch.vmap(lambda row, scale: torch.outer(row, row) * scale, in_dims=(0, None))(x, 2.0)
    return outer, torch.func.grad(lambda y: (y * x).sin().sum())(x)


@case
class GradientPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        x = x.detach().requires_grad_(True)
        (gradient,) = torch.autograd.grad(self.critic(x).sum(), x, create_graph=True)
        return (gradient.norm(dim=1) - 1).pow(2).mean()


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
