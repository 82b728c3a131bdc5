"""`export_onnx`, judged in onnxruntime. Most tests switch its own check off, and compare on other calls themselves."""

import dataclasses
import importlib.util
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import astfx
from astfx.passes import LoweringError
from tests.deployment.in_onnxruntime import agrees, runner

onnxruntime = pytest.importorskip("onnxruntime")
onnxscript = pytest.importorskip("onnxscript")
onnx = pytest.importorskip("onnx")

R, T = torch.randn, torch.tensor


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def operators(program):
    return [node.op_type for node in program.model.graph.all_nodes()]


def names(values):
    return [each.name for each in values]


# Loops


def test_a_cell_loop_stacks_its_outputs():
    cell = nn.LSTMCell(3, 5)

    def read(frames):
        h = c = frames.new_zeros(frames.size(1), 5)
        seen = []
        for t in range(frames.size(0)):
            h, c = cell(frames[t], (h, c))
            seen.append(h)
        return torch.stack(seen)

    program = agrees(read, *[(R(n, b, 3),) for n, b in ((4, 1), (1, 2), (9, 3))])
    assert operators(program).count("Loop") == 1


def test_a_scan_writes_into_its_output():
    def scan(u):
        state, y = u.new_zeros(u.size(0), 4), torch.zeros_like(u)
        for t in range(u.size(1)):
            state = 0.5 * state + u[:, t]
            y[:, t] = state
        return y

    agrees(scan, *[(R(b, n, 4),) for b, n in ((2, 5), (3, 11), (1, 1), (2, 0))])


def test_tokens_grow_without_a_bound():
    def write(tokens):
        while tokens.sum() < 100:
            tokens = torch.cat([tokens, tokens[:, -1:] + 1], 1)
        return tokens

    agrees(write, (T([[1, 2]]),), (T([[0], [-9]]),), (T([[200]]),))


def test_sizes_that_start_equal_and_grow_apart():
    def grow(a):
        b = a
        for _ in range(a.size(0)):
            a, b = torch.cat([a, a[:1]]), torch.cat([b, b])
        return a.size(0) * 1000 + b.size(0), b

    agrees(grow, (R(2),), (R(1),), (R(3),))


def test_a_loop_over_timesteps():
    signal, net = torch.linspace(0.99, 0.3, 10), nn.Conv2d(2, 2, 3, padding=1)

    def sample(x, timesteps):
        for index, t in enumerate(timesteps):
            then = signal[timesteps[index + 1]] if index + 1 < len(timesteps) else torch.ones(())
            x = then.sqrt() * (x - net(x + t / 10)) / signal[t].sqrt()
        return x

    agrees(sample, *[(R(1, 2, 4, 4), T(steps)) for steps in ([9, 5, 1], [8], [9, 7, 5, 3, 1])])


def test_nms_for_each_image():
    nms = pytest.importorskip("torchvision").ops.nms

    def propose(boxes, scores):
        return torch.cat([own[nms(own, weights, 0.3)[:4]] for own, weights in zip(boxes, scores)])

    def batch(count):
        corner = torch.rand(count, 9, 2) * 20
        return torch.cat([corner, corner + 5 + torch.rand(count, 9, 2) * 10], 2), torch.rand(count, 9)

    agrees(propose, batch(2), batch(1), batch(5))


def test_a_whole_generate(tmp_path):
    transformers = pytest.importorskip("transformers")
    from examples.generate_onnx import decode, export

    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=32, initializer_range=0.5)
    model, options = transformers.GPT2LMHeadModel(config).eval(), dict(max_new_tokens=6, eos_token_id=3, pad_token_id=0)
    export(model, tmp_path / "generate.onnx", **options)
    for mask in (T([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]]), T([[1]])):
        ids = torch.randint(4, 32, mask.shape) * mask
        wanted = model.generate(input_ids=ids, attention_mask=mask, **options)
        assert decode(tmp_path / "generate.onnx", ids.numpy(), mask.numpy()).tolist() == wanted.tolist()


# Branches and sizes


def test_idle_experts_are_in_the_file():
    experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def mix(x):
        choice, out = x.argmax(1), torch.zeros_like(x)
        for number, expert in enumerate(experts):
            if (mine := choice == number).any():
                out[mine] += expert(x[mine])
        return out

    agrees(mix, *[(R(len(picks), 3) + 9 * F.one_hot(T(picks), 3),) for picks in ([0, 0], [1, 2], [2, 0, 1, 1])])


def pad_or_trim(x):
    n = x.size(1)
    if n < 8:
        x = torch.cat([x, x.new_zeros(x.size(0), 8 - n)], 1)
    if n > 8:
        x = x[:, :8]
    return x


def one_token(x):
    return x.reshape(x.size(0)) * 2 if x.size(1) == 1 else x.mean(1)


