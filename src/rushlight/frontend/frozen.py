"""`freeze=True`: what is prepared from a model's weights, kept for each set of weights.

Dynamo hands two instances of one class the same compiled graph, with the weights as arguments.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch

from rushlight.ir.types import Array
from rushlight.pipeline import FrozenCode


class Prepared:
    def __init__(self, code: FrozenCode, frozen: Sequence[int]) -> None:
        self._code, self._frozen = code, frozen
        self._kept: dict[tuple[int, ...], tuple[list[int], list[Array], object]] = {}

    def addresses(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Of the values prepared from the frozen ones among a call's tensors."""
        weights = [tensors[k] for k in self._frozen]
        key, kept = tuple(map(id, weights)), self._kept
        if key not in kept:
            arrays = self._code.prepare([x.data_ptr() for x in weights], torch.get_num_threads())
            # Once one of them is gone, its identity may be given to another tensor.
            watchers = [weakref.ref(x, lambda _: kept.pop(key, None)) for x in weights]
            kept.setdefault(key, ([x.ctypes.data for x in arrays], arrays, watchers))
        return kept[key][0]
