"""The operators on complex tensors that their translations get wrong or do not take, and the real FFTs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from astfx import structures
from astfx.lowering.onnx.decompositions.common import Table, positions
from astfx.lowering.onnx.sizes import Size
from astfx.torch_private import translation
from astfx.value import Value

aten = torch.ops.aten

_LINEAR = [
    aten.cumsum.default,
    aten.flip.default,
    aten.gather.default,
    aten.index_put.default,
    aten.index_select.default,
    aten.scatter_add.default,
    aten.where.self,
]


def _by_parts(op: Callable[..., Tensor], *args: Value, **kwargs: Value) -> Value:
    """The real and the imaginary parts each go through the operator alone."""

    def part(at: int, leaf: Value) -> Value:
        is_complex = isinstance(leaf, Tensor) and leaf.is_complex()
        return torch.view_as_real(leaf.resolve_conj()).select(-1, at) if is_complex else leaf

    is_mixed = any(isinstance(each, Tensor) and each.is_floating_point() for each in structures.leaves(args))
    if is_mixed or any(kwargs.values()):
        return NotImplemented
    return torch.complex(*(op(*structures.map_leaves(args, functools.partial(part, at))) for at in (0, 1)))


def _pad(tensor: Tensor, widths: Sequence[Size], value: Value = 0) -> Value:
    return _by_parts(aten.constant_pad_nd, tensor, widths) if value == 0 else NotImplemented


def _unsqueeze(tensor: Tensor, dim: int) -> Tensor:
    return torch.view_as_complex(torch.view_as_real(tensor).unsqueeze(dim % (tensor.dim() + 1)))


def _expand(tensor: Tensor, shape: Sequence[Size], implicit: bool = False) -> Tensor:
    return torch.view_as_complex(torch.view_as_real(tensor).expand(*shape, 2))


def _new_zeros(tensor: Tensor, shape: Sequence[Size], dtype: torch.dtype | None = None, **_: Value) -> Tensor:
    dtype = dtype or tensor.dtype
    return torch.zeros(shape, dtype=dtype.to_real(), device=tensor.device).to(dtype)


def _full(shape: Sequence[Size], fill: Value, dtype: torch.dtype | None = None, **options: Value) -> Value:
    """The translations would use ONNX's own complex dtypes, in place of pairs."""
    if dtype is None or not dtype.is_complex:
        return NotImplemented
    parts = (fill.real, fill.imag) if isinstance(fill, complex) else (fill, 0)
    return torch.complex(*(aten.full(shape, part, dtype=dtype.to_real(), **options) for part in parts))


def _randn(shape: Sequence[Size], dtype: torch.dtype | None = None, **options: Value) -> Value:
    if dtype is None or not dtype.is_complex:
        return NotImplemented
    return torch.view_as_complex(aten.randn([*shape, 2], dtype=dtype.to_real(), **options) * 0.5**0.5)


def _spectrum(signal: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    """ONNX infers a wrong shape for a `DFT` that is given its length, so half of a complex one is taken."""
    whole = translation.complex_fft(torch.complex(signal, torch.zeros_like(signal)), dims, normalization, True)
    count = signal.shape[dims[-1]] // 2 + 1 if onesided else None
    return torch.view_as_complex(aten.slice(torch.view_as_real(whole), dims[-1], 0, count).clone())


def _real_signal(spectrum: Tensor, dims: Sequence[int], normalization: int, length: Size) -> Tensor:
    """For the same reason, this `DFT` gets the spectrum's other half too."""
    *others, last = dims
    spectrum = translation.complex_fft(spectrum, others, normalization, False) if others else spectrum
    bins = torch.arange(length, device=spectrum.device)
    sources = torch.minimum(bins, -bins + length)
    real, imaginary = torch.view_as_real(spectrum.resolve_conj()).index_select(last, sources).unbind(-1)
    whole = torch.complex(real, imaginary.where((bins == sources).view(positions(real, last).shape), -imaginary))
    return torch.view_as_real(translation.complex_fft(whole, [last], normalization, False)).select(-1, 0).clone()


TABLE: Table = {
    "aten::_fft_c2r": _real_signal,
    "aten::_fft_r2c": _spectrum,
    "aten::full": _full,
    "aten::ones": lambda shape, **options: _full(shape, 1, **options),
    "aten::randn": _randn,
    "aten::zeros": lambda shape, **options: _full(shape, 0, **options),
}
UNTRANSLATED: Table = {
    **{op.name(): functools.partial(_by_parts, op) for op in _LINEAR},
    "aten::_conj_physical": lambda tensor: tensor.conj().clone(),
    "aten::alias": lambda tensor: torch.view_as_complex(torch.view_as_real(tensor)),
    "aten::constant_pad_nd": _pad,
    "aten::expand": _expand,
    "aten::new_zeros": _new_zeros,
    "aten::unsqueeze": _unsqueeze,
}
"""For the calls that have a complex argument, and so no translation."""
