"""`astfx.export`: the program agrees with eager on other sizes and arms than the example's."""

import dataclasses
import random
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import astfx
from astfx.passes import LoweringError
from tests.deployment.exporting import Settle, Writer, assert_agrees, exported, prompts, scaled, sized

pytestmark = pytest.mark.filterwarnings("error::astfx.TraceWarning")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


# Sizes


class Fit(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Conv1d(2, 2, 6)

    def forward(self, x):
        return self.wide(x).mean(-1) if x.size(-1) >= 6 else x.mean(-1)


@pytest.mark.parametrize("shapes", [[(2, 2, 9), (1, 2, 6), (2, 5, 3)], [(1, 2, 3), (2, 2, 9), (2, 2, 1)]])
def test_what_an_arm_needs_of_a_size_stays_in_that_arm(shapes):
    exported(Fit(), sized(*shapes))


def test_an_arms_needs_stay_in_it_when_the_program_is_traced_again():
    def one_token(x):
        return x.reshape(x.size(0), 4) * 2 if x.size(1) == 1 else x.mean(1) + x[:, 1:].sum(1)

    calls = sized((2, 5, 4), (1, 1, 4), (2, 2, 7))
    assert_agrees(exported(one_token, calls).run_decompositions({}).module(), one_token, calls)


def test_what_a_loops_body_needs_is_not_asked_of_a_call_that_skips_it():
    def weighted(x):
        large, total = x[x > 1], x.sum()
        for i in range(large.size(0)):
            total = total + large.max() * large[i]
        return total

    program = exported(weighted, [(torch.tensor([2.0, 0.0, 3.0]),), (torch.zeros(4),)])
    assert str(program).count("higher_order.while_loop(") == 1


def test_sizes_of_one_vary():
    exported(lambda x: x.transpose(0, 1).reshape(-1, x.size(2)).sum(0), sized((1, 1, 4), (3, 5, 4), (2, 1, 4)))


def test_declared_sizes_vary_within_their_ranges_and_the_others_are_fixed():
    rows = Dim("rows", max=5)
    example = torch.ones(2, 3), torch.ones(2)
    run = astfx.export(lambda x, y: x.sum() + y.sum(), example, dynamic_shapes=[{0: rows}, {0: rows}]).module()
    assert run(torch.ones(1, 3), torch.ones(1)) == 4
    for wrong in ((6, 3), 6), ((2, 4), 2), ((2, 3), 3):
        with pytest.raises((AssertionError, RuntimeError)):
            run(*map(torch.ones, wrong))


def test_a_size_that_would_change_a_rank_raises():
    with pytest.warns(astfx.TraceWarning, match="squeeze"):
        run = astfx.export(lambda x: x.sum(1, keepdim=True).squeeze(0), (torch.ones(3, 2),)).module()
    assert run(torch.ones(4, 2)).shape == (4, 1)
    with pytest.raises(RuntimeError, match="squeeze"):
        run(torch.ones(1, 2))


# Loops and branches


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(3, 5)

    def forward(self, frames):
        h = c = frames.new_zeros(frames.size(1), 5)
        seen = []
        for t in range(frames.size(0)):
            h, c = self.cell(frames[t], (h, c))
            seen.append(h)
        return torch.stack(seen)


def test_a_cell_loop_stacks_its_outputs():
    exported(Reader(), sized((4, 2, 3), (1, 1, 3), (9, 3, 3)))


def test_proposals_for_each_image():
    nms = pytest.importorskip("torchvision").ops.nms

    def proposals(boxes, scores):
        return torch.cat([own[nms(own, rated, 0.3)[:4]] for own, rated in zip(boxes, scores)])

    corners = [torch.rand(images, count, 2) * 20 for images, count in ((2, 9), (1, 1), (5, 4))]
    exported(proposals, [(torch.cat([each, each + 8], -1), torch.rand(each.shape[:2])) for each in corners])


def test_recurrent_layers_take_any_length():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.lstm = nn.GRU(4, 3, batch_first=True, bidirectional=True), nn.LSTM(6, 4, proj_size=2)

        def forward(self, x):
            return self.lstm(self.gru(x)[0])

    exported(Tagger(), sized((2, 5, 4), (1, 1, 4), (3, 9, 4)))


def test_autocast_in_an_arm():
    class Mixed(Settle):
        def forward(self, x):
            if x.abs().max() < 10:
                with torch.autocast("cpu", torch.bfloat16):
                    x = self.mix(x).float()
            return x + 1

    exported(Mixed(), scaled(1, 100))


def test_attention_after_a_branch_that_reshapes():
    def attend(q):
        packed = q.reshape(-1, 1, 2, 4) if q.size(2) == 1 else q
        mask = torch.ones(q.size(2), q.size(2), dtype=torch.bool).tril()
        keys = q[:, :1] if q.size(2) == 1 else q
        return F.scaled_dot_product_attention(packed, keys, keys, mask).reshape(q.shape)

    exported(attend, sized((2, 2, 5, 4), (3, 2, 1, 4), (1, 2, 7, 4)))


def test_a_size_of_one_that_is_broadcast_and_an_argument_called_inf():
    exported(lambda x, inf: (x * inf).clamp(max=torch.inf), [(torch.randn(n, 3), torch.randn(n, 1)) for n in (2, 4)])


def test_padding_that_the_example_does_not_need():
    def padded(x):
        canvas = x.new_zeros(x.size(0), (x.size(1) + 3) // 4 * 4)
        canvas[:, : x.size(1)].copy_(x)
        return canvas

    exported(padded, sized((2, 8), (3, 5)))


def test_idle_experts_are_skipped():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))

        def forward(self, x):
            choice, out = x.argmax(1), torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                if (mine := choice == number).any():
                    out[mine] += expert(x[mine])
            return out

    exported(Mixture(), [(torch.eye(2)[rows],) for rows in ([0, 0], [1], [1, 0, 1])])


