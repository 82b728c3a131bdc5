"""The operators whose translation in torch.onnx is wrong or missing, judged in onnxruntime."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import astfx
from astfx.passes import LoweringError
from benchmarks.operators import Verdict, sweep
from tests.deployment.in_onnxruntime import agrees, runner

R, T = torch.randn, torch.tensor


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def division(x):
    big = (x * 1e9).long()
    whole = [torch.div(big, -7, rounding_mode=mode) for mode in ("floor", "trunc")]
    return *(each % 5 for each in whole), x.round() // 0.1, x.round() % 0.1, torch.multiply(x, big > 0)


def extreme_values(x):
    tiny, far = x.abs() * 1e-9, x * 200
    logs = tiny.log1p().log(), tiny.expm1().log(), F.logsigmoid(far), far.logaddexp(-far[:1]), far.logcumsumexp(1)
    return *logs, torch.atan2(x * 0, x), torch.special.log_ndtr(x * 9), torch.hypot(x * 1e30, x), x.copysign(x * -0.0)


def scans(x):
    steps = x.round()
    return *steps.cummax(1), *steps.cummin(0), x.cumprod(-1), (steps.long() + 7).cumprod(1)


def statistics(x):
    holes, steps = x.where(x < 1, math.nan), x.round()
    quantiles = x.quantile(0.3), holes.quantile(T([0.1, 0.9]), 1, True), holes.nanquantile(0.5, 0)
    counts = x.histc(4), steps.flatten().abs().long().bincount(x.flatten(), 2), *steps.unique_consecutive(True, True)
    return *quantiles, *counts, steps.mode(1).values, holes.nanmedian(1).values


def scatters(x):
    index, filled = (x > 0).long(), x.clone()
    filled[:, x[0] > 0] = 5
    means = [x.new_ones(3, x.size(1)).scatter_reduce(0, index, x, "mean", include_self=each) for each in (False, True)]
    least = x.new_ones(2, x.size(1)).index_reduce(0, index[:, 0], x.relu().log(), "amax", include_self=False)
    return *means, least, filled, x.repeat_interleave(index[:, 0] * 0 + 2, 0, output_size=2 * x.size(0))


def distances(x):
    return torch.cdist(x, x) == 0, torch.cdist(x, x[:1] + 1), torch.cdist(x, -x, p=1), F.pdist(x)


def linear_systems(x):
    matrix = (x @ x.t() + torch.eye(x.size(0))).flip(0)
    return matrix.inverse(), torch.linalg.solve(matrix, x[:, 0])


def bools_and_ints(x):
    up, steps = x > 0, x.long()
    return *up.sort(stable=True), *up.max(1), steps.floor(), steps.isnan(), steps.softmax(0, dtype=torch.float32)


def losses(x):
    smooth = F.cross_entropy(x, x.argmin(1), label_smoothing=0.3)
    return smooth, F.cross_entropy(x, x.softmax(1)), F.batch_norm(x.t(), x[:, 0] * 1, x[:, 0].exp(), training=True)


def images(x):
    image = x[None, None]
    pools = F.avg_pool2d(image, 3, 2, 1, True, divisor_override=2), *F.adaptive_max_pool2d(image.round(), (2, 3), True)
    return *pools, F.interpolate(image, scale_factor=(1.7, 0.7), mode="bicubic", antialias=True)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(
    "model",
    [division, extreme_values, scans, statistics, scatters, distances, linear_systems, bools_and_ints, losses, images],
)
def test_operators(model):
    agrees(model, (R(3, 4),), (R(6, 9),), (R(1, 2),))


BARE_LAYERS = {
    "convolution": lambda axes: getattr(nn, f"Conv{axes}d")(4, 6, 3, stride=2, padding=1, groups=2, bias=False),
    "same padding": lambda axes: getattr(nn, f"Conv{axes}d")(4, 6, 3, padding="same", bias=False),
    "transposed": lambda axes: getattr(nn, f"ConvTranspose{axes}d")(4, 6, 3, stride=2, bias=False),
    "batch norm": lambda axes: getattr(nn, f"BatchNorm{axes}d")(4, affine=False),
    "instance norm": lambda axes: getattr(nn, f"InstanceNorm{axes}d")(4),
    "group norm": lambda axes: nn.GroupNorm(2, 4, affine=False),
    "layer norm": lambda axes: nn.LayerNorm([5] * axes, bias=False),
    "rms norm": lambda axes: nn.RMSNorm([5] * axes, elementwise_affine=False),
}


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("make", BARE_LAYERS.values(), ids=BARE_LAYERS)
def test_layers_without_their_optional_weights(make, axes):
    """The translations make up what is missing, and torch's samples of an operator seldom leave it out."""
    agrees(make(axes).eval(), (R(2, 4, *[5] * axes),), (R(3, 4, *[5] * axes),))


