"""Views, gathers and scatters, in the ops of the back-end contract."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import OpOverload
from rushlight.frontend.torch.export.torch_backend.pointwise import filled
from rushlight.frontend.torch.export.torch_backend.registry import (
    along,
    axes_of,
    decomposes,
    is_static,
    overloads,
)

aten = compat.aten


@decomposes("alias clone detach lift_fresh_copy")
def _same(x: Tensor, *_: Any) -> Tensor:
    return x


@decomposes("copy")
def _copy(x: Tensor, source: Tensor, _non_blocking: bool) -> Tensor:
    extra = (0,) * (source.dim() - x.dim())
    return source[extra].to(x.dtype).expand(x.shape)


@decomposes("_unsafe_view _reshape_alias")
def _view(x: Tensor, shape: Any, *_: Any) -> Tensor:
    return x.view(shape)


@decomposes("view.dtype")
def _bitcast(x: Tensor, dtype: torch.dtype) -> Any:
    return x if dtype is x.dtype else NotImplemented


@decomposes("t")
def _t(x: Tensor) -> Tensor:
    return x.transpose(0, 1) if x.dim() == 2 else x


@decomposes("transpose.int permute flip", with_op=True)
def _on_axes(op: OpOverload, x: Tensor, *dims: Any) -> Any:
    if not x.dim() or dims == ([],):
        return x
    if op is aten.transpose.int:
        return NotImplemented
    axes = [axis % x.dim() for axis in dims[0]]
    return x if op is aten.permute.default and axes == sorted(axes) else op(x, axes)


@decomposes("squeeze squeeze.dim squeeze.dims")
def _squeeze(x: Tensor, dims: Any = None) -> Tensor:
    for axis in reversed(axes_of(x, dims) if dims != [] else []):
        x = x.squeeze(axis) if is_static(x.shape[axis], 1) else x
    return x


def _from_the_front(index: Any, size: Any) -> Any:
    return index % size if not isinstance(index, int) else index + size if index < 0 else index


@decomposes("select.int")
def _select(x: Tensor, dim: int, index: Any) -> Tensor:
    start = _from_the_front(index, x.shape[dim])
    if isinstance(start, int):
        return x.narrow(dim, start, 1).squeeze(dim)
    return x.index_select(dim, filled([1], start, torch.int64)).squeeze(dim)


@decomposes("select_scatter")
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    start = _from_the_front(index, x.shape[dim])
    return x.slice_scatter(source.to(x.dtype).unsqueeze(dim), dim, start, start + 1)


@decomposes("cat")
def _cat(pieces: Sequence[Tensor], dim: int) -> Tensor:
    dtype = pieces[0].dtype
    for x in pieces:
        dtype = torch.promote_types(dtype, x.dtype)
    rank = max(x.dim() for x in pieces)
    ranked = [x.to(dtype) for x in pieces if x.dim() == rank]
    kept = [x for x in ranked if not is_static(x.shape[dim], 0)] or ranked[:1]
    return torch.cat(kept, dim % rank) if len(kept) > 1 else kept[0]


@decomposes("stack")
def _stack(pieces: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in pieces], dim)


@decomposes("repeat")
def _repeat(x: Tensor, counts: Sequence[Any]) -> Tensor:
    x = x[(None,) * (len(counts) - x.dim())]
    for axis, count in enumerate(counts):
        if not is_static(count, 1):
            shape = [*x.shape[:axis], count, *x.shape[axis:]]
            x = x.unsqueeze(axis).expand(shape).flatten(axis, axis + 1)
    return x


@decomposes("roll")
def _roll(x: Tensor, shifts: Sequence[Any], dims: Sequence[int]) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        size = x.shape[axis]
        if isinstance(start := -shift % size, int):
            x = torch.cat([x.narrow(axis, start, size - start), x.narrow(axis, 0, start)], axis)
        else:
            x = x.index_select(axis, (torch.arange(size) - shift) % size)
    return x


@decomposes("constant_pad_nd")
def _pad(x: Tensor, amounts: Sequence[Any], value: Any) -> Tensor:
    """A negative amount crops, which the back ends leave undefined."""
    crops = [isinstance(amount, int) and amount < 0 for amount in amounts]
    grown = [0 if crop else amount for crop, amount in zip(crops, amounts, strict=True)]
    if not all(is_static(amount, 0) for amount in grown):
        x = torch.constant_pad_nd(x, grown, value)
    for k, amount in enumerate(amounts):
        if crops[k]:
            x = aten.slice.Tensor(x, -1 - k // 2, *((0, amount) if k % 2 else (-amount, None)))
    return x


@decomposes(
    "reflection_pad1d reflection_pad2d reflection_pad3d"
    " replication_pad1d replication_pad2d replication_pad3d",
    with_op=True,
)
def _pad_from_within(op: OpOverload, x: Tensor, amounts: Sequence[Any]) -> Tensor:
    for k, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        last = x.shape[-1 - k] - 1
        places = torch.arange(last + 1 + before + after) - before
        reflects = "reflection" in op.name()
        places = last - (places.abs() - last).abs() if reflects else places.clamp(0, last)
        x = x.index_select(x.dim() - 1 - k, places)
    return x


@decomposes("as_strided")
def _as_strided(flat: Tensor, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Tensor:
    """The trace passes the whole storage as a flat tensor."""
    places = filled(shape, offset or 0, torch.int64)
    for axis, step in enumerate(strides):
        places = places + along(torch.arange(shape[axis]) * step, axis, len(shape))
    return flat.index_select(0, places.flatten()).reshape(shape)


@decomposes("unfold")
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.dim():
        return x.expand(size)
    axis, count = dim % x.dim(), (x.shape[dim] - size) // step + 1
    places = torch.arange(count)[:, None] * step + torch.arange(size)
    return _index(x, [*[None] * axis, places]).movedim(axis + 1, -1)


@decomposes("tril triu", with_op=True)
def _triangle(op: OpOverload, x: Tensor, offset: Any) -> Tensor:
    above = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]
    return x.masked_fill(above > offset if op is aten.tril.default else above < offset, 0)


def _on_diagonal(x: Tensor, offset: int) -> list[Tensor | None]:
    """Indices for a diagonal of the last two axes."""
    row, column = max(-offset, 0), max(offset, 0)
    steps = torch.arange(torch.sym_max(torch.sym_min(x.shape[-2] - row, x.shape[-1] - column), 0))
    return [*[None] * (x.dim() - 2), steps + row, steps + column]


@decomposes("diagonal")
def _diagonal(x: Tensor, offset: int, *dims: int) -> Tensor:
    x = x.movedim(dims, (-2, -1))
    return _index(x, _on_diagonal(x, offset))


@decomposes("diagonal_scatter")
def _diagonal_scatter(x: Tensor, source: Tensor, offset: int, *dims: int) -> Tensor:
    x = x.movedim(dims, (-2, -1))
    updated: Tensor = aten.index_put(x, _on_diagonal(x, offset), source)
    return updated.movedim((-2, -1), dims)


@decomposes("diag_embed")
def _diag_embed(x: Tensor, offset: int, *dims: int) -> Tensor:
    rows = torch.constant_pad_nd(x, [max(-offset, 0), max(offset, 0)])[..., None]
    steps = torch.arange(rows.shape[-2])
    return rows.masked_fill(steps - steps[:, None] != offset, 0).movedim((-2, -1), dims)


def _indexed_first(x: Tensor, indices: Sequence[Any]) -> tuple[list[int], list[Tensor], int]:
    """The indexed axes, their indices, and the axis at which the result has the indices' shape."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [indices[axis].long() for axis in axes]
    return axes, given, axes[0] if axes[-1] - axes[0] < len(axes) else 0