def test_a_branchs_result_keeps_its_strides():
    def model(x):
        y = x.t() if x.sum() > 0 else x.t() * 2
        return y.t().view(-1)

    exported(model, [(torch.rand(3, 4),), (-torch.rand(2, 5),), (torch.rand(3, 1),)])


def test_a_loop_that_grows_without_a_bound_needs_max_rounds():
    def sums(x):
        while x[-1] < 10:
            x = torch.cat([x, x.sum(0, keepdim=True)])
        return x

    with pytest.raises(LoweringError, match="max_rounds"):
        astfx.export(sums, (torch.tensor([3.0]),))
    run = exported(sums, [(torch.tensor([3.0]),), (torch.tensor([0.5, 0.75]),)], max_rounds=4).module()
    with pytest.raises(RuntimeError, match="max_rounds"):
        run(torch.tensor([0.1]))


def test_checks_stay_with_their_messages():
    def careful(x):
        assert x.size(0) > 1, "two rows"
        if x.max() > 50:
            raise ValueError("too large")
        return x.std(0)

    run = exported(careful, sized((2, 3), (4, 1))).module()
    for x, message in (torch.ones(1, 3), "two rows"), (torch.full((2, 3), 99.0), "ValueError: too large"):
        with pytest.raises(RuntimeError, match=message):
            run(x)


# State


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.past, self.calls = nn.Buffer(torch.zeros(6)), 0

    def forward(self, chunk):
        self.past, self.calls = torch.cat([self.past[2:], chunk]), self.calls + 1
        return self.past.sum() * self.calls


def test_state_is_buffers_of_the_programs_own():
    model, calls = Echo(), sized(2, 2, 2, 2)
    assert_agrees(astfx.export(model, calls[0], dynamic_shapes={}).module(), Echo(), calls)
    assert model.calls == 0 and not model.past.any()


def test_state_that_grows_is_named():
    class Growing(Echo):
        def forward(self, chunk):
            self.past = torch.cat([self.past, chunk])
            return self.past.numel()

    with pytest.warns(astfx.TraceWarning, match="past"):
        run = astfx.export(Growing(), (torch.ones(2),)).module()
    assert [run(torch.ones(3)), run(torch.ones(3))] == [9, 9]


