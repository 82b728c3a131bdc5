import copy
import io
import pickle
import random
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

from astfx.ir import checks, modes, ops, regions, saving
from tests.ir.building import GATED_INPUTS, assert_agree, body, build, gated, targets

STORED = Path(__file__).with_name("data") / "format_1.pt"


def through_pickle(module):
    return pickle.loads(pickle.dumps(module))


def through_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIERS = [copy.deepcopy, through_pickle, through_torch_save]


def stateful():
    """The graph in `data/format_1.pt`. That file stays as it is: it stands for what users have saved."""

    def forward(g, x: Tensor, *, scale: float = 2.0) -> Tensor:
        g(checks.guard_argument, x, "x", type="Tensor", rank=2)
        g(ops.write_state, g.root(), "calls", g(ops.read_state, g.root(), "calls") + 1)
        g.get("total").add_(1)
        mode = g(modes.enter_mode, "no_grad")
        y = x.view(g(torch.Size, [-1, 3]))[..., 0:3] * g.get("total") + g(torch.rand, 3)
        g(modes.exit_mode, mode)
        y = g.branch(y.sum() > 0, lambda g, y, act: (g.leaf(act, y),), lambda g, y, act: (-y,), y, g.get("act"))[0]
        y = g.loop(y.sum() < 50, lambda g, y: ((y * 2).sum() < 50, y * 2 + 1), (y.abs(),))[0]
        y = g.region(regions.Try(body(lambda g, y: (y + 1,)), 1), y)[1]
        return y * scale * g(ops.read_state, g.root(), "calls")

    return build(forward, {"total": torch.zeros(1)}, calls=0, act=nn.Tanh())


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_has_the_same_nodes_and_its_own_state(copier):
    module = stateful()
    module.meta["note"] = "kept"
    next(iter(module.graph.nodes)).meta["stack_trace"] = "here"
    twin = copier(module)
    assert twin.code == module.code and targets(twin) == targets(module) and twin.meta["note"] == "kept"
    assert [(n.type, n.meta) for n in twin.graph.nodes] == [(n.type, n.meta) for n in module.graph.nodes]
    assert twin.total == 0
    assert_agree(twin, module)
    assert twin.calls == module.calls == len(GATED_INPUTS)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_draws_from_the_shared_generator(copier):
    twin = copier(build(lambda g: g(random.random)))
    random.seed(3)
    assert twin() == random.Random(3).random()


@pytest.mark.parametrize("copier", COPIERS)
def test_tied_weights_stay_tied(copier):
    module = gated()
    module.b.weight = module.a.weight
    twin = copier(module)
    assert twin.a.weight is twin.b.weight is not module.a.weight


def test_deepcopy_keeps_shared_storage():
    flat = torch.zeros(4)
    twin = copy.deepcopy(build(lambda g: g.get("a"), a=nn.Parameter(flat[:3]), b=nn.Parameter(flat[1:])))
    twin.a.data.fill_(1)
    assert twin.b.tolist() == [1, 1, 0] and not flat.any()


@pytest.mark.parametrize("copier", COPIERS)
def test_old_weight_norm(copier):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = build(lambda g, x: g.run("layer", x), layer=nn.utils.weight_norm(nn.Linear(3, 3)))
    assert_agree(copier(module), module)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.eye(2).to_sparse_csr(),
        lambda: torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.qint8),
        lambda: nn.Parameter(torch.empty(2, 2, device="meta")),
    ],
)
def test_deepcopy_of_unusual_tensors(make):
    module = build(lambda g: g.get("held"), held=make())
    twin = copy.deepcopy(module)()
    assert twin is not module.held and type(twin) is type(module.held)
    torch.testing.assert_close(twin, module.held)


def test_the_stored_file_of_format_1_loads():
    assert_agree(torch.load(STORED, weights_only=False), stateful())


def test_a_fresh_process_loads_without_the_tracer():
    script = (
        "import sys, torch; module = torch.load(sys.argv[1], weights_only=False); module(torch.ones(2, 3));"
        "print(module.calls, [name for name in ('libcst', 'astfx.capture', 'astfx.rewriting') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", script, STORED], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "1 []"


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saving, "FORMAT_VERSION", saving.FORMAT_VERSION + 1)
        saved = pickle.dumps(gated())
    with pytest.raises(pickle.UnpicklingError, match="saved in format 2.*upgrade astfx"):
        pickle.loads(saved)
