"""Functions that are wrapped in one module and called from another."""

import torch.fx

import astfx


@astfx.wrap
def by_astfx_decorator(x):
    return x + 1 if x.sum() > 0 else x


def by_astfx_name(x):
    return x + 2 if x.sum() > 0 else x


@torch.fx.wrap
def by_fx_decorator(x):
    return x + 3 if x.sum() > 0 else x


def by_fx_name(x):
    return x + 4 if x.sum() > 0 else x


astfx.wrap("by_astfx_name")
torch.fx.wrap("by_fx_name")
