"""A type, rank, length or dtype that a model tests is right, or guarded, for each spelling of an operator."""

import pytest
import torch
import torch.nn.functional as F

import astfx
from benchmarks.operators import Verdict, sweep
from tests.capture.comparing import Cases, agree, nodes, operations, ramp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
aten = torch.ops.aten
case = Cases()


@pytest.mark.parametrize("key", [[slice(None), 0], [[0, 1], [1, 2]], [0, 1], [True, False, True], [None, ...]], ids=str)
def test_a_list_as_an_index(key):
    agree(lambda x: x[key].dim(), ramp(3, 4), ramp(3, 5))


@pytest.mark.parametrize(
    "squeeze",
    [aten.squeeze.default, aten.squeeze, torch.squeeze_copy, torch.squeeze],
    ids=lambda function: function.__name__,
)
def test_the_rank_after_any_squeeze_stays_open(squeeze):
    agree(lambda x: squeeze(x).dim(), ramp(3, 4), ramp(1, 4), ramp(1, 1))


@pytest.mark.parametrize(
    "change",
    [
        lambda y: aten.unsqueeze_(y, 0),
        lambda y: torch.as_strided_(y, (12,), (1,)),
        lambda y: aten.resize_(y, [2, 2, 3]),
        lambda y: y.squeeze_(),
    ],
)
def test_a_rank_that_is_changed_in_place(change):
    def model(x):
        y = x.clone()
        change(y)
        return y.dim()

    agree(model, ramp(3, 4), ramp(1, 12))


@case.on(ramp(2, 2), ramp(2, 2) + 1, ramp(2, 3), guards_fail=[2], blind=False)
def rank_of_an_operator_without_a_row_is_guarded(x):
    return torch.linalg.solve(torch.eye(2).expand(2, 2, 2), x).dim()  # it takes a square `x` for two vectors


@torch.library.custom_op("astfx_forms::rows", mutates_args=())
def rows(x: torch.Tensor) -> list[torch.Tensor]:
    return [row.clone() for row in x]


rows.register_fake(lambda x: [row.clone() for row in x])


@case.on(ramp(3, 4), ramp(2, 4))
def length_of_an_operator_without_a_row_is_not_the_examples(x):
    return len(rows(x))


@case.on(ramp(3, 4), ramp(2, 4))
def lengths_of_copies(x):
    return len(torch.unbind_copy(x)), len(aten.split(x, 1)), isinstance(aten.split(x, 1), list)


@case.on((ramp(3, 4), 0), (ramp(3, 4), 1), guards_fail=[1], blind=False)
def item_of_a_tuple_at_an_open_position(x, position):
    return torch.linalg.qr(x)[position].dim() + torch.linalg.svd(x)[position].dim()


@case.on(ramp(2, 1, 4, 4))
def flag_that_picks_the_number_of_results(x):
    return isinstance(F.max_pool2d(x, 2, return_indices=True), tuple), torch.is_tensor(F.max_pool2d(x, 2))


@case.on(ramp(2, 4))
def dtypes_are_torchs_own(x):
    counts = x.flatten().long()
    tests = x.to(float).dtype == torch.float64, counts.bincount(counts).is_floating_point()
    return [1 if test else 0 for test in (*tests, isinstance(x.cfloat().sum().item(), complex))]


@case.on(ramp(2, 4))
def a_tensor_is_a_variable(x):
    return x + 1 if isinstance(x, torch.autograd.Variable) else x


@case.on((False,), (True,), (2,), guards_fail=[2], blind=False)
def fold_guards_the_type_that_it_used(flag):
    return flag | True


@case.on((ramp(2, 4), 0.5), (ramp(2, 4), 0), (ramp(2, 4), torch.tensor(2.0)), blind=False)
def comparison_of_a_number_takes_any_type(x, rate):
    return x * rate if rate > 0 else x, True if rate > 0 else False


@case.on((ramp(2, 4), 2), (ramp(2, 4), torch.tensor(3)), (ramp(2, 4), 2.5), blind=False)
def range_of_an_argument_checks_it(x, count):
    for _ in range(count):
        x = x + 1
    return x


@case.on((ramp(2, 4), ramp(2, 4)), (ramp(2, 4), ramp(3, 2, 4)), guards_fail=[1], blind=False)
def carried_rank_rests_on_later_iterations(x, other):
    ranks = 0
    while x.sum() < 100:
        ranks += x.dim()
        x = x + other
    return ranks


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_a_proven_rank_needs_no_guard_but_the_arguments():
    graph = agree(lambda x: (x.t() @ x).relu().sum(0, keepdim=True).dim(), ramp(3, 4), ramp(1, 2))
    assert [node.args[1] for node in nodes(graph) if "guard" in node.name] == ["x"]


def test_an_operator_without_a_row_costs_no_guard_until_somebody_asks():
    assert operations(agree(lambda x: torch.cov(x) + 1, ramp(3, 4), ramp(1, 4))) == ["cov", "add"]


def test_a_custom_operator_is_not_taken_for_its_namesake():
    @torch.library.custom_op("astfx_forms::nonzero", mutates_args=())
    def same_name(x: torch.Tensor) -> torch.Tensor:
        return x[None].clone()

    agree(lambda x: torch.ops.astfx_forms.nonzero(x).dim(), ramp(3, 4), ramp(2, 4))


def test_a_custom_operator_answers_with_its_own_fake_kernel():
    @torch.library.custom_op("astfx_forms::positives", mutates_args=())
    def positives(x: torch.Tensor) -> torch.Tensor:
        ran.append(x)
        return x[x > 0]

    positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    ran = []
    graph = astfx.symbolic_trace(lambda x: x + 1 if positives(x).dim() == 1 else x, example_args=(ramp(3, 4),))
    assert not ran and "dim" not in operations(graph)
    assert torch.equal(graph(-ramp(2, 4)), 1 - ramp(2, 4))


def test_a_slice_of_torchs_own_samples():
    pytest.importorskip("expecttest")
    names = ["squeeze_copy", "unbind_copy", "linalg.solve", "addbmm", "split", "unique_consecutive", "item", "cov"]
    outcomes = list(sweep(names, samples=2))
    assert {each.operator for each in outcomes if each.verdict is Verdict.AGREES} == set(names)
    assert [each for each in outcomes if each.verdict.fails] == []