def _moved(x: Tensor, axes: Sequence[int], first: int) -> Tensor:
    places = [*range(first, first + len(axes))]
    return x if places == [*axes] else x.movedim(tuple(axes), tuple(places))


def _row_numbers(indices: Sequence[Tensor], sizes: Sequence[Any]) -> Tensor:
    """The positions that the indices have once the leading axes are flattened."""
    rows, *others = (torch.where(k < 0, k + n, k) for k, n in zip(indices, sizes, strict=False))
    for index, size in zip(others, sizes[1:], strict=False):
        rows = rows * size + index
    return rows


@decomposes("index.Tensor _unsafe_index.Tensor")
def _index(x: Tensor, indices: Sequence[Any]) -> Tensor:
    """The contract's op indexes the leading axes alone, and broadcasts only static sizes."""
    axes, given, place = _indexed_first(x, indices)
    x = _moved(x, axes, 0)
    if len(axes) > 1 and not all(isinstance(size, int) for k in given for size in k.shape):
        x, given = x.flatten(0, len(axes) - 1), [_row_numbers(given, x.shape)]
    picked = aten.index.Tensor(x, given)
    return _moved(picked, range(max(index.dim() for index in given)), place)


@decomposes("index_put _unsafe_index_put _index_put_impl")
def _index_put(x: Tensor, indices: Sequence[Any], new: Tensor, accumulate: bool, *_: Any) -> Tensor:
    """As an update of whole rows of a matrix, by indices that are not negative."""
    axes, given, place = _indexed_first(x, indices)
    new = new.to(x.dtype)
    if (mask := indices[axes[0]]).dtype in (torch.bool, torch.uint8):  # The trace's only fill.
        return torch.where(mask[(..., *[None] * (x.dim() - axes[0] - mask.dim()))].bool(), new, x)
    front = _moved(x, axes, 0)
    sizes, rest = front.shape[: len(axes)], front.shape[len(axes) :]
    rows = _row_numbers(given, sizes)
    shape = [*rest[:place], *rows.shape, *rest[place:]]
    new = _moved(
        new[(0,) * (new.dim() - len(shape))].expand(shape), range(place, place + rows.dim()), 0
    )
    width = [math.prod(rest)] if rest else []
    matrix, new = front.reshape(math.prod(sizes), *width), new.reshape(rows.numel(), *width)
    updated = matrix.index_put((rows.flatten(),), new, accumulate).reshape(front.shape)
    return updated.movedim(tuple(range(len(axes))), tuple(axes))


