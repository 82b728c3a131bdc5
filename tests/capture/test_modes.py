"""Grad modes, default dtypes and devices, and backend flags that hold for a part of a call."""

import contextvars

import torch
import torch.nn.functional as F
from torch import nn

from tests.capture.comparing import Cases, agree
from tests.capture.samples import WITH_GRADIENTS

case = Cases()


@case
def default_dtype_for_a_while(x):
    torch.set_default_dtype(torch.float64)
    try:
        y = torch.ones(2)
        return y, 1 if y.dtype == torch.float64 else 2
    finally:
        torch.set_default_dtype(torch.float32)


@case
def backend_flag_for_a_while(x):
    old, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    y = x * torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = old
    return y


@case
def default_device_block(x):
    with torch.device("meta"):
        y = torch.ones(2)
    return y.is_meta, torch.ones(2).is_meta


@case.on(*WITH_GRADIENTS)
def grad_mode_without_a_block(x):
    previous = torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    y = x * 2
    torch.set_grad_enabled(previous)
    return y, x * 3


@case
def attention_backend(x):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(x[None], x[None], x[None])


@case
def mode_is_restored_when_the_body_raises(x):
    with torch.no_grad(), torch.autocast("cpu"):
        return x[1]


SCALE = contextvars.ContextVar("scale", default=1)


def _scaled(x):
    return x * SCALE.get()


@case
def context_variable(x):
    token = SCALE.set(len(x))
    try:
        inside = _scaled(x)
    finally:
        SCALE.reset(token)
    return inside, _scaled(x)


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