@pytest.mark.parametrize(
    "write", [lambda x, mean, var: F.batch_norm(x, mean, var, training=True), lambda x, mean, var: mean.data.add_(1)]
)
def test_a_write_in_an_arm_that_bumps_no_version(write):
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.var = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.ones(3))

        def forward(self, x):
            if x.sum() > 0:
                write(x, self.mean, self.var)
            return x + self.mean

    calls = [(torch.rand(2, 3) * sign,) for sign in (1, -1, 1)]
    assert_agrees(exported(Tracking(), calls).run_decompositions({}).module(), Tracking(), calls)


# Arguments and results


@dataclasses.dataclass
class Cache:
    keys: list
    mode: str = "sum"


@dataclasses.dataclass
class Step:
    total: torch.Tensor
    cache: Cache


def step(x, cache):
    cache.keys[0] = torch.cat([cache.keys[0], x])
    return Step(cache.keys[0].sum(), cache)


def test_objects_need_no_registration():
    program = astfx.export(step, (torch.ones(1),), {"cache": Cache([torch.ones(2)])})
    assert program.graph_signature.user_inputs == ("x", "cache_keys_0")
    run, cache = program.module(), Cache([torch.ones(1)])
    results = [run(torch.ones(2), cache=cache) for _ in range(2)]
    assert [type(each) for each in results] == [Step, Step] and [each.total for each in results] == [3, 5]
    with pytest.raises(astfx.GuardError, match="mode"):
        run(torch.ones(2), cache=Cache([torch.ones(1)], "mean"))


def test_a_change_of_an_argument_that_is_lost_is_named():
    with pytest.warns(astfx.TraceWarning, match="its argument cache"):
        astfx.export(lambda x, cache: step(x, cache).total, (torch.ones(1), Cache([torch.ones(2)])), check=False)


