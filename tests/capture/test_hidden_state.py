"""State that Python does not show: inside objects written in C, in caches, and in memory that arrays share."""

import array
import functools
import hashlib
import io
import struct
import zlib

import numpy as np
import pytest
import torch
from torch import nn

import astfx
from tests.capture.comparing import POSITIVE, Cases, agree, operations

case = Cases()


@case
def hash_of_a_size(x):
    digest = hashlib.md5(b"salt")
    digest.update(b"more")
    digest.update(str(x.shape[0]).encode())
    return digest.hexdigest()


@case
def copy_of_a_hash(x):
    first = hashlib.new("sha256")
    second = first.copy()
    update = second.update
    update(x.numpy().tobytes())
    return first.hexdigest(), second.hexdigest()


@case
def hash_updated_in_a_branch(x):
    digest = hashlib.md5()
    if x.sum() > 0:
        digest.update(b"positive")
    return digest.hexdigest()


@case
def bytes_appended(x):
    data = bytearray(b"a")
    data.append(x.shape[0])
    return len(data), bytes(data)


@case
def bytes_assigned(x):
    data = bytearray(2)
    data[0] = x.shape[0]
    return data[0] + data[1]


@case
def bytes_added_in_a_loop(x):
    data = alias = bytearray()
    for _ in range(x.shape[0]):
        data += b"a"
    return len(alias)


@case
def packed_into(x):
    data, numbers = bytearray(4), np.zeros(1, dtype=np.int32)
    struct.pack_into("i", data, 0, x.shape[0])
    struct.Struct("i").pack_into(numbers, 0, x.shape[0])
    return struct.unpack("i", data)[0] + int(numbers[0])


@case
def typed_array(x):
    numbers = array.array("i", [1])
    numbers.append(x.shape[0])
    return sum(numbers.tolist())


@case
def text_in_memory(x):
    text = io.StringIO()
    text.write(f"{x.shape[0]} rows")
    print("and more", file=text)
    return text.getvalue()


@case
def compressed(x):
    packer = zlib.compressobj()
    return packer.compress(x.numpy().tobytes()) + packer.flush()


@case
def output_of_a_ufunc(x):
    total = np.ones(2)
    np.add(total, x.shape[0], total)
    return float(total[0])


@case
class KeepsBytes(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = bytearray()

    def forward(self, x):
        self.seen.append(0)
        self.seen.append(x.shape[0])
        return x * len(self.seen)


@case.each
def test_agrees(model, calls, options):
    agree(model, *calls, **options)


def test_hash_of_plain_values_is_folded():
    def model(x):
        digest = hashlib.md5()
        digest.update(b"name")
        return x * digest.digest()[0]

    assert operations(agree(model)) == ["mul"]


def test_hash_from_before_the_trace():
    digest, expected = hashlib.md5(), hashlib.md5()

    def model(x, digest=digest):
        digest.update(b"call")
        digest.update(x.numpy().tobytes())
        return digest.hexdigest()

    graph = astfx.symbolic_trace(lambda x: model(x))
    assert [graph(POSITIVE) for _ in range(2)] == [model(POSITIVE, expected) for _ in range(2)]


def bump_tensor(counts):
    counts[:1].add_(1)
    return counts.sum()


def bump_list(counts):
    counts.append(1)
    return len(counts)


@pytest.mark.parametrize(("make", "bump"), [(lambda n: torch.zeros(n), bump_tensor), (lambda n: [n], bump_list)])
def test_cached_result_that_is_changed(make, bump):
    cached = functools.lru_cache(make)

    def model(x):
        return bump(cached(x.shape[0]))

    with pytest.warns(astfx.TraceWarning, match="changes its result in place"):
        graph = astfx.symbolic_trace(model, example_args=(POSITIVE,))
    found = [int(graph(POSITIVE)) for _ in range(3)]
    cached.cache_clear()
    assert found == [int(model(POSITIVE)) for _ in range(3)]


def test_cached_result_that_is_only_read():
    cached = functools.lru_cache(lambda n: torch.ones(n, 1))
    assert "ones" in operations(agree(lambda x: (x * cached(x.shape[0])).add_(1)))


@pytest.mark.parametrize("first", ["tensor", "array"])
def test_array_with_the_memory_of_a_buffer(first):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            values = np.zeros(2, dtype=np.float32)
            self.register_buffer("steps", torch.zeros(2) if first == "tensor" else torch.from_numpy(values))
            self.view = self.steps.numpy()[1:] if first == "tensor" else values

        def forward(self, x):
            self.steps.add_(1)
            return x * float(self.view[0])

    graph = astfx.symbolic_trace(Model())
    assert [graph(1) for _ in range(3)] == [1, 2, 3]