def needs_four(x):
    return x @ torch.ones(4, 2) if x.sum() > 0 else x[:, :2] * x.size(1)


@pytest.mark.parametrize("model", [pad_or_trim, one_token, needs_four])
def test_what_an_arm_needs_stays_in_that_arm(model):
    agrees(model, (torch.rand(2, 4),), *[(-torch.rand(2, n),) for n in (1, 3, 8, 20)])


def test_an_axis_that_a_branch_chooses():
    def model(x):
        x = x[None] if x.size(0) > 2 else x
        dim = x.dim()
        return torch.stack([x, -x], dim).flatten()

    agrees(model, (R(3),), (R(2),))


def test_sizes_vary_from_an_example_of_size_one():
    model = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    program = agrees(model, (R(1, 1, 1, 5),), (R(3, 1, 7, 2),))
    assert [size if type(size) is int else "any" for size in program.model.graph.inputs[0].shape] == [
        "any",
        1,
        "any",
        "any",
    ]


@pytest.mark.parametrize("example", [(R(2, 3), R(2, 3)), (R(2, 3), R(1, 3))], ids=["equal", "broadcast"])
def test_either_operand_may_be_broadcast(example):
    agrees(lambda a, b: (a + b) / (a + b).size(0) * b.size(0), example, (R(1, 3), R(4, 1)), (R(5, 2), R(1, 2)))


def test_python_numbers_keep_their_meaning():
    def numbers(x):
        n, top = x.size(0), x.max().item()
        return (3 - n) // 2, (3 - n) % 4, int(n * 0.7 * 10), top / 3, top == top, math.ceil(n / 3), 7

    agrees(numbers, (R(2),), (R(6),), (R(3),), (T([math.nan]),))


def test_an_int_argument_may_vary():
    agrees(lambda x, n: x[:n].sum() * n, (R(5), 2), (R(4), 3), dynamic_shapes=({0: Dim.AUTO}, Dim.AUTO))


# Operators


def through_views(x):
    y = x.clone()
    row, flat = y[0], y.view(-1)
    y[:, 1] = 3
    y.t()[0] += 1
    row.mul_(2)
    y[1:, ::2] = x[0, :1]
    y.diagonal().neg_()
    y.split(1, 1)[1].add_(x[:, :1])
    return y, row, flat.sum()


def rare_operators(x):
    ranks = torch.searchsorted(x[0].sort().values, x, right=True)
    same = torch.equal(x, x.t()), torch.equal(x, x + 0), torch.allclose(x, x + 1)
    return x.median(), *x.median(1), x.masked_select(x[0] > 0), torch.isin(ranks, T([0, 2])), ranks, same


def on_bools_and_no_elements(x):
    up, none = x > 0, x[x > 99]
    logic = torch.where(up, x > 1, x < -1), up + (x < -1), up.masked_fill(x < -1, True), (x * 9).long().relu()
    return *logic, none.mean(), none.var(), (none > 0).any(), x[up].mean(), torch.linspace(-1, 2, x.size(0))


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("model", [through_views, rare_operators, on_bools_and_no_elements])
def test_operators(model):
    agrees(model, (R(3, 3),), (R(4, 3),), dynamic_shapes=({0: Dim.AUTO},))


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": T([[True], [False], [True]])}], ids=str)
def test_attention_with_groups_and_masks(options):
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k + 1, enable_gqa=True, **options)

    agrees(attend, (R(2, 4, 3, 8), R(2, 2, 5, 8)), (R(1, 4, 3, 8), R(1, 2, 1, 8)))


def test_a_tiny_constant_is_not_taken_for_zero():
    agrees(lambda x: (x + 1e-9).log(), (torch.zeros(2),))


def test_a_recurrent_layer_takes_any_length():
    program = agrees(nn.GRU(3, 2, batch_first=True).eval(), (R(2, 5, 3),), (R(1, 9, 3),))
    assert "GRU" in operators(program)


def test_a_missing_operator_is_named_and_can_be_supplied():
    def model(x):
        return torch.nextafter(x, -x)

    with pytest.raises(LoweringError, match=r"(?s)operator .*nextafter.*test_onnx.py:\d+: return torch.next.*Fix: "):
        astfx.export_onnx(model, (R(3),))
    table = {torch.ops.aten.nextafter.default: lambda a, b: onnxscript.opset18.Identity(a)}
    agrees(model, (R(3),), (R(5),), custom_translation_table=table)


# Checks


def checked(x):
    assert x.size(0) < 5, "too many rows"
    for row in x:
        if row.sum() > 100:
            raise ValueError("too large")
    return x * 2


