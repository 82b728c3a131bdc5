"""Gives one piece of a split graph its weights, from a checkpoint of the whole model."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, fx, nn

CHECKPOINT_KEYS = "checkpoint_keys"
"""The key in a piece's `meta` for the names under which the model saves each of its tensors. A tied one has several."""

SHARED_PARAMETERS = "shared_parameters"
"""The key in a piece's `meta` for the parameters that other pieces hold too, each with the positions of all of them.

All pieces list them in the same order, so that collectives over them line up.
"""


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(module.named_parameters(), module.named_buffers())


def note_names(whole: fx.GraphModule, pieces: Sequence[nn.Module]) -> None:
    """Tell each piece what it can no longer see of the whole, once it is alone in a process."""
    keys: dict[int, list[str]] = defaultdict(list)
    for key, tensor in whole.state_dict(keep_vars=True).items():
        keys[id(tensor)].append(key)
    held = [{id(tensor): name for name, tensor in _tensors(piece)} for piece in pieces]
    holders = {id(each): tuple(at for at, names in enumerate(held) if id(each) in names) for each in whole.parameters()}
    for piece, names in zip(pieces, held):
        meta = vars(piece)["meta"]
        meta[CHECKPOINT_KEYS] = {name: tuple(keys[tensor]) for tensor, name in names.items()}
        meta[SHARED_PARAMETERS] = {names[key]: at for key, at in holders.items() if key in names and len(at) > 1}


def load_piece(piece: fx.GraphModule, checkpoint: Mapping[str, Tensor], device: torch.device | str = "cpu") -> None:
    """Put a piece on a device, with its own part of a checkpoint. Its weights may be on the meta device until then.

    The piece comes from a split with `tensors_only`. The checkpoint has the model's own names, and any one name of a
    tied weight will do. Only the piece's entries are read, so it may be memory-mapped. Tensors keep their dtypes and
    their identity, so ties hold. If one has no value, nothing is changed.
    """
    if not isinstance(piece, fx.GraphModule) or CHECKPOINT_KEYS not in piece.meta:
        raise TypeError("load_piece takes one piece of a split with tensors_only=True, such as split.submod_0")
    values = [
        (tensor, _value(name, tensor, piece.meta[CHECKPOINT_KEYS], checkpoint)) for name, tensor in _tensors(piece)
    ]
    for prefix, module in piece.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise _unsaved(f"{prefix}.{name}".lstrip("."))
    for tensor, value in values:
        made = value.detach().to(device, tensor.dtype, copy=True)
        if isinstance(tensor, nn.Parameter):
            made = nn.Parameter(made, tensor.requires_grad)
        vars(made).update(vars(tensor))
        torch.utils.swap_tensors(tensor, made)


def _value(name: str, tensor: Tensor, keys: Mapping[str, Sequence[str]], checkpoint: Mapping[str, Tensor]) -> Tensor:
    own = keys.get(name, (name,))
    if not own:
        if tensor.is_meta:
            raise _unsaved(name)
        return tensor
    key = next((key for key in own if key in checkpoint), None)
    if key is None:
        raise KeyError(f"the checkpoint has no {' or '.join(map(repr, own))}")
    value = checkpoint[key]
    if value.shape != tensor.shape or value.is_meta:
        found = "is on the meta device" if value.is_meta else f"has the shape {tuple(value.shape)}"
        raise ValueError(f"the checkpoint's {key!r} {found}, and the model needs values of shape {tuple(tensor.shape)}")
    return value


def _unsaved(name: str) -> ValueError:
    return ValueError(
        f"{name} is on the meta device, and is no part of the model's checkpoints; "
        "build the module that computes it on a real device, before tracing"
    )
