"""The front that all targets share. Nothing here exports, so these tests are cheap."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import astfx
from astfx.deployment import front
from astfx.lowering.inputs import flatten
from astfx.lowering.layouts import split
from astfx.passes import LoweringError

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor
    extra: dict
    mode: str = "sum"


class Fields(collections.OrderedDict):
    """Like transformers' ModelOutput, it has each item as an attribute too."""

    def __init__(self, **fields):
        super().__init__(fields)
        vars(self).update(fields)


def prepare(model, args, kwargs=None, dynamic_shapes=None):
    example = front.example_of(model, args, kwargs)
    with front.for_inference():
        return front.widened(flatten(front.trace(model, example), *example, dynamic_shapes))


def names(flat):
    return [each.name for each in flat.inputs]


def test_each_tensor_of_the_example_is_an_input_under_the_models_name():
    def model(batch, pair, *rest, scale=2, **named):
        return (batch.ids + batch.extra["a b"] + pair.right + rest[0] + named["last"]) * scale

    one = torch.ones(2)
    prepared = prepare(model, (Batch(one, {"a b": one}), Pair(None, one), one), {"scale": 3, "last": one})
    assert names(prepared) == ["batch_ids", "batch_extra_a_b", "pair_right", "rest_0", "last"]
    assert prepared.module(*torch.tensor([[1.0], [2.0], [4.0], [8.0], [16.0]])).tolist() == [93]


def test_an_int_is_fixed_unless_it_is_declared_to_vary():
    def model(x, count):
        return x * count

    assert names(prepare(model, (torch.ones(2), 3))) == ["x"]
    flat = prepare(model, (torch.ones(2), 3), dynamic_shapes={"count": Dim.DYNAMIC})
    assert flat.module(torch.ones(2), 5).tolist() == [5, 5]


def test_a_size_of_one_is_widened_only_where_the_model_allows_more():
    flat = prepare(nn.Conv1d(1, 2, 3), (torch.ones(1, 1, 5),))
    assert flat.args[0].shape == (2, 1, 5)
    assert prepare(nn.Conv1d(1, 2, 3), (torch.ones(1, 1, 5),), dynamic_shapes={}).args[0].shape == (1, 1, 5)


def test_the_model_the_graph_and_the_example_are_left_alone():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.total = 0, nn.Buffer(torch.zeros(()))

        def forward(self, x, seen):
            self.calls += 1
            self.total += x.add_(torch.rand(1)).sum()
            seen.append(x)
            return x * self.calls

    model, x, seen = Counting(), torch.ones(1), []
    graph, random_state = astfx.symbolic_trace(model), torch.get_rng_state()
    for given in (model, graph):
        flat = prepare(given, (x, seen))
        assert (given.total.item(), x.item(), seen) == (0, 1, [])
        assert torch.equal(torch.get_rng_state(), random_state)
    flat.module(*flat.args)
    assert (model.calls, graph.calls, flat.module.calls) == (0, 0, 1)


def test_a_graph_refuses_an_example_that_it_was_not_traced_for():
    graph = astfx.symbolic_trace(lambda x, up: x + 1 if up else x, example_args=(torch.ones(2), True))
    with pytest.raises(astfx.GuardError, match="argument up"):
        prepare(graph, (torch.ones(2), False))


def test_a_layout_gives_names_a_plain_form_and_the_value_again():
    a, b, c = torch.ones(1), torch.ones(2), torch.ones(3)
    layout, leaves = split(Fields(logits=a, state=(Batch(b, {}), Pair(c, None))))
    assert list(map(len, leaves)) == [1, 2, 3]
    assert layout.result_names() == ["logits", "state_0_ids", "state_1_left"]
    assert layout.plain("abc") == {"logits": "a", "state": ({"ids": "b"}, ("c", None))}
    built = layout.build("abc")
    assert (type(built), built.logits, built["state"]) == (Fields, "a", (Batch("b", {}), Pair("c", None)))
    assert split((a, b))[0].result_names(taken=["output_0"]) == ["output_0_1", "output_1"]


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (torch.ones(2), TypeError, r"write \(x,\)"),
        ((np.ones(2),), LoweringError, "the argument x holds a NumPy array"),
        (({torch.ones(2)},), LoweringError, "no fixed place"),
    ],
    ids=["no tuple", "array", "set"],
)
def test_an_example_that_cannot_be_inputs_is_refused(args, error, message):
    with pytest.raises(error, match=message):
        prepare(lambda x: 1, args)
