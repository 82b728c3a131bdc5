"""Lists, dicts and sets: their aliases, keys, views and comparisons."""

import bisect
import heapq
import operator
import statistics

import torch
from torch import nn

from tests.capture.comparing import MIXED, NEGATIVE, POSITIVE, Cases, agree

case = Cases()


@case
def shared_rows(x):
    grid = [[]] * len(x)
    grid[0].append(x)
    return grid


@case
def alias_survives_a_branch(x):
    a, b = [1], [2]
    chosen = a if x.sum() > 0 else b
    chosen.append(x)
    chosen += [3]
    return a, b, chosen is a


@case
def snapshot_of_a_growing_list(x):
    items, snapshots = [], []
    for row in x:
        items.append(row)
        snapshots.append(items[:])
    frozen = [*items]
    items.clear()
    return snapshots, frozen


@case
def alias_inside_a_run_time_list(x):
    record, records = {"n": 0}, []
    for _ in x:
        record["n"] += 1
        records.append(record)
    record["n"] *= 10
    return records


@case
def dict_views_are_live(x):
    table = {"a": x}
    keys, values = table.keys(), table.values()
    if x.sum() > 0:
        table["b"] = -x
    return list(keys), len(values)


@case
def dict_views_are_live_in_a_loop(x):
    table = {}
    keys = table.keys()
    for i in range(len(x)):
        table[i] = i
    return list(keys)


@case
def order_of_keys_depends_on_the_path(x):
    table = {}
    if x.sum() > 0:
        table["a"], table["b"] = 1, 2
    else:
        table["b"], table["a"] = 2, 1
    return list(table), table


@case
def equal_but_different(x):
    if x.sum() > 0:
        a, b, c, d = 1, 0.0, True, (1, 2)
    else:
        a, b, c, d = 1.0, -0.0, 1, torch.Size([1, 2])
    return a, b, c, d, torch.tensor(a)


@case
def sizes_as_keys(x):
    table = {2: "two", len(x): "rows", x.size(1): "columns"}
    return table, len({len(x), 2, 3}), {tuple(x.shape): 1}.get((3, 4)), list(dict.fromkeys([len(x), 2]))


@case
def tensors_as_keys(x):
    y = x.contiguous()
    return len({x, y}), {x: 1}.get(y), y in {x}


@case
def comparisons_of_containers(x):
    n = len(x)
    return [n, 4] == list(x.shape), (n,) == [n], (n, 1) < (2, 2), {n} == {2}, {n, 2} == {2}, [n].count(2), {n} <= {2, 3}


@case
def sets_of_sizes(x):
    n = len(x)
    return {1, 2} - {n}, {1, 2} & set(x.shape), {2}.isdisjoint(x.shape), len(set(x.shape)), {n: 1} | {2: 5}


@case
def searching_lists(x):
    items = [1, 2, 3, 5]
    items.remove(len(x))
    items.insert(len(x), 9)
    return items, bisect.bisect([1, 3], len(x)), [5, 3, 2, 1].index(len(x))


@case.on(blind={"notes": ["opaque"]})
def sorting_by_values(x):
    named = [("first", x[0].sum()), ("last", x[-1].max()), ("zero", x.new_zeros(()))]
    named.sort(key=operator.itemgetter(1), reverse=True)
    return [name for name, _ in named], heapq.nsmallest(2, x[0].tolist()), statistics.mean(x.shape)


@case
def list_of_mixed_items(x):
    items = [x]
    for i in range(len(x)):
        items.append(None if i == 2 else x[i])
    items.reverse()
    return [item is None for item in items], items[0] is None or items[0].dim()


class Remembering(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, record):
        record["rows"] = len(x)
        return x.clone()


@case
def function_fills_a_dict(x):
    record = {}
    return Remembering.apply(x, record) * record["rows"]


@case
def torch_function_changes_a_list(x):
    pieces = [x.clone(), x.clone()]
    torch._foreach_add_(pieces, 1)
    return pieces


@case.on((POSITIVE, {1, 2}), (NEGATIVE, {3}), (MIXED, frozenset({5})))
def set_argument(x, wanted):
    return len(x) in wanted, len(wanted)


def _push(items, value):
    items.append(value)


@case
def mutation_through_an_alias_or_helper(x):
    items = []
    holder = {"alias": items}
    if x.sum() > 0:
        _push(holder["alias"], x)
    return len(items), items


@case
class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = (nn.ModuleList(nn.Linear(4, 4) for _ in range(2)) for _ in range(2))

    def forward(self, x):
        skips = []
        for layer in self.down:
            if x.sum() > 0:
                skips.append(x)
            x = layer(x)
        for layer in self.up[::-1]:
            x = layer(x + skips.pop() if skips else x)
        return x


class Frozen(dict):
    def __init__(self, entries):
        super().__init__(entries)

    def update(self, entries):
        raise TypeError("frozen")


class Doubling(list):
    def __init__(self, items):
        super().__init__(items)

    def extend(self, items):
        super().extend(items * 2)


@case
def constructor_does_not_run_the_methods_of_a_subclass(x):
    return Frozen(dict.fromkeys("a", x) | {len(x): x}), Doubling(x.tolist())


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
