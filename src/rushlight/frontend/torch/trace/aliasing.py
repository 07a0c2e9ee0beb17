"""Functionalisation: resolves views, aliasing and in-place writes into a functional trace.

A tensor is a storage plus a chain of views. Reading applies the chain to the storage's current
value. Writing folds the new value back through the chain, which gives the storage a new value.
A conjugate or negative view is one more link, which changes the values and is its own inverse.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from rushlight import ops
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import OpOverload
from rushlight.frontend.torch.trace.calls import (
    AtenCall,
    CannotTraceError,
    Draw,
    Meta,
    NeedsAotError,
    Tensor,
    in_schema_order,
    map_leaves,
    written_by,
)
from rushlight.frontend.torch.trace.canonicalise import pure_twin
from rushlight.frontend.torch.trace.recorder import Recipe, RecipeCall, Slot
from rushlight.frontend.torch.trace.symbols import Scalar
from rushlight.ir import Size, SourceLocation
from rushlight.ir.shapes import dense_order, dense_strides, flatten, from_front, slice_bound
from rushlight.ir.sizes import known_le, product
from rushlight.runtime.signature import MathBits

aten = compat.aten

_SAME = (aten.alias, aten.detach, aten.lift_fresh)
_RESHAPES = (aten.view, aten._reshape_alias, aten.squeeze, aten.unsqueeze)
_PERMUTATIONS = (aten.t, aten.transpose, aten.permute)
_CASTS = {
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
}
_MATH_VIEWS = {
    aten._conj.default: aten._conj_physical.default,
    aten._neg_view.default: aten.neg.default,
}
"""In the order of the math bits that they flip, each with the op that gives its values."""
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}


@dataclass(eq=False)
class Storage:
    value: Tensor
    written: bool = False
    shared: bool = False
    """Whether the storage spans several arguments that overlap."""


@dataclass(frozen=True)
class View:
    op: OpOverload
    args: tuple[Any, ...]
    meta: Meta
    source: SourceLocation | None = None


@dataclass(eq=False)
class Alias:
    """A tensor as the user's program sees it."""

    storage: Storage
    views: tuple[View, ...] = ()
    argument: int | None = None
    """The tensor argument that this is, or is a view of. Its offset counts from there."""
    is_number: bool = False
    """Whether the alias holds a Python number that is to be returned."""

    @property
    def meta(self) -> Meta:
        return self.views[-1].meta if self.views else self.storage.value.meta


@dataclass(frozen=True)
class Reach:
    """What an `as_strided` assumes of an argument, which each call must check."""

    argument: int
    starts_its_storage: bool
    room: Size
    """A constraint: not negative if the view lies within the argument."""