@pytest.mark.parametrize(("x", "message"), [(R(5, 2), "too many rows"), (T([[1.0, 1], [99, 2]]), "too large")])
def test_the_models_checks_fail_at_run_time(x, message):
    with pytest.raises(Exception, match=f"{message} .test_onnx.py:"):
        runner(agrees(checked, (R(2, 2),), (R(4, 3),)))(x)


def test_a_check_before_a_loop_keeps_it_from_running_for_ever():
    def count(x):
        assert x > 0, "not positive"
        while x < 100:
            x = x * 2
        return x

    with pytest.raises(Exception, match="not positive"):
        runner(agrees(count, (T(3.0),)))(T(0.0))


def test_what_torch_assumes_of_a_size_is_checked():
    run = runner(agrees(lambda x: x.narrow(0, 2, 3), (R(6),), (R(8),)))
    with pytest.raises(Exception, match="the sizes must satisfy"):
        run(R(4))  # `Slice` would just give fewer


@pytest.mark.parametrize("sizes", [(9, 9), (1, 1), (3, 4)], ids=["above", "below", "unequal"])
def test_declared_sizes_are_checked(sizes):
    n = Dim("n", min=2, max=8)
    program = agrees(lambda a, b: a.sum() + b.sum(), (R(3), R(3)), (R(8), R(8)), dynamic_shapes=({0: n}, {0: n}))
    assert [str(each.shape) for each in program.model.graph.inputs] == ["[n]", "[n]"]
    with pytest.raises(Exception, match="the sizes must satisfy"):
        runner(program)(*map(R, sizes))


def test_shifted_windows_at_other_sizes():
    swin = pytest.importorskip("torchvision").models.swin_transformer
    block = swin.ShiftedWindowAttention(4, [3, 3], [1, 1], 1).eval()
    agrees(block, (R(1, 6, 6, 4),), (R(2, 3, 7, 4),), (R(1, 2, 2, 4),))


# Names, weights and state


@dataclasses.dataclass
class Pair:
    ids: torch.Tensor
    extra: dict


def test_inputs_and_outputs_have_the_models_names():
    def model(batch, scale, *, mask):
        return Pair(batch.ids * scale, {"mask": mask, "the sum": batch.extra["w"].sum()})

    pair, mask = Pair(T([1, 2]), {"w": R(2)}), T([True])
    program = astfx.export_onnx(model, (pair, 3), {"mask": mask})
    assert names(program.model.graph.inputs) == ["batch_ids", "batch_extra_w", "mask"]
    assert names(program.model.graph.outputs) == ["ids", "extra_mask", "extra_the_sum"]
    assert program(pair, 3, mask=mask)[0].tolist() == [3, 6]
    with pytest.raises(astfx.GuardError, match="was 3 at export"):
        program(pair, 4, mask=mask)


def test_a_fixed_number_in_a_dataclass_is_an_output():
    assert [each.tolist() for each in astfx.export_onnx(lambda x: Pair(7, {"x": -x}), (T([1]),))(T([2]))] == [7, [-2]]


def test_names_can_be_given():
    program = astfx.export_onnx(nn.Linear(2, 2), (R(2),), input_names=["weight"], output_names=["out"])
    assert names([*program.model.graph.inputs, *program.model.graph.outputs]) == ["weight", "out"]
    with pytest.raises(ValueError, match="would have the name 'a'"):
        astfx.export_onnx(nn.ReLU(), (R(2),), input_names=["a"], output_names=["a"])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)
        self.second.weight = self.first.weight

    def forward(self, x):
        x = self.first(x)
        while x.abs().max() > 0.1:
            x = self.second(x) / 2 if x.sum() > 0 else self.first(x) / 3
        return x


def test_a_weight_is_stored_once():
    program = agrees(Tied().eval(), (R(1, 2, 64),), (R(2, 1, 64) * 9,))
    weights = [each.const_value for graph in program.model.graphs() for each in graph.initializers.values()]
    assert sum(each.size >= 64 * 64 for each in weights) == 1


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("past", torch.zeros(6))

    def forward(self, chunk):
        window = torch.cat([self.past[2:], chunk])
        self.past.copy_(window)
        return window.sum()


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.past = torch.zeros(0)

    def forward(self, chunk):
        self.past = torch.cat([self.past, chunk])
        return self.past.sum()


@pytest.mark.parametrize("cls", [Echo, Keeper])
def test_state_is_reset_with_a_warning(cls):
    with pytest.warns(astfx.TraceWarning, match="present value of past"):
        run = runner(astfx.export_onnx(cls(), (R(2),)))
    assert [run(torch.ones(2))[0].item() for _ in range(2)] == [2, 2]


