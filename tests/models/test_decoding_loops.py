"""A hand-written decoding loop is one region that carries tensors, whichever way it keeps its cache."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.capture.comparing import agree, operations, regions


def extended(past, new):
    return new if past is None else torch.cat([past, new], 1)


class Tuples:
    start = None

    def update(self, cache, index, keys):
        cache = cache or (None, None)
        keys = extended(cache[index], keys)
        return (*cache[:index], keys, *cache[index + 1 :]), keys


class GrowingList:
    start = property(lambda self: [])

    def update(self, cache, index, keys):
        if len(cache) <= index:
            cache.append(keys)
        else:
            cache[index] = extended(cache[index], keys)
        return cache, cache[index]


class NestedDicts:
    start = property(lambda self: collections.defaultdict(dict))

    def update(self, cache, index, keys):
        entry = cache[f"layer {index}"]
        entry["keys"] = extended(entry.get("keys"), keys)
        return cache, entry["keys"]


@dataclasses.dataclass
class Entry:
    keys: object = None
    length: int = 0


class Objects:
    start = property(lambda self: [Entry(), Entry()])

    def update(self, cache, index, keys):
        cache[index].keys = extended(cache[index].keys, keys)
        return cache, cache[index].keys


class Preallocated:
    start = property(lambda self: [Entry(torch.zeros(3, 16, 8)) for _ in range(2)])

    def update(self, cache, index, keys):
        entry, end = cache[index], cache[index].length + keys.size(1)
        entry.keys[: len(keys), entry.length : end] = keys
        entry.length = end
        return cache, entry.keys[: len(keys), :end]


class Attributes(nn.Module):
    @property
    def start(self):
        self.keys_0 = self.keys_1 = None

    def update(self, cache, index, keys):
        setattr(self, f"keys_{index}", extended(getattr(self, f"keys_{index}"), keys))
        return None, getattr(self, f"keys_{index}")


class Decoder(nn.Module):
    def __init__(self, keeper):
        super().__init__()
        self.keeper, self.embedding, self.head = keeper, nn.Embedding(16, 8), nn.Linear(8, 16)
        self.layers = nn.ModuleList(nn.Linear(8, 16) for _ in range(2))

    @torch.no_grad()
    def forward(self, tokens, steps):
        cache, new = self.keeper.start, tokens
        for _ in range(steps):
            hidden = self.embedding(new)
            for index, layer in enumerate(self.layers):
                queries, keys = layer(hidden).chunk(2, -1)
                cache, keys = self.keeper.update(cache, index, keys)
                hidden = hidden + 4 * F.scaled_dot_product_attention(queries, keys, keys)
            new = self.head(hidden[:, -1:]).argmax(-1)
            tokens = torch.cat([tokens, new], 1)
            if (new % 5 == 0).all():
                break
        return tokens


@pytest.mark.parametrize("keeper", [Tuples, GrowingList, NestedDicts, Objects, Preallocated, Attributes])
def test_one_loop_that_carries_tensors(keeper):
    torch.manual_seed(0)
    sizes = [(2, 4, 5), (1, 1, 9), (3, 6, 1), (2, 2, 0)]
    graph = agree(Decoder(keeper()), *[(torch.randint(16, (batch, length)), steps) for batch, length, steps in sizes])
    assert regions(graph).count("While") == 1
    assert {"rebuild", "dict", "list", "setattr"}.isdisjoint(operations(graph))
