"""Each getter, setter and context of torch's settings is live in the graph, and tracing changes none of them."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import astfx
from tests.capture.comparing import POSITIVE, Cases, agree, operations

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning")
backends = torch.backends
case = Cases()


def assigning(owner, name):
    return lambda value: setattr(owner, name, value)


# For each setting: its getter, its setter, and a value that it does not have by default.
SETTINGS = {
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    "autocast": (lambda: torch.is_autocast_enabled("cpu"), lambda on: torch.set_autocast_enabled("cpu", on), True),
    "autocast dtype": (
        lambda: torch.get_autocast_dtype("cpu"),
        lambda dtype: torch.set_autocast_dtype("cpu", dtype),
        torch.float16,
    ),
    "grad": (torch.is_grad_enabled, torch._C._set_grad_enabled, False),
    "flash attention": (backends.cuda.flash_sdp_enabled, backends.cuda.enable_flash_sdp, False),
    "fast path": (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled, False),
    "cudnn benchmark": (lambda: backends.cudnn.benchmark, assigning(backends.cudnn, "benchmark"), True),
    "mkldnn": (lambda: backends.mkldnn.enabled, assigning(backends.mkldnn, "enabled"), False),
    "fp16 accumulation": (
        lambda: backends.cuda.matmul.allow_fp16_accumulation,
        assigning(backends.cuda.matmul, "allow_fp16_accumulation"),
        True,
    ),
    "determinism": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True),
    "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled, True),
    "warnings": (torch.is_warn_always_enabled, torch.set_warn_always, True),
}


@pytest.fixture(params=SETTINGS)
def setting(request):
    get, put, _ = SETTINGS[request.param]
    before = get()
    yield SETTINGS[request.param]
    put(before)


def test_a_getter_after_its_setter_gives_the_new_value(setting):
    get, put, other = setting

    def model(x):
        before = get()
        put(other)
        y = x + 1 if get() == other else x
        put(before)
        return y

    graph = astfx.symbolic_trace(model, strict=True)
    assert get() != other
    assert torch.equal(graph(POSITIVE), POSITIVE + 1) and get() != other
    put(other)
    graph(POSITIVE)
    assert get() == other  # the graph puts back what its caller had, and not what was there while tracing


def test_a_setter_runs_with_the_graph_and_not_with_the_trace(setting):
    get, put, other = setting
    graph = astfx.symbolic_trace(lambda: put(other), strict=True)
    assert get() != other
    graph()
    assert get() == other


def test_a_test_of_a_setting_is_guarded(setting):
    get, put, other = setting
    graph = astfx.symbolic_trace(lambda x: x + 1 if get() == other else x, strict=True)
    assert torch.equal(graph(POSITIVE), POSITIVE)
    put(other)
    with pytest.raises(astfx.GuardError):
        graph(POSITIVE)


@astfx.wrap
def seen_by_a_kernel():
    flags = backends.cuda.flash_sdp_enabled(), backends.mkldnn.enabled, backends.cudnn.benchmark
    return (*flags, torch.is_anomaly_enabled(), torch.autograd.is_multithreading_enabled())


@pytest.mark.parametrize(
    "block",
    [
        lambda: backends.cuda.sdp_kernel(enable_flash=False),
        lambda: backends.mkldnn.flags(enabled=False),
        lambda: backends.cudnn.flags(benchmark=True),
        lambda: torch.autograd.detect_anomaly(),
        lambda: torch.autograd.set_detect_anomaly(True),
        lambda: torch.autograd.set_multithreading_enabled(False),
    ],
)
def test_a_context_reaches_the_graph_and_is_left_on_an_error(block):
    def model(x):
        with block():
            return x.view(8), seen_by_a_kernel(), 1 if backends.mkldnn.enabled else 0

    before = seen_by_a_kernel()
    graph = agree(model, POSITIVE)
    assert graph(POSITIVE)[1] != before
    with pytest.raises(RuntimeError, match="shape"):
        graph(torch.ones(3))
    assert seen_by_a_kernel() == before


@case
def autocast_query_of_one_device(x):
    with torch.autocast("cpu"):
        return x + 1 if torch.is_autocast_cpu_enabled() else x


@case
def old_autocast_class_has_its_own_default_dtype(x):
    with torch.autocast("cpu", dtype=torch.float16), torch.cpu.amp.autocast():
        return x @ x.T


@case
def seed_is_read_on_each_call(x):
    return x + torch.initial_seed()


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_what_acts_on_a_device_is_a_node():
    def model(x):
        torch.cuda.manual_seed_all(3)
        torch.cuda.empty_cache()
        return x

    assert operations(astfx.symbolic_trace(model)) == ["manual_seed_all", "empty_cache"]


class NegatingDispatch(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return torch.neg(function(*args, **(kwargs or {})))


class NegatingFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return torch.neg(function(*args, **(kwargs or {})))


def sine_under(mode, x):
    with mode():
        return x.sin()


@pytest.mark.parametrize(
    ("mode", "reason"),
    [
        (NegatingDispatch, "enters a TorchFunctionMode or a TorchDispatchMode"),
        (NegatingFunctions, "enters a TorchFunctionMode or a TorchDispatchMode"),
        (torch._C.DisableTorchFunction, "switches a setting"),
    ],
)
def test_a_function_that_enters_a_mode_stays_opaque_and_torch_is_left_as_it_was(mode, reason):
    depths = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    agree(lambda x: sine_under(mode, x) + 1, POSITIVE, notes=["opaque"])
    agree(lambda x: sine_under(mode, x), POSITIVE, strict=True, refused=reason)
    assert (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()) == depths
