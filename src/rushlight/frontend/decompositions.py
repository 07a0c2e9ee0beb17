"""The decompositions of PyTorch's that we use. Each is tested against eager, like a rule."""

from collections.abc import Callable
from typing import Any

import torch

from rushlight.frontend import compat
from rushlight.frontend.compat import OpOverload

_ALLOWED = frozenset(
    [
        "_native_batch_norm_legit_functional",
        "addcdiv",
        "addcmul",
        "addmv",
        "dot",
        "elu",
        "hardsigmoid",
        "hardswish",
        "hardtanh",
        "leaky_relu",
        "lerp",
        "linalg_vector_norm",
        "logsumexp",
        "mv",
        "native_group_norm",
        "repeat",
        "roll",
        "softplus",
        "stack",
        "tril",
        "triu",
        "upsample_bicubic2d",
        "upsample_bilinear2d",
    ]
)


def decomposition_for(op: OpOverload) -> Callable[..., Any] | None:
    if compat.is_composite(op):
        return op.decompose
    allowed = op.namespace == "aten" and op.overloadpacket.__name__ in _ALLOWED
    random = torch.Tag.nondeterministic_seeded in op.tags
    return compat.decomposition(op) if allowed and not random else None
