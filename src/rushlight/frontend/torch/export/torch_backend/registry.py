"""The ops that the back-end contract allows, and the table of our decompositions into them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import OpOverload
from rushlight.frontend.torch.trace.calls import in_schema_order, map_leaves

_F = TypeVar("_F", bound=Callable[..., Any])


def overloads(names: str) -> list[OpOverload]:
    """The ATen ops with names such as "mm add.Tensor"."""
    full = (name if "." in name else f"{name}.default" for name in names.split())
    return [operator.attrgetter(name)(compat.aten) for name in full]


LEGAL = frozenset(
    overloads(
        """
        abs acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor gelu
        gelu_backward log log10 log1p log2 neg reciprocal relu round rsqrt sigmoid sin sinh sqrt tan
        tanh clamp maximum minimum where.self
        add.Tensor add.Scalar sub.Tensor sub.Scalar mul.Tensor mul.Scalar div.Tensor div.Scalar
        div.Tensor_mode rsub.Scalar remainder.Tensor pow.Tensor_Scalar pow.Tensor_Tensor
        eq.Tensor eq.Scalar ne.Tensor ne.Scalar lt.Tensor lt.Scalar le.Tensor le.Scalar
        gt.Tensor gt.Scalar ge.Tensor ge.Scalar logical_and logical_not logical_or logical_xor
        bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor bitwise_not
        bitwise_left_shift.Tensor bitwise_right_shift.Tensor
        sum sum.dim_IntList prod.dim_int max.dim min.dim cumsum cumprod sort
        mm bmm convolution avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
        adaptive_max_pool2d adaptive_max_pool3d max_pool2d_with_indices max_pool3d_with_indices
        view permute transpose.int unsqueeze squeeze.dim slice.Tensor slice_scatter cat
        flip constant_pad_nd embedding gather index_select scatter.src scatter_reduce.two
        arange.start_step uniform multinomial _local_scalar_dense
        expand _to_copy scalar_tensor index.Tensor index_put
        """
    )
)
"""What torch-mlir lowers without decomposing it. The last line's are legal once they are renamed.

An op that also has a decomposition here is legal only in the form that this gives it.
"""

DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}


def decomposes(names: str, wide: bool = False, with_op: bool = False) -> Callable[[_F], _F]:
    """Registers a function of all of an op's arguments, in its schema's order.

    It may return NotImplemented. It must hold at every size, so it branches on static sizes alone.
    Its results are converted to the op's dtypes. A `wide` one gets the half types as float32.
    """

    def call(function: _F, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        ordered = in_schema_order(op, args, kwargs)
        return function(*[op] * with_op, *(map_leaves(widened, ordered) if wide else ordered))

    def register(function: _F) -> _F:
        DECOMPOSITIONS.update({x: functools.partial(call, function, x) for x in overloads(names)})
        return function

    return register


def widened(x: Any) -> Any:
    is_narrow = isinstance(x, torch.Tensor) and x.is_floating_point() and x.itemsize < 4
    return x.float() if is_narrow else x


def is_static(size: Any, value: int) -> bool:
    """Whether a size is this value in every call. Unlike `==`, it adds no guard."""
    return isinstance(size, int) and size == value


def axes_of(x: torch.Tensor, dims: Any) -> list[int]:
    """A reduction's axes, counted from the front. None and [] stand for all."""
    given = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return sorted(axis % x.dim() for axis in given) if x.dim() else []


def along(positions: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    """A vector as a tensor of this rank, which varies along one axis."""
    return positions[(..., *[None] * (rank - 1 - axis % rank))]
