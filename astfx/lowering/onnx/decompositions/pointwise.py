"""Arithmetic and logic on each element."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from astfx.lowering.onnx.decompositions.common import Table, is_integral, promoted, torchs
from astfx.value import Value

aten = torch.ops.aten

_ALIASES = "divide multiply subtract greater greater_equal less less_equal concat concatenate special_expm1".split()
"""Their translations lack the type promotion or the decomposition of the operators that they stand for."""


def _as_float(tensor: Tensor) -> Tensor:
    return tensor.to(torch.get_default_dtype()) if is_integral(tensor) else tensor


def _are_bools(*operands: Value) -> bool:
    return all(isinstance(each, bool) or getattr(each, "dtype", None) == torch.bool for each in operands)


def _where(test: Tensor, a: Tensor, b: Tensor) -> Value:
    """onnxruntime has no kernel for bools."""
    return (test & a) | (~test & b) if _are_bools(a, b) else NotImplemented


def _masked_fill(tensor: Tensor, mask: Tensor, fill: Value) -> Value:
    if not _are_bools(tensor):
        return NotImplemented
    return _where(mask, fill.bool(), tensor) if isinstance(fill, Tensor) else tensor | mask if fill else tensor & ~mask


def _for_integers(constant: bool, tensor: Tensor) -> Value:
    return torch.full_like(tensor, constant, dtype=torch.bool) if is_integral(tensor) else NotImplemented


# Division. The translations round `a / b`, which is off by one near a multiple and for ints above 2 ** 24.


def _is_past_zero(rest: Tensor, divisor: Tensor) -> Tensor:
    """Whether rounding a quotient toward zero, which left this rest, has rounded it up."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _remainder(a: Value, b: Value) -> Value:
    a, b = promoted(a, b)
    if is_integral(a):
        return NotImplemented
    rest = a.fmod(b)
    return torch.where(_is_past_zero(rest, b), rest + b, rest)


def _floor_divide(a: Value, b: Value) -> Value:
    a, b = promoted(a, b)
    if is_integral(a):
        return NotImplemented
    rest = a.fmod(b)
    return torch.where(b == 0, a / b, ((a - rest) / b).round() - _is_past_zero(rest, b).to(a.dtype))


def _divide(a: Value, b: Value, *, rounding_mode: str | None) -> Value:
    if rounding_mode is None:
        return aten.div.Tensor(a, b)
    a, b = promoted(a, b)
    if rounding_mode == "floor":
        return a.floor_divide(b)
    if not is_integral(a):
        return (a / b).trunc()
    floor = a.floor_divide(b)
    return floor + ((floor < 0) & (floor * b != a)).to(a.dtype)


# Signs and angles


def _signbit(tensor: Tensor) -> Value:
    """The translation misses -0.0."""
    return (tensor < 0) | (tensor.reciprocal() < 0) if tensor.is_floating_point() else NotImplemented


def _copysign(magnitude: Tensor, sign: Value) -> Tensor:
    magnitude, sign = map(_as_float, promoted(magnitude, sign))
    return torch.where(sign.signbit(), -magnitude.abs(), magnitude.abs())


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The translation gives -pi on the negative real axis, where a spectrum's first and last bins lie."""
    y, x = map(_as_float, promoted(y, x))
    angle = torch.where(y.abs() == x.abs(), y.sign() * x.sign(), y / x).atan()
    return torch.where(x.signbit(), torch.where(y.signbit(), angle - math.pi, angle + math.pi), angle)


def _angle(tensor: Tensor) -> Value:
    if tensor.is_complex():
        real, imaginary = torch.view_as_real(tensor).unbind(-1)
        return _atan2(imaginary, real)
    return _as_float(tensor).angle() if is_integral(tensor) else NotImplemented


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    """The squares could overflow."""
    large, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    length = large * (torch.where(large == small, 1, small / large).square() + 1).sqrt()
    return length.masked_fill(a.isinf() | b.isinf(), math.inf)


# Functions whose translations lose all their digits at one end


def _log1p(tensor: Tensor) -> Tensor:
    """The second factor undoes the rounding of the sum."""
    tensor = _as_float(tensor)
    total = tensor + 1
    return torch.where(total == 1, tensor, total.log() * torch.where(total == tensor, 1, tensor / (total - 1)))


def _expm1(tensor: Tensor) -> Tensor:
    return (tensor / 2).tanh() * (tensor.exp() + 1)


def _logaddexp(unit: float, a: Tensor, b: Tensor) -> Tensor:
    """`unit` is the logarithm of the base. Equal infinities have no difference."""
    return torch.maximum(a, b) + ((a - b).abs().where(a != b, 0) * -unit).exp().log1p() / unit


def _erfcx(tensor: Tensor) -> Tensor:
    """From 2 on, Laplace's continued fraction reaches the precision of float32 in 16 steps."""
    tensor = fraction = _as_float(tensor)
    for step in range(16, 0, -1):
        fraction = tensor + step / 2 / fraction
    return torch.where(tensor < 2, tensor.square().exp() * tensor.erfc(), 1 / math.sqrt(math.pi) / fraction)


TABLE: Table = {
    **{
        name: decomposition
        for packet in (getattr(aten, alias) for alias in _ALIASES)
        for overload in {"default", "Tensor", "Scalar"}.intersection(packet.overloads())
        for name, decomposition in torchs(getattr(packet, overload)).items()
    },
    **torchs(aten.log_sigmoid.default),
    **{
        f"aten::{name}": lambda tensor: tensor.clone() if is_integral(tensor) else NotImplemented
        for name in ("ceil", "floor", "round", "trunc")
    },
    **dict.fromkeys(["aten::isnan", "aten::isinf"], functools.partial(_for_integers, False)),
    **dict.fromkeys(["aten::masked_fill.Scalar", "aten::masked_fill.Tensor"], _masked_fill),
    **dict.fromkeys(["aten::div.Tensor_mode", "aten::div.Scalar_mode"], _divide),
    **dict.fromkeys(["aten::remainder.Tensor", "aten::remainder.Scalar", "aten::remainder.Scalar_Tensor"], _remainder),
    **dict.fromkeys(["aten::copysign.Tensor", "aten::copysign.Scalar"], _copysign),
    "aten::add.Tensor": lambda a, b, alpha=1: a | b if _are_bools(a, b) and alpha == 1 else NotImplemented,
    "aten::angle": _angle,
    "aten::atan2": _atan2,
    "aten::dropout": lambda tensor, p, train: tensor * 0 if train and p == 1 else NotImplemented,
    "aten::expm1": _expm1,
    "aten::floor_divide": _floor_divide,
    "aten::fmax": lambda a, b: torch.where((a >= b) | b.isnan(), a, b),
    "aten::fmin": lambda a, b: torch.where((a <= b) | b.isnan(), a, b),
    "aten::hypot": _hypot,
    "aten::isfinite": functools.partial(_for_integers, True),
    "aten::log1p": _log1p,
    "aten::logaddexp": functools.partial(_logaddexp, 1.0),
    "aten::logaddexp2": functools.partial(_logaddexp, math.log(2)),
    "aten::relu": lambda tensor: NotImplemented if tensor.is_floating_point() else tensor.clamp(min=0),
    "aten::signbit": _signbit,
    "aten::special_erfcx": _erfcx,
    "aten::uniform": lambda tensor, low=0.0, high=1.0, **_: torch.rand_like(tensor) * (high - low) + low,
    "aten::where.self": _where,
}
