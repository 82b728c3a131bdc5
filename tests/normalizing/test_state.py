import collections

import pytest
import torch
from torch import nn

from astfx.ir.regions import LoweringError
from tests.normalizing.support import Lowered, assert_same


def chunks(*lengths):
    torch.manual_seed(0)
    return [torch.randn(length, 2) for length in lengths]


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("past", torch.zeros(2))

    def forward(self, x):
        for row in x:
            if row.sum() > 0:
                self.past.mul_(0.5).add_(row)
        return x + self.past


class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.position = torch.zeros(3, 2), 0

    def forward(self, x):
        self.memory[self.position] = x.mean(0)
        self.position = (self.position + 1) % 3
        return self.memory.sum(0)


class Swapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("start", torch.ones(2))
        self.register_buffer("older", torch.zeros(2))
        self.newer, self.totals = self.start, {"calls": 0}

    def forward(self, x):
        before = self.older
        self.older, self.newer = self.newer, x.sum(0) if x.sum() > 0 else self.start
        self.totals["calls"] += 1
        return before, self.older * self.totals["calls"]


class EveryOtherCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.mean = 0, torch.zeros(())

    def forward(self, x):
        self.calls += 1
        if self.calls % 2 == 0:
            self.mean = self.mean * 0.5 + x.sum()
        return x.sum() * self.calls + self.mean


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = None

    def forward(self, x):
        self.keys = x if self.keys is None else torch.cat([self.keys, x])
        return (x @ self.keys.t()).softmax(-1) @ self.keys


class Windowed(nn.Module):
    def __init__(self):
        super().__init__()
        self.recent = collections.deque(maxlen=3)

    def forward(self, x):
        self.recent.append(x.mean(0))
        return torch.stack(list(self.recent)).sum(0)


@pytest.mark.parametrize(
    ("cls", "mode", "names"),
    [
        *((Echo, mode, ["past"]) for mode in ("buffers", "io")),
        *((Ring, mode, ["memory", "position"]) for mode in ("buffers", "io")),
        *((Swapping, mode, ["newer", "older", "totals"]) for mode in ("buffers", "io")),
        (EveryOtherCall, "buffers", ["calls", "mean"]),
        (Cached, "io", ["keys[0]", "keys[1]"]),
        (Windowed, "io", ["recent[0]", "recent[1]", "recent[2]"]),
    ],
)
def test_state_is_kept_from_call_to_call(cls, mode, names):
    lowered, model = Lowered(cls(), tuple(chunks(3)), state=mode, carries_may_grow=mode == "io"), cls()
    assert sorted(each.name for each in lowered.normal.state) == names and not lowered.normal.reset
    for x in chunks(3, 1, 4, 2, 5, 2):
        assert_same(lowered(x), model(x))


@pytest.mark.parametrize(
    ("cls", "mode", "names"),
    [
        (Echo, "reset", ["past"]),
        (Ring, "reset", ["memory", "position"]),
        (Cached, "buffers", ["keys"]),
        (Windowed, "buffers", ["recent"]),
    ],
)
def test_state_that_is_not_kept_is_named_and_starts_anew(cls, mode, names):
    lowered = Lowered(cls(), tuple(chunks(3)), state=mode)
    assert sorted(lowered.normal.reset) == names and not lowered.normal.state
    for x in chunks(3, 1, 4):
        assert_same(lowered(x), cls()(x))


def test_a_table_is_forgotten_with_its_length_but_without_other_state():
    class Positions(Echo):
        length, table = 0, None

        def forward(self, x):
            if len(x) > self.length:
                self.length, self.table = len(x), torch.arange(len(x))[:, None]
            return super().forward(x + self.table[: len(x)])

    lowered, model = Lowered(Positions(), tuple(chunks(3))), Positions()
    assert "length" in lowered.normal.reset and [each.name for each in lowered.normal.state] == ["past"]
    for x in chunks(3, 1, 4, 2):
        assert_same(lowered(x), model(x))


def test_what_no_call_reads_is_no_state():
    class Recording(nn.Module):
        def forward(self, x):
            self.rows = []
            for row in x:
                self.last = row * 2
                self.rows.append(self.last)
            return torch.stack(self.rows)

    lowered = Lowered(Recording(), tuple(chunks(3)))
    assert not lowered.normal.state and not lowered.normal.reset
    assert_same(lowered(*chunks(5)), chunks(5)[0] * 2)


def test_a_write_that_would_reach_another_attribute_in_the_next_call_is_refused():
    class Sharing(Swapping):
        def forward(self, x):
            self.older += x.sum()
            result, self.older = self.older + self.start, self.start
            return result

    with pytest.raises(LoweringError, match="older, which may be one tensor with another attribute"):
        Lowered(Sharing(), tuple(chunks(3)))


def test_lowering_leaves_the_model_alone():
    model = Swapping()
    Lowered(model, tuple(chunks(3)), state="reset")(*chunks(4))
    assert model.totals == {"calls": 0} and model.newer is model.start and not model.older.any()
