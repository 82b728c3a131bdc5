"""Stock passes know nothing of effects. Under `apply_pass` they keep them anyway, or are caught."""

import copy
import operator
import pickle

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.const_fold import split_const_subgraphs
from torch.fx.experimental.optimization import remove_dropout
from torch.testing import assert_close

import astfx
from astfx.ir import modes, ops
from astfx.ir.regions import all_graphs
from astfx.passes import PassError
from tests.programs.stock_passes import optimize, partition, retrace

pytestmark = pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
X = torch.tensor([[0.5, -1.0, 2.0], [3.0, 0.25, -4.0]])


def only_torchs_functions(module):
    return partition(module, lambda node: getattr(node.target, "__module__", None) == "torch")


def all_calls(module):
    return partition(module, lambda node: True)


def collect(x):
    rows = [x[0]]
    for row in x:
        rows.append(row * 2)
    total = torch.stack(rows).sum(0)
    total.clamp_(max=4)
    return total


def frozen(x):
    a = torch.sin(x)
    with torch.no_grad():
        b = torch.cos(a)
    return torch.add(a, b)


def read_twice(x):
    y = torch.neg(x)
    before = torch.sum(y)
    y.view(-1).add_(1)
    return torch.stack([before, torch.sum(y)])


def accumulate(x):
    first, second = torch.zeros(3), torch.zeros(3)
    first.add_(x[0])
    return torch.cat([first, second, torch.ones(3).mul_(x[1])])


def into_scratch(x):
    result = x.new_zeros(2, 2)
    torch.mm(x.detach(), x.detach().t(), out=result)
    return result + 1


def noisy(x):
    return torch.sub(x + torch.randn(3), torch.randn(3)) if x.sum() > 0 else torch.rand(2, 3)


def probing(x):
    try:
        torch.mm(x, x)
    except RuntimeError:
        return torch.neg(x)
    return x


def asking(x):
    with torch.no_grad():
        inside = torch.is_grad_enabled()
    return torch.mul(x, 1 + inside) + torch.is_grad_enabled()


def outcome(function, x):
    x = x.clone().requires_grad_()
    torch.manual_seed(0)
    result = function(x)
    return result, torch.autograd.grad(result.sum(), x) if result.requires_grad else None


@pytest.mark.parametrize("fx_pass", [optimize, only_torchs_functions, all_calls, retrace])
@pytest.mark.parametrize("function", [collect, frozen, read_twice, accumulate, into_scratch, noisy, probing, asking])
def test_a_pass_that_goes_by_data_edges_keeps_the_effects(function, fx_pass):
    result = astfx.apply_pass(astfx.symbolic_trace(function, example_args=(X,)), fx_pass)
    parts = [part for part in result.modules() if isinstance(part, fx.GraphModule)]
    assert not any(node.target is ops.after for part in parts for node in part.graph.nodes)
    for graph in (result, pickle.loads(pickle.dumps(result))):
        for x in (X, -X, X):
            assert_close(outcome(graph, x), outcome(function, x))


def test_the_partitioner_still_fuses_on_both_sides_of_a_mode():
    fused = astfx.apply_pass(astfx.symbolic_trace(frozen), only_torchs_functions)
    assert [len(part.graph.find_nodes(op="call_function", target=torch.cos)) for part in fused.children()].count(1) == 1
    assert len(list(fused.children())) == 3


def test_an_error_leaves_a_mode_that_one_partition_entered():
    def failing(x):
        with torch.no_grad():
            return torch.mm(x, x)

    fused = astfx.apply_pass(
        astfx.symbolic_trace(failing), lambda part: partition(part, lambda node: node.target is modes.enter_mode)
    )
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fused(X)
    assert torch.is_grad_enabled()


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("positions", torch.arange(8.0))
        self.fc = nn.Linear(3, 3)

    def forward(self, x):
        x = x + self.positions[: x.size(1) + 0]
        return self.fc(x) if x.sum() > 0 else x


def test_the_partitioner_finishes_on_a_slice_of_a_buffer():
    model = Positions()
    fused = astfx.apply_pass(astfx.symbolic_trace(model), lambda part: partition(part, lambda node: True))
    assert_close(fused(X), model(X))


def test_a_region_in_a_partition_uses_the_graphs_own_layers():
    model = Positions()
    twin = copy.deepcopy(astfx.apply_pass(astfx.symbolic_trace(model), all_calls)).double()
    assert_close(twin(X.double()), copy.deepcopy(model).double()(X.double()))
    assert model.fc.weight.dtype == torch.float32


def test_constant_folding_still_folds():
    def scaled(x):
        return x * torch.exp(torch.arange(3.0))

    folded = astfx.apply_pass(astfx.symbolic_trace(scaled), split_const_subgraphs)
    assert "exp" not in folded.code
    assert_close(folded(X), scaled(X))


def erase(target):
    def fx_pass(module):
        for node in list(module.graph.nodes):
            if node.target == target:
                node.replace_all_uses_with(node.args[0])
                module.graph.erase_node(node)

    return fx_pass


@pytest.mark.parametrize("target", ["append", "clamp_"])
def test_a_removed_effect_is_named(target):
    with pytest.raises(PassError, match=rf"removed `{target}` \(.*test_shielding.py:\d+: \w+\.{target}"):
        astfx.apply_pass(astfx.symbolic_trace(collect), erase(target))


