"""Arguments of unusual classes get stand-ins that behave as they do."""

import collections
import copy
import typing

import torch
from torch import nn

import astfx
from tests.capture.comparing import MIXED, NEGATIVE, POSITIVE, Cases, agree, call

case = Cases()


class Batch(typing.NamedTuple):
    inputs: torch.Tensor
    labels: torch.Tensor

    def __getitem__(self, rows):
        return Batch(self.inputs[rows], self.labels[rows])

    def __len__(self):
        return len(self.inputs)


@case.on(call(Batch(MIXED, MIXED + 1)), call(Batch(NEGATIVE, NEGATIVE * 2)), blind=False)
def named_tuple_with_its_own_getitem(batch):
    return batch.inputs + batch[:1].labels * len(batch)


class Prefixed(dict):
    def __getitem__(self, key):
        return super().__getitem__("my_" + key)


@case.on(Prefixed(my_x=POSITIVE), Prefixed(my_x=NEGATIVE), blind=False)
def dict_with_its_own_getitem(table):
    return table["x"] + 1


@case.on(([POSITIVE, NEGATIVE], slice(0, 1)), ([MIXED, NEGATIVE], slice(None, None, -1)), blind=False)
def list_sliced_by_an_argument(items, part):
    return items[part]


@case
def keys_of_a_default_dict(x):
    return collections.defaultdict.fromkeys("ab", x)["b"]


class Loss(nn.Module):
    def __call__(self, score, is_real):
        return (score - (1.0 if is_real else 0.0)).square().mean()


case.on(call(score=POSITIVE, is_real=True), call(NEGATIVE, is_real=True))(Loss)


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_id_of_an_argument_is_that_of_the_callers_object():
    class Token:
        pass

    first, second = Token(), Token()
    graph = astfx.symbolic_trace(lambda token: id(token), example_args=(first,))
    assert (graph(first), graph(second)) == (id(first), id(second))


def test_a_key_that_is_an_object_stays_that_object():
    key = typing.TypeVar("key")
    graph = astfx.symbolic_trace(lambda table: next(iter(table.values())), example_args=({key: POSITIVE},))
    assert graph({key: NEGATIVE}) is NEGATIVE


def test_a_stand_in_is_made_without_running_setters():
    class Adding:
        def __set__(self, owner, amount):
            vars(owner)["total"] += amount

    class Account:
        total = Adding()

        def __init__(self, total):
            vars(self)["total"] = total

    graph = astfx.symbolic_trace(lambda x, account: x + account.total, example_args=(POSITIVE, Account(3)))
    assert torch.equal(graph(POSITIVE, copy.deepcopy(Account(5))), POSITIVE + 5)