def test_a_saved_program_needs_neither_astfx_nor_the_model(tmp_path):
    model, calls = Writer(), prompts()
    torch.export.save(exported(model, calls, check=True), tmp_path / "writer.pt2")
    torch.export.save(astfx.export(step, (torch.ones(1), Cache([torch.ones(2)]))), tmp_path / "step.pt2")
    torch.save([(call, model(*call)) for call in calls], tmp_path / "calls.pt")
    script = """
import sys, torch
sys.modules["astfx"] = sys.modules["tests"] = None
run = torch.export.load("writer.pt2").module()
assert all(torch.equal(run(*call), wanted) for call, wanted in torch.load("calls.pt"))
assert torch.export.load("step.pt2").module()(torch.ones(3), {"keys": [torch.ones(1)]})["total"] == 4
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    weights = [name for name in zipfile.ZipFile(tmp_path / "writer.pt2").namelist() if "/weights/weight_" in name]
    assert len(weights) == 2  # the tied weight and the bias


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.settle = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), Settle()

    def forward(self, x):
        return self.settle(self.first(x) * 9)


def test_nodes_keep_their_modules_and_lines():
    model, calls = Blocks(), scaled(1, -3)
    program = exported(model, calls)
    assert program.state_dict.keys() == model.state_dict().keys()
    linears = program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    assert [list(node.meta["nn_module_stack"].values()) for node in linears][0] == [
        ("", f"{__name__}.Blocks"),
        ("first", "torch.nn.modules.container.Sequential"),
        ("first.0", "torch.nn.modules.linear.Linear"),
    ]
    assert "self.mix(x)" in linears[1].meta["stack_trace"]
    unflattened = torch.export.unflatten(program)
    assert isinstance(unflattened.settle.mix, nn.Module)
    assert_agrees(unflattened, model, calls)


# Refusals


def sometimes_none(x):
    return x if x.sum() > 0 else None


def text(x):
    return f"{x.sum().item()}"


def handling(x):
    try:
        return torch.linalg.cholesky(x)
    except RuntimeError:
        return x


def drawing(x):
    return x * random.random()


@pytest.mark.parametrize("model", [sometimes_none, text, handling, drawing])
def test_a_refusal_has_the_models_line_and_a_fix(model):
    with pytest.raises(LoweringError, match=r"(?s)test_export\.py:\d+.*Fix: "):
        astfx.export(model, (torch.eye(2),))


def test_a_model_that_only_torch_takes_gets_torchs_program():
    with pytest.warns(astfx.TraceWarning, match="torch.export alone"):
        run = astfx.export(lambda x: x * 2 if x.size(0) > 2 else None, (torch.ones(4),)).module()
    assert run(torch.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises((AssertionError, RuntimeError)):
        run(torch.ones(2))


def test_a_program_goes_on_to_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, calls = Settle(), scaled(9, 0.1, -200)
    proto = torch.onnx.export(exported(model, calls), dynamo=True, verbose=False).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    assert_agrees(lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model, calls)


def test_a_draw_in_a_call_that_is_not_traced_is_refused():
    def jitter(x):
        return x + random.random()

    graph = astfx.symbolic_trace(lambda x: jitter(x), leaf_functions=(jitter,))
    with pytest.raises(LoweringError, match="draw"):
        astfx.export(graph, (torch.ones(2),), check=False)


def test_a_loop_whose_first_iteration_is_peeled_writes_into_a_result():
    def discounted(x):
        result, total = torch.zeros_like(x), 0
        for step in range(len(x)):
            total = x[step] + 0.9 * total
            result[step] = total
        return result

    exported(discounted, sized((5, 6), (1, 3), (8, 2)))


def test_an_arm_uses_an_int_that_comes_from_a_float():
    def rolled(x):
        count = int(x.sum().item() * 3)
        return x.roll(count, 0) if count % 3 == 1 else x.flip(0)

    exported(rolled, [(torch.tensor(each),) for each in ([0.1, 0.3], [0.5, 0.1, 0.2], [1.0, 2.0, -0.5])])


@pytest.mark.skipif(shutil.which("g++") is None, reason="AOTInductor needs a C++ compiler")
@pytest.mark.skipif(torch.__version__ < "2.10", reason="Inductor fails to plan the memory of a loop")
def test_a_growing_loop_runs_when_compiled_ahead_of_time(tmp_path):
    model, calls = Writer().eval(), prompts()
    program = astfx.export(model, calls[0], check=False)
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "writer.pt2"))
    assert_agrees(torch._inductor.aoti_load_package(package), model, calls)


def test_a_bool_is_compared_as_a_number():
    def counted(x):
        return x * 2 if bool(x.sum() > 0) < len(x) - 1 else -x

    exported(counted, [(torch.full((rows,), value),) for rows in (2, 1, 3) for value in (1.0, -1.0)])


def test_a_size_of_one_that_is_broadcast_to_two_stays_one():
    exported(lambda x: x.expand(2, -1) + torch.arange(2).unsqueeze(1), sized((1, 3), (1, 5)))


def test_sizes_that_come_from_a_long_formula_in_floats():
    def letterbox(image):
        height, width = image.shape[-2:]
        scale = min(12 / min(height, width), 16 / max(height, width))
        small = F.interpolate(image, (int(height * scale), int(width * scale)), mode="bilinear")
        return F.avg_pool2d(F.pad(small, (0, -small.size(-1) % 4, 0, -small.size(-2) % 4)), 2)

    exported(letterbox, sized((2, 2, 9, 20), (1, 2, 30, 17), (3, 1, 8, 8)))


def test_a_list_that_may_be_empty_is_joined():
    def joined(x):
        parts = []
        if x.sum() > 0:
            parts.append(x * 2)
        return torch.cat(parts) + 1

    program = exported(joined, [(torch.ones(2, 3),), (torch.ones(4, 1),)])
    with pytest.raises(RuntimeError, match="non-empty"):
        program.module()(-torch.ones(2, 3))
