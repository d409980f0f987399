"""A condition is a tensor, a tuple or dict of tensors, or None. Between stages it travels as named arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from noiseknob.errors import UserError

Arrays = dict[str, NDArray[Any]]
_ONE, _BY_PLACE, _BY_NAME = "condition", "condition#", "condition."


def to_arrays(condition: Any) -> Arrays:
    if isinstance(condition, Mapping):
        named = {f"{_BY_NAME}{name}": tensor for name, tensor in condition.items()}
    elif isinstance(condition, tuple | list):
        named = {f"{_BY_PLACE}{place:03d}": tensor for place, tensor in enumerate(condition)}
    else:
        named = {} if condition is None else {_ONE: condition}
    if not all(isinstance(tensor, torch.Tensor) for tensor in named.values()):
        raise UserError("the model's encode() must return a tensor, or a tuple or dict of tensors")
    # Among several tensors, token ids and masks keep their type.
    as_float = {name: t.float() if name == _ONE or t.is_floating_point() else t for name, t in named.items()}
    return {name: tensor.contiguous().cpu().numpy() for name, tensor in as_float.items()}


def to_batch(conditions: Sequence[Arrays], device: torch.device) -> Any:
    """The items' conditions, stacked, in the form that `encode` gave them."""
    if len({tuple(sorted((name, array.shape) for name, array in arrays.items())) for arrays in conditions}) > 1:
        raise UserError("the model's encode() gives another shape for some items; resize or pad them to one")
    stacked = {name: torch.tensor(np.stack([c[name] for c in conditions]), device=device) for name in conditions[0]}
    if not stacked or _ONE in stacked:
        return stacked.get(_ONE)
    if next(iter(stacked)).startswith(_BY_PLACE):
        return tuple(stacked[name] for name in sorted(stacked))
    return {name.removeprefix(_BY_NAME): stacked[name] for name in sorted(stacked)}
