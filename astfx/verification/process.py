"""The global random generators around a call: seeding them before it, and reading how far it has taken them."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch


def seed(number: int) -> None:
    """Unlike `torch.manual_seed`, this leaves no seed waiting for a device that has not been used yet."""
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(number)


def next_draws() -> dict[str, Any]:
    """A number from each global generator, which tells how far it has come."""
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.is_initialized() and torch.cuda.device_count()))]
    return {
        "the next draw of Python's generator": random.getrandbits(32),
        "the next draw of NumPy's generator": int(np.random.randint(2**31)),
        **{f"the next draw of torch's generator on {each}": _next_draw_on(each) for each in devices},
    }


def _next_draw_on(device: str) -> int:
    if device == "cpu":
        return int(torch.randint(2**31, (), device=device))
    return hash(tuple(torch.cuda.get_rng_state(device).tolist()))  # a real draw would claim memory on every GPU