def test_a_write_into_a_slice_that_may_be_empty_along_several_axes():
    def masked(x, window):
        mask, (depth, height, width) = x.clone(), window.shape
        mask[:-depth, :-height, :-width] = 1
        mask[:-depth, :-height][..., 0] = 2
        return mask

    agrees(masked, (R(2, 2, 4), R(2, 2, 2)), (R(4, 5, 6), R(2, 3, 4)), (R(3, 2, 5), R(1, 2, 2)))


def test_a_spectrogram_and_its_inverse():
    def gate(x, window=torch.hann_window(16)):
        spectrum = torch.stft(x, 16, 4, window=window, return_complex=True)
        return torch.istft(spectrum * (spectrum.abs() > 0.5), 16, 4, window=window)

    agrees(gate, (R(2, 64),), (R(1, 33),))
    agrees(lambda x: torch.fft.irfft2(torch.fft.rfft2(x)[None], x.shape, norm="ortho"), (R(3, 6),), (R(4, 9),))


def test_complex_tensors_can_be_made():
    agrees(
        lambda x: torch.view_as_real(
            torch.zeros(x.shape, dtype=torch.complex64) + torch.full(x.shape, 1 - 2j, dtype=torch.complex64)
        ),
        (R(2),),
        (R(3),),
    )


def test_draws_without_replacement_differ():
    run = runner(astfx.export_onnx(lambda p: (p.multinomial(4), p.multinomial(1)), (torch.ones(5),), check=False))
    for _ in range(10):
        several, one = run(T([9.0, 0, 1, 1, 1]))
        assert (sorted(several.tolist()), one.shape) == ([0, 2, 3, 4], (1,))


def test_a_singular_matrix_fails_at_run_time():
    with pytest.raises(Exception, match="the matrix is singular"):
        runner(agrees(lambda x: x.inverse(), (torch.eye(2),)))(torch.ones(2, 2))


def test_a_dtype_that_onnx_does_not_take_is_refused():
    with pytest.raises(LoweringError, match=r"(?s)avg_pool2d.* on int64 tensors.*Fix: convert"):
        astfx.export_onnx(lambda x: F.avg_pool2d(x, 2), (torch.ones(1, 4, 4, dtype=torch.int64),), check=False)


def test_the_check_takes_a_python_float():
    program = astfx.export_onnx(lambda x: (x + 1, x.sum().item(), min(16 / x.size(0), 7.5)), (torch.ones(3),))
    assert [each.item() for each in program(torch.ones(5))[1:]] == [5.0, 3.2]


def test_a_weight_keeps_its_requires_grad():
    layer = nn.Linear(2, 2)

    def flags(x):
        return [x * each.requires_grad for each in (layer.weight, layer.weight.t(), layer.weight.detach())]

    agrees(flags, (R(2),))


def test_a_call_that_writes_on_the_side_gives_its_own_result():
    @torch.library.custom_op("astfx_tests::count_and_double", mutates_args=["count"])
    def count_and_double(count: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        count += 1
        return x * 2

    count_and_double.register_fake(lambda count, x: torch.empty_like(x))
    program = astfx.export(lambda x: torch.ops.astfx_tests.count_and_double(x * 0, x), (R(2),), check=False)
    assert program.module()(T([1.0, 2.0])).tolist() == [2.0, 4.0]
    agrees(lambda ids, table: F.embedding(ids, table * 1, max_norm=1.0), (T([[1, 2]]), R(4, 3)), (T([[0]]), R(2, 5)))


def test_a_slice_of_the_sweep():
    names = ["atan2", "cummax", "scatter_reduce.mean", "igamma"]
    found = {(outcome.operator, outcome.verdict) for outcome in sweep(names, samples=2, onnx=True)}
    assert found == {*((name, Verdict.AGREES) for name in names[:-1]), ("igamma", Verdict.NOT_LOWERED)}
