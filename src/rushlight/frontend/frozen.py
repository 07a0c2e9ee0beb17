"""`freeze=True`: what is prepared from a model's weights, kept for each set of weights.

Dynamo hands two instances of one class the same compiled graph, with the weights as arguments.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch

from rushlight.frontend import compat
from rushlight.ir.types import Array
from rushlight.pipeline import Frozen


class _Kept(NamedTuple):
    addresses: list[int]
    arrays: list[Array]
    versions: list[int]
    watchers: object


class Prepared:
    def __init__(self, code: Frozen, frozen: Sequence[int]) -> None:
        self._code, self._frozen = code, frozen
        self._kept: dict[tuple[int, ...], _Kept] = {}

    def kept(self, tensors: Sequence[torch.Tensor]) -> _Kept:
        """The values prepared from the frozen ones among a call's tensors.

        A change that PyTorch counts, as `load_state_dict` makes, has them prepared again.
        """
        weights = [tensors[k] for k in self._frozen]
        key, versions, kept = tuple(map(id, weights)), [*map(compat.version, weights)], self._kept
        if (found := kept.get(key)) is None or found.versions != versions:
            arrays = self._code.prepare([x.data_ptr() for x in weights], torch.get_num_threads())
            # Once one of them is gone, its identity may be given to another tensor.
            watchers = [weakref.ref(x, lambda _: kept.pop(key, None)) for x in weights]
            found = kept[key] = _Kept([x.ctypes.data for x in arrays], arrays, versions, watchers)
        return found