@pytest.mark.parametrize("cls", [Echo, Keeper])
def test_state_as_inputs_and_outputs(cls):
    program, model = astfx.export_onnx(cls(), (R(2),), state="io"), cls()
    assert names([*program.model.graph.inputs, *program.model.graph.outputs]) == [
        "chunk",
        "past",
        "output",
        "past_next",
    ]
    run, (past,) = runner(program), program.initial_state
    for chunk in R(5, 2):
        total, past = run(chunk, past)
        torch.testing.assert_close(total, model(chunk))


def test_a_changed_argument_is_named():
    with pytest.warns(astfx.TraceWarning, match="changes x in place"):
        astfx.export_onnx(lambda x: x.add_(1) * 2, (R(2),))


def test_the_check_allows_for_a_saturated_sigmoid():
    assert astfx.export_onnx(lambda x: (x - 18).sigmoid(), (torch.zeros(2),))(T([18.0]))[0].tolist() == [0.5]


def test_random_numbers_are_drawn_at_run_time():
    run = runner(astfx.export_onnx(lambda x: (x + torch.rand_like(x), x * 2), (R(9),)))
    assert not torch.equal(run(torch.ones(9))[0], run(torch.ones(9))[0])


def test_a_cache_in_a_model_output_is_there_once():
    transformers = pytest.importorskip("transformers")

    def model(x):
        cache = transformers.DynamicCache()
        cache.update(x, -x, 0)
        return transformers.modeling_outputs.BaseModelOutputWithPast(last_hidden_state=x * 2, past_key_values=cache)

    outputs = names(astfx.export_onnx(model, (R(1, 2, 3, 4),)).model.graph.outputs)
    assert [name.rpartition("_")[2] for name in outputs] == ["state", "keys", "values"]


# Files and errors


def test_a_draw_in_a_call_that_is_not_traced_is_refused():
    def jitter(x):
        return x + random.random()

    graph = astfx.symbolic_trace(lambda x: jitter(x), leaf_functions=(jitter,))
    with pytest.raises(LoweringError, match="draw"):
        astfx.export_onnx(graph, (R(2),), check=False)


def test_a_refused_model_that_torch_takes_keeps_the_examples_path():
    with pytest.warns(astfx.TraceWarning, match="only the example's path"):
        run = runner(agrees(lambda x: (x, x * 2 if x.size(0) > 2 else None), (R(3),), (R(5),)))
    with pytest.raises(Exception, match="the sizes must satisfy"):
        run(R(2))


def test_external_data(tmp_path):
    model, x = Tied().eval(), R(1, 2, 64)
    astfx.export_onnx(model, (x,), f=tmp_path / "net.onnx", external_data=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.onnx", "net.onnx.data"]
    assert (tmp_path / "net.onnx").stat().st_size < 64 * 64 * 4
    onnx.checker.check_model(tmp_path / "net.onnx", full_check=True)
    torch.testing.assert_close(runner(tmp_path / "net.onnx")(x)[0], model(x))


def test_a_wrong_file_is_not_left_on_disk(tmp_path):
    path, wrong = tmp_path / "net.onnx", {torch.ops.aten.sin.default: lambda x: onnxscript.opset18.Cos(x)}
    path.write_text("old")

    def model(x):
        return x.sin() if x.max() > 50 else x

    with pytest.raises(LoweringError, match="fails its check"):
        astfx.export_onnx(model, (R(3),), f=path, custom_translation_table=wrong)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
    astfx.export_onnx(model, (R(3),), f=path)
    torch.testing.assert_close(runner(path)(T([60.0]))[0], T([60.0]).sin())


@pytest.mark.parametrize("version", [18, 23])
def test_opsets(version):
    program = agrees(lambda x: F.gelu(x) if x.sum() > 0 else x, (R(3),), (torch.ones(2),), opset_version=version)
    assert program.model.opset_imports[""] == version


@pytest.mark.parametrize(
    "model", [lambda x: "up" if x.sum() > 0 else "down", lambda x: x if x.sum() > 0 else None, lambda x: None]
)
def test_results_that_cannot_be_expressed(model):
    with pytest.raises(LoweringError, match=r"(?s)ONNX cannot express .*Fix: "):
        astfx.export_onnx(model, (torch.ones(2),))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"state": "keep"}, ValueError, "'reset' or 'io'"),
        ({"opset_version": 11}, ValueError, "from 18 to"),
        ({"f": "nowhere/net.onnx"}, FileNotFoundError, "no folder"),
        ({"external_data": True}, ValueError, "pass f"),
        ({"output_names": "out"}, TypeError, "list of names"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        astfx.export_onnx(nn.ReLU(), (R(2),), **options)


def test_a_missing_extra_is_one_line(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "onnxscript" else find(name))
    with pytest.raises(ImportError, match=r"^the export to ONNX needs onnxscript: pip install 'astfx\[onnx\]'$"):
        astfx.export_onnx(nn.ReLU(), (R(2),))