@decomposes("take")
def _take(x: Tensor, places: Tensor) -> Tensor:
    return _index(x.flatten(), [places])


@decomposes("put")
def _put(x: Tensor, places: Tensor, new: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put((places.flatten(),), new.flatten(), accumulate).reshape(x.shape)


@decomposes("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.index_select(dim % x.dim(), index.flatten()) if x.dim() else x


@decomposes("gather")
def _gather(x: Tensor, dim: int, index: Tensor, _sparse: bool) -> Tensor:
    x, places = torch.atleast_1d(x, index)
    return x.gather(dim % x.dim(), places).reshape(index.shape)


_REDUCTIONS = {"add": "sum", "multiply": "prod"}


@decomposes(
    "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add scatter_reduce.two",
    with_op=True,
)
def _scatter(op: OpOverload, x: Tensor, dim: int, index: Tensor, source: Any, *how: Any) -> Any:
    if is_static(index.numel(), 0):
        return x
    target, index = torch.atleast_1d(x, index.long())
    if isinstance(source, Tensor):
        source = torch.atleast_1d(source)
        for axis, size in enumerate(index.shape):
            if str(size) != str(source.shape[axis]):
                source = source.index_select(axis, torch.arange(size))
    else:
        source = filled(index.shape, source, x.dtype)
    axis, reduction = dim % target.dim(), how[0] if how else "add"
    if not how and op is not aten.scatter_add.default:
        return target.scatter(axis, index, source).reshape(x.shape)
    reduction, with_self = _REDUCTIONS.get(reduction, reduction), all(how[1:])
    reduced = target.scatter_reduce(axis, index, source, reduction, include_self=with_self)
    return reduced.reshape(x.shape)


@decomposes("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten().index_select(0, places).reshape(x.shape), x)


@decomposes("one_hot")
def _one_hot(x: Tensor, classes: Any) -> Any:
    return NotImplemented if is_static(classes, -1) else x[..., None] == torch.arange(classes)


@decomposes("tril_indices triu_indices", with_op=True)
def _triangle_indices(op: OpOverload, rows: Any, columns: Any, offset: Any, *_: Any) -> Any:
    if not all(isinstance(x, int) for x in (rows, columns, offset)):
        return NotImplemented
    is_lower = op is aten.tril_indices.default
    spans = (min(max(row + offset + is_lower, 0), columns) for row in range(rows))
    count = sum(span if is_lower else columns - span for span in spans)
    mask = torch.ones(rows, columns, dtype=torch.bool)
    return _nonzero(count, mask.tril(offset) if is_lower else mask.triu(offset)).transpose(0, 1)


def _set_positions(count: Any, mask: Tensor) -> Tensor:
    """Those of a flat mask. The others all go to a spare last position."""
    places = torch.where(mask, mask.cumsum(0) - 1, count)
    positions = torch.zeros(count + 1, dtype=torch.int64).scatter(
        0, places, torch.arange(mask.shape[0])
    )
    return positions[:count]


def _nonzero(count: Any, x: Tensor) -> Tensor:
    flat = _set_positions(count, x.flatten() != 0)
    steps = [*itertools.accumulate(reversed(x.shape), lambda a, b: a * b, initial=1)][-2::-1]
    columns = [flat // step % size for step, size in zip(steps, x.shape, strict=True)]
    return torch.stack(columns, 1) if columns else flat.new_zeros(count, 0)


def _masked_select(count: Any, x: Tensor, mask: Tensor) -> Tensor:
    return x.flatten().index_select(0, _set_positions(count, mask.expand(x.shape).flatten()))


def _repeated_positions(count: Any, repeats: Tensor, _size: Any = None) -> Tensor:
    """Each position's number is how many runs end at it or before it."""
    ends = repeats.cumsum(0)
    marks = torch.zeros(count + 1, dtype=torch.int64).scatter_add(0, ends, torch.ones_like(ends))
    return marks.cumsum(0)[:count]


def _bincount(count: Any, x: Tensor, weights: Tensor | None, _least: Any) -> Tensor:
    weights = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    return weights.new_zeros(count).scatter_add(0, x.long(), weights)


COUNTED: dict[OpOverload, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = dict(
    zip(
        overloads("nonzero masked_select repeat_interleave.Tensor bincount"),
        [
            (lambda x: (x != 0).sum(), _nonzero),
            (lambda x, mask: mask.expand(x.shape).sum(), _masked_select),
            (lambda repeats, _: repeats.sum(), _repeated_positions),
            (
                lambda x, _, least: torch.cat([x + 1, filled([1], least, torch.int64)]).max(),
                _bincount,
            ),
        ],
        strict=True,
    )
)
"""For an op whose result's length is unbacked: how to find that length, and the result from it."""