class Functionaliser:
    """Follows recipes on aliases, and gathers the functional calls that they amount to."""

    def __init__(self) -> None:
        self.calls: list[AtenCall] = []
        self.reaches: list[Reach] = []
        self.source: SourceLocation | None = None
        self.names_ops = False
        """Whether the source is to name each call's ATen op, which its caller does not know."""
        self.seed: Tensor | Draw | None = None
        self._viewed: dict[tuple[Tensor, int], tuple[Tensor, View]] = {}

    def follow(self, recipe: Recipe, operands: Sequence[Alias]) -> Any:
        """The recipe's result, with aliases for its tensors."""
        slots = dict(enumerate(operands))
        for slot, constant in recipe.constants:
            slots[slot.number] = Alias(Storage(Tensor(slot.meta, constant)))

        def resolve(leaf: Any) -> Any:
            return slots[leaf.number] if isinstance(leaf, Slot) else leaf

        for step in recipe.steps:
            if self.names_ops and self.source:
                name = str(step.within or step.op).removesuffix(".default")
                self.source = SourceLocation(self.source.file, self.source.line, name)
            metas = [slot and slot.meta for slot in step.results]
            results = self._apply(step, map_leaves(resolve, step.args), metas)
            for place, result in zip(step.results, results, strict=True):
                if place and result:
                    slots.setdefault(place.number, result)
        return map_leaves(resolve, recipe.result)

    def _apply(
        self, step: RecipeCall, args: tuple[Any, ...], metas: list[Any]
    ) -> list[Alias | None]:
        op = step.op
        if op is aten.copy_.default:
            self.assign(*args[:2])
            return [args[0]]
        if step.is_view:
            if len(metas) != 1:
                raise CannotTraceError(f"{op} makes several views")
            return [replace(args[0], views=self._chain(args[0], op, args[1:], metas[0]))]
        if torch.Tag.inplace_view in op.tags:
            twin = pure_twin(op)
            if twin is None or not twin.is_view:
                raise NeedsAotError(f"{op} changes a tensor's storage")
            args[0].views = self._chain(args[0], twin, args[1:], metas[0])
            return [args[0]]
        written = written_by(op, args)
        results = [meta and Tensor(meta) for meta in metas]
        updates = [Tensor(target.meta.with_bits()) for target in written]
        read = map_leaves(lambda x: self.read(x) if isinstance(x, Alias) else x, args)
        made = *results, *updates
        self.calls.append(AtenCall(op, read, made, self.source, step.number, seed=self.seed))
        for target, update in zip(written, updates, strict=True):
            self.write(target, update)
        return [Alias(Storage(result)) if result else None for result in results]

    def _chain(
        self, x: Alias, op: OpOverload, args: tuple[Any, ...], meta: Meta
    ) -> tuple[View, ...]:
        if op.overloadpacket in _SAME:
            return x.views
        bits = zip(x.meta.math_bits, _MATH_VIEWS, strict=True)
        meta = meta.with_bits(cast(MathBits, tuple(bit != (op is view) for bit, view in bits)))
        if op is aten.as_strided.default:
            plain = meta.with_bits(x.storage.value.meta.math_bits)
            chain = self._strided_chain(x, plain, explicit_offset=args[2] is not None)
            return (*chain, *math_views(plain, meta.math_bits, self.source))
        return (*x.views, View(op, args, meta, self.source))

    def _strided_chain(self, x: Alias, meta: Meta, explicit_offset: bool) -> tuple[View, ...]:
        """`as_strided` looks past the views before it, at the storage laid out flat."""
        root = x.storage.value.meta
        order, count = dense_order(root.shape, root.strides), product(root.shape)
        last = meta.offset + flatten([size - 1 for size in meta.shape], meta.strides)
        room = count - 1 - last if 0 not in meta.shape else 0
        outside = root.offset != 0 or known_le(room, -1) or x.storage.shared
        if order is None or outside or root.dtype != meta.dtype:
            raise CannotTraceError("as_strided may reach beyond its operand")
        # The memory around an input is out of our sight, and so is the input's place within it.
        if x.argument is not None and (explicit_offset or not known_le(0, room)):
            self.reaches.append(Reach(x.argument, explicit_offset, room))
        in_order = Meta.contiguous(root.dtype, [root.shape[axis] for axis in order])
        return (
            View(aten.permute.default, (order,), in_order, self.source),
            View(aten.view.default, ([count],), Meta.contiguous(root.dtype, [count]), self.source),
            strided_view(meta, self.source),
        )

    def _emit(
        self, op: OpOverload, meta: Meta, *args: Any, source: SourceLocation | None = None
    ) -> Tensor:
        result, op = Tensor(meta.with_bits()), _MATH_VIEWS.get(op, op)
        ordered = in_schema_order(op, args, {})
        self.calls.append(AtenCall(op, ordered, (result,), source or self.source))
        return result

    def _stages(self, base: Tensor, views: Sequence[View]) -> list[Tensor]:
        """The base, and its value after each view."""
        stages = [base]
        for view in views:
            key = stages[-1], id(view)
            if key not in self._viewed:
                viewed = self._emit(view.op, view.meta, stages[-1], *view.args, source=view.source)
                self._viewed[key] = viewed, view  # Holding the view keeps its identity unique.
            stages.append(self._viewed[key][0])
        return stages

    def read(self, x: Alias) -> Tensor:
        return self._stages(x.storage.value, x.views)[-1]

    def as_tensor(self, x: Any) -> Alias:
        """A number as a tensor of rank 0; a tensor as it is."""
        if isinstance(x, Alias):
            return x
        example = x.number if isinstance(x, Scalar) else x
        is_float = isinstance(example, float | torch.SymFloat)
        is_bool = isinstance(example, bool | torch.SymBool)
        dtype = torch.float64 if is_float else torch.bool if is_bool else torch.int64
        return Alias(Storage(self._emit(aten.scalar_tensor.default, Meta(dtype, (), ()), x, dtype)))

    def item(self, x: Alias, number: Any) -> Any:
        """Read a tensor's one element as this size or scalar."""
        op = aten._local_scalar_dense.default
        self.calls.append(AtenCall(op, (self.read(x),), (), self.source, number))
        return number

    def copy(self, x: Alias) -> Alias:
        """The tensor's present value, in a dense storage of its own."""
        meta = x.meta
        order = dense_order(meta.shape, meta.strides)
        dense = Meta(meta.dtype, meta.shape, dense_strides(meta.shape, order), on_host=meta.on_host)
        return Alias(Storage(self._emit(aten.alias.default, dense, self.read(x))))

    def with_shape(self, x: Alias, shape: Sequence[Size]) -> Alias:
        """The tensor's present value, with its sizes written as `shape`."""
        meta = replace(Meta.contiguous(x.meta.dtype, shape), on_host=x.meta.on_host)
        return Alias(Storage(self._emit(aten.view.default, meta, self.read(x), [*shape])))

    def with_known_offset(self, x: Alias) -> Alias:
        """Work out a view's offset from the arguments of its view ops. Where the start depends on
        data, PyTorch makes the offset an unbacked symbol that nothing defines."""
        parent = x.storage.value.meta
        offset = parent.offset
        for view in x.views:
            meta = view.meta
            if view.op in _SCATTERS:
                dim, start = view.args[:2]
                size = parent.shape[dim]
                is_select = view.op is aten.select.int
                first = from_front(start, size) if is_select else slice_bound(start, size, 0)
                offset += first * parent.strides[dim]
                if is_select:  # The lookup raises for a position that is out of range.
                    positions = self._integers(aten.arange.default, [size], size)
                    index = self.read(self.as_tensor(first))
                    self._integers(aten.index_select.default, [1], positions, 0, index)
            elif view.op is aten.as_strided.default:
                offset = view.args[2]
            elif meta.dtype.itemsize != parent.dtype.itemsize:
                offset = offset * parent.dtype.itemsize // meta.dtype.itemsize
            else:
                offset += meta.offset - parent.offset
            parent = meta
        last = replace(x.views[-1], meta=replace(parent, offset=offset))
        return replace(x, views=(*x.views[:-1], last))

    def assign(self, target: Alias, source: Alias) -> None:
        value = self.read(source)
        if value.meta.type != target.meta.type:
            value = self._emit(aten.copy.default, target.meta, self.read(target), value)
        self.write(target, value)

    def write(self, x: Alias, value: Tensor) -> None:
        base = x.storage.value
        simple = tuple(itertools.takewhile(_has_inverse, x.views))
        rest = x.views[len(simple) :]
        stages = self._stages(base, simple if rest else simple[:-1])
        if rest:
            value = self._put(stages[-1], rest, value)
        for view, parent in reversed([*zip(simple, stages, strict=False)]):
            value = self._undo(view, parent, value)
        if value.meta != base.meta:
            value = self._emit(aten.alias.default, base.meta, value)
            value.meta = base.meta  # With any math bits, which its aliases go on to show.
        x.storage.value, x.storage.written = value, True

    def _undo(self, view: View, parent: Tensor, value: Tensor) -> Tensor:
        """`parent`, once the part of it that `view` shows has become `value`."""
        meta, packet = parent.meta, view.op.overloadpacket
        if view.op in _SCATTERS:
            return self._emit(_SCATTERS[view.op], meta, parent, value, *view.args)
        if view.op is aten.view.dtype:
            return self._emit(view.op, meta, value, meta.dtype)
        if view.op in _CASTS:
            return self._emit(_CASTS[view.op], meta, value)
        if packet in _RESHAPES:
            return self._emit(aten.view.default, meta, value, list(meta.shape))
        args = [ops.inverse(view.args[0])] if packet is aten.permute else view.args
        return self._emit(view.op, meta, value, *args)

    def _put(self, parent: Tensor, views: Sequence[View], value: Tensor) -> Tensor:
        """`_undo` for any views: applied to the elements' positions, they say where each goes.

        They are taken all together, since one may repeat elements of which the next picks a few.
        The two parts of a complex number have a position each, and a view that negates an element
        complements its position.
        """
        real, value = self._as_real(parent), self._as_real(value)
        shape, count = real.meta.shape, product(real.meta.shape)
        positions = self._integers(aten.arange.default, [count], count)
        positions = self._integers(aten.view.default, shape, positions, [*shape])
        parts = self._unbound(positions) if parent.meta.dtype.is_complex else [positions]
        for view in views:
            parts = self._viewed_positions(view, parts, parent.meta.dtype)
        positions = parts[0] if len(parts) == 1 else self._stacked(parts)
        if any(view.op in _MATH_VIEWS for view in views):
            shape, flags = positions.meta.shape, replace(positions.meta, dtype=torch.bool)
            negated = self._emit(aten.lt.Scalar, flags, positions, 0)
            opposite = self._emit(aten.neg.default, value.meta, value)
            value = self._emit(aten.where.self, value.meta, negated, opposite, value)
            complement = self._integers(aten.bitwise_not.default, shape, positions)
            positions = self._integers(aten.maximum.default, shape, positions, complement)
        dtype = real.meta.dtype
        value = self._emit(aten.view.dtype, replace(value.meta, dtype=dtype), value, dtype)
        result = self._emit(aten.put.default, real.meta, real, positions, value)
        if real is parent:
            return result
        return self._emit(aten.view_as_complex.default, parent.meta, result)

    def _viewed_positions(
        self, view: View, parts: list[Tensor], dtype: torch.dtype
    ) -> list[Tensor]:
        """Apply a view to positions. `dtype` is that of the tensor in which they count."""
        if view.op is aten.view_as_real.default:
            return [self._stacked(parts)]
        if view.op is aten.view_as_complex.default:
            return self._unbound(parts[0])
        if view.op is aten.view.dtype:
            new = view.meta.dtype
            same_width = new.to_real().itemsize == dtype.to_real().itemsize
            if new.is_complex != (len(parts) == 2) or not same_width:
                raise CannotTraceError("a write through a view of another element size")
            return parts
        shape = view.meta.shape
        if view.op in _MATH_VIEWS:
            kept = int(view.op is aten._conj.default)
            flipped = (self._integers(aten.bitwise_not.default, shape, x) for x in parts[kept:])
            return [*parts[:kept], *flipped]
        seen = replace(view.meta, dtype=torch.int64)
        return [self._emit(view.op, seen, x, *view.args) for x in parts]

    def _integers(self, op: OpOverload, shape: Sequence[Size], *args: Any) -> Tensor:
        return self._emit(op, Meta.contiguous(torch.int64, shape), *args)

    def _stacked(self, parts: list[Tensor]) -> Tensor:
        return self._integers(aten.stack.default, (*parts[0].meta.shape, 2), parts, -1)

    def _unbound(self, pairs: Tensor) -> list[Tensor]:
        shape = pairs.meta.shape[:-1]
        return [self._integers(aten.select.int, shape, pairs, -1, k) for k in (0, 1)]

    def _as_real(self, x: Tensor) -> Tensor:
        if not x.meta.dtype.is_complex:
            return x
        meta = Meta.contiguous(x.meta.dtype.to_real(), x.meta.type.shape)
        return self._emit(aten.view_as_real.default, meta, x)


def _has_inverse(view: View) -> bool:
    reorders = view.op.overloadpacket in _RESHAPES + _PERMUTATIONS
    return reorders or view.op in (*_SCATTERS, *_CASTS, *_MATH_VIEWS)


def math_views(
    meta: Meta, bits: MathBits, source: SourceLocation | None = None
) -> tuple[View, ...]:
    """The views that give a tensor these math bits."""
    stages = meta.with_bits((bits[0], meta.is_neg)), meta.with_bits(bits)
    links = zip(_MATH_VIEWS, stages, meta.math_bits, bits, strict=True)
    return tuple(View(op, (), stage, source) for op, stage, old, new in links if old != new)


def strided_view(meta: Meta, source: SourceLocation | None = None) -> View:
    """The view that picks a tensor out of flat memory."""
    args = list(meta.shape), list(meta.strides), meta.offset
    return View(aten.as_strided.default, args, meta, source)