def test_a_write_that_became_a_copy_is_named():
    def out_of_place(module):
        for node in module.graph.find_nodes(op="call_method", target="clamp_"):
            node.target = "clamp"

    with pytest.raises(PassError, match="`clamp_`"):
        astfx.apply_pass(astfx.symbolic_trace(collect), out_of_place)


@pytest.mark.parametrize(
    ("function", "target", "message"),
    [
        (frozen, torch.cos, "moved `cos` .* across `enter_mode`"),
        (read_twice, torch.sum, "put `sum_2` .* before `add_`"),
    ],
)
def test_a_move_across_an_effect_is_named(function, target, message):
    def hoist(module):
        node = module.graph.find_nodes(op="call_function", target=target)[-1]
        value = node.args[0]
        while value.target is ops.after:
            value = value.args[0]
        node.args = (value,)
        value.append(node)

    with pytest.raises(PassError, match=message):
        astfx.apply_pass(astfx.symbolic_trace(function), hoist)


def test_dropout_may_go_in_eval_mode_or_when_the_check_is_off():
    graph = astfx.symbolic_trace(nn.Sequential(nn.Dropout(), nn.ReLU()))
    with pytest.raises(PassError, match="check=False"):
        astfx.apply_pass(graph, remove_dropout)
    assert_close(astfx.apply_pass(graph, remove_dropout, check=False)(X), X.relu())
    assert_close(astfx.apply_pass(graph.eval(), remove_dropout).train()(X), X.relu())


def test_a_pattern_matches_beside_a_write_and_an_opaque_call_may_be_replaced():
    def doubled(x):
        y = torch.sigmoid(x) * x
        x.add_(1)
        return slow_square(y) + x

    def replace(module):
        assert len(fx.replace_pattern(module, lambda x: torch.sigmoid(x) * x, lambda x: nn.functional.silu(x))) == 1
        (node,) = module.graph.find_nodes(op="call_function", target=slow_square)
        node.target = torch.square

    result = astfx.apply_pass(astfx.symbolic_trace(doubled), replace)
    targets = [node.target for part in all_graphs(result) for node in part.graph.nodes]
    assert nn.functional.silu in targets and operator.mul not in targets
    assert_close(result(X.clone()), doubled(X.clone()))


@astfx.wrap
def slow_square(x):
    return x * x


class DropsAfterBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout()

    def forward(self, x):
        return self.dropout(x.cos() if x.sum() > 0 else x.sin())


def test_a_region_does_not_stand_in_for_a_lost_effect():
    with pytest.raises(PassError, match="removed `dropout`"):
        astfx.apply_pass(astfx.symbolic_trace(DropsAfterBranch()), remove_dropout)


def widen_receivers(module):
    for node in module.graph.find_nodes(op="call_method", target="clamp_"):
        with module.graph.inserting_before(node):
            node.update_arg(0, module.graph.call_method("double", (node.args[0],)))
    module.recompile()


def test_a_write_that_goes_to_a_copy_is_caught():
    def clamps(x):
        y = x + 1
        y[0].clamp_(max=1)
        return y

    with pytest.raises(PassError, match="`clamp_`.* writes to a copy"):
        astfx.apply_pass(astfx.symbolic_trace(clamps), widen_receivers)
    widened = astfx.apply_pass(astfx.symbolic_trace(lambda x: (x + 1).clamp_(max=1)), widen_receivers)
    assert_close(widened(X), (X + 1).clamp(max=1).double())


LAST = None


def test_a_write_to_a_global_is_not_taken_for_one_to_a_copy():
    def remembers(x):
        global LAST
        LAST = x + 1
        return x * 2

    astfx.apply_pass(astfx.symbolic_trace(remembers), optimize)(X)
    assert_close(LAST, X + 1)


def test_a_write_to_a_global_cannot_move_behind_a_check():
    def remembers(x):
        global LAST
        LAST = 3
        assert x.sum() > 0
        return x

    def write_last(module):
        (write,) = module.graph.find_nodes(op="call_function", target=ops.write_state)
        for user in list(write.users):
            user.replace_input_with(write, write.args[0])
        module.graph.output_node().prepend(write)

    with pytest.raises(PassError, match="before `write_state`"):
        astfx.apply_pass(astfx.symbolic_trace(remembers), write_last)


@pytest.mark.parametrize("start", [lambda x: x, torch.neg])
def test_a_write_whose_copy_was_removed_is_named(start):
    def bumped(x):
        x = start(x)
        return x.clone().add_(1) * x

    with pytest.raises(PassError, match="`add_` .* changes a tensor that others see"):
        astfx.apply_pass(astfx.symbolic_trace(bumped, example_args=(X,)), erase("clone"))


def test_a_pass_may_edit_a_literal_result():
    def renumber(module):
        output = module.graph.output_node()
        output.args = (tuple(7 if each == 1 else each for each in output.args[0]),)

    assert astfx.apply_pass(astfx.symbolic_trace(lambda x: (x.neg(), 1)), renumber)(X)[1] == 7


def test_a_pass_that_takes_a_branch_for_a_layer_is_told_so():
    def first_argument_only(part):
        for node in part.graph.find_nodes(op="call_module"):
            node.args = node.args[:1]

    graph = astfx.symbolic_trace(lambda x: x * 2 if x.sum() > 0 else -x)
    with pytest.raises(PassError, match="arguments of `if_0`.*a branch or a loop"):
        astfx.apply_pass(graph, first_argument_only)
