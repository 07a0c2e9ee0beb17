"""Builds a `While` from a loop's body.

A `While` carries tensors of fixed shapes. So a tensor that grows lies in a buffer with room for
its greatest size, and each iteration writes its part of a scan output in place. Where data decides
how much room either needs, the loop first runs just to find that out.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from rushlight import ops
from rushlight.frontend.onnx.regions import apply_control, tracing
from rushlight.frontend.onnx.registry import Context
from rushlight.frontend.onnx.tensors import InvalidError
from rushlight.ir import (
    DType,
    Expr,
    Graph,
    Node,
    Size,
    Symbol,
    TensorType,
    Value,
    apply,
    make_node,
    sizes,
)
from rushlight.ir import primitives as p
from rushlight.ir.binding import inline
from rushlight.ir.control import While, region
from rushlight.ir.effects import AsSize, Check

_MOST_SPARE = 1 << 20
"""The elements that are set aside for iterations which may never come."""
_FIRST_ROOM = 16


class Iteration(NamedTuple):
    goes_on: Value
    carried: Sequence[Value]
    pieces: Sequence[Value]
    """Its part of each scan output. All the parts are joined along their first axis."""


Varies: TypeAlias = Callable[[Size], bool]
"""Whether a size may differ between iterations."""
Body: TypeAlias = Callable[[Value, Sequence[Value], Varies], Iteration]
"""Builds one iteration from its number and the carried values. What it builds last is used."""
_Place: TypeAlias = tuple[int, int]
"""A carried value's position, and one of its axes."""
_Keeper: TypeAlias = Callable[[Sequence[Value], Sequence[Value], list[Node]], list[Value]]
"""From an iteration's pieces, and what has been kept of earlier ones, to what is kept now. It may
add to the effects."""


class MustUnrollError(Exception):
    """A `While` cannot do this loop. The message completes "Loop with ..."."""


class MustPeelError(MustUnrollError):
    """The first iteration gives a carried value another shape, which it may keep from then on."""


@dataclass(frozen=True)
class _Step:
    graph: Graph
    """From the number, the carried and the captured values, to the fields of an `Iteration`."""
    captured: Sequence[Value]
    extents: Mapping[_Place, Symbol]
    """The sizes that differ between iterations, of the carried values."""
    is_counted: bool
    """Whether only the trip count ends the loop."""

    @property
    def _count(self) -> int:
        return len(self.graph.inputs) - len(self.captured)

    @property
    def carried(self) -> Sequence[Value]:
        return self.graph.outputs[1 : self._count]

    @property
    def pieces(self) -> Sequence[Value]:
        return self.graph.outputs[self._count :]

    def changed(self) -> list[_Place]:
        return [
            (k, axis)
            for k, (old, new) in enumerate(zip(self.graph.inputs[1:], self.carried, strict=False))
            for axis in range(old.rank)
            if old.shape[axis] != new.shape[axis]
        ]

    def varies(self, size: Size) -> bool:
        return bool(sizes.symbols(size) & {*self.graph.unbacked_symbols(), *self.extents.values()})


def _shape(x: Value, k: int, extents: Mapping[_Place, Size]) -> tuple[Size, ...]:
    return tuple(extents.get((k, axis), n) for axis, n in enumerate(x.shape))


def _corner(x: Value, shape: Sequence[Size]) -> Value:
    if x.shape == tuple(shape):
        return x
    return apply(p.Slice((0,) * x.rank, (1,) * x.rank, tuple(shape)), x)


def _fitted(x: Value, shape: Sequence[Size]) -> Value:
    """`x`, padded or cropped at its far ends."""
    amounts = [sizes.maximum(n - m, 0) for n, m in zip(shape, x.shape, strict=True)]
    return _corner(ops.pad(x, [0] * x.rank, amounts), shape)


def _stored(buffer: Value, x: Value) -> Value:
    """The buffer, with as much of `x` in its corner as fits."""
    if x.shape == buffer.shape:
        return x
    part = _corner(x, [*map(sizes.minimum, x.shape, buffer.shape)])
    return apply(p.UpdateSlice((0,) * x.rank, (1,) * x.rank), buffer, part)


def _number(size: Size) -> Value:
    return ops.as_value(size, DType.i64)


@dataclass(frozen=True)
class Loop:
    body: Body
    start: int
    limit: Value
    """The iterations are numbered from `start` up to this."""
    goes_on: Value
    carried: Sequence[Value]
    node: Context

    def build(self) -> tuple[list[Value], list[Value]]:
        """The last carried values, and the scan outputs."""
        step, node = self._settled(), self.node
        limit = ops.select(self.goes_on, self.limit, 0)
        rooms = self._rooms(step, limit)
        shapes, is_exact = self._scan_shapes(step, rooms, limit)
        blanks = [ops.full(shape, 0, x.dtype) for shape, x in zip(shapes, step.pieces, strict=True)]
        kept = [*blanks, *(_number(0) for _ in blanks)]
        last, lengths, kept = self._run(step, rooms, limit, kept, self._written)
        extents = dict(zip(step.extents, map(node.define, lengths), strict=True))
        scans = [
            x if is_exact else ops.slice_axis(x, 0, 0, node.define(end))
            for x, end in zip(kept, kept[len(blanks) :], strict=False)
        ]
        return [_corner(x, _shape(x, k, extents)) for k, x in enumerate(last)], scans

    def _traced(self, places: Sequence[_Place] = (), may_empty: bool = False) -> _Step:
        """The body, in which the sizes at these places are symbols. By induction, one that starts
        above zero is known to stay so if the body keeps it so."""
        state, knowledge = self.node.state, self.node.state.knowledge
        extents = {
            (k, axis): knowledge.symbol(
                not may_empty and sizes.known_le(1, self.carried[k].shape[axis])
            )
            for k, axis in places
        }
        types = (TensorType(x.dtype, _shape(x, k, extents)) for k, x in enumerate(self.carried))
        inputs = [number := Value(TensorType(DType.i64, ())), *map(Value, types)]
        # As a size, the number shows its bounds, so that `x[i : i + 1]` is known to have one row.
        counter, most = knowledge.symbol(self.start), self._most()
        bounded = counter if most is None else sizes.minimum(counter, sizes.maximum(most - 1, 0))
        knowledge.tell(number, np.array(bounded, object if isinstance(bounded, Expr) else np.int64))
        knowledge.tentative[counter] = number, 0

        def varies(size: Size) -> bool:
            return trace.varies(size) or bool(sizes.symbols(size) & {*extents.values()})

        state.iterations.append(number)
        try:
            with tracing(state) as trace:
                goes_on, carried, pieces = self.body(number, inputs[1:], varies)
                is_counted = state.known(goes_on) == [1]
        finally:
            state.iterations.pop()
        for old, new in zip(self.carried, carried, strict=True):
            if old.dtype is not new.dtype:
                raise InvalidError(f"its body turns a carried {old.dtype} into {new.dtype}")
            if old.rank != new.rank:
                raise MustPeelError("a carried value whose rank changes")
        if not may_empty and any(
            n.low and not sizes.known_le(1, carried[k].shape[axis])
            for (k, axis), n in extents.items()
        ):
            return self._traced(places, may_empty=True)
        outputs = [goes_on, *carried, *pieces]
        captured = [x for x in trace.reads(outputs) if x not in inputs]
        return _Step(trace.region([*inputs, *captured], outputs), captured, extents, is_counted)

    def _settled(self) -> _Step:
        """The body, with a symbol for each size of a carried value that an iteration changes. Any
        other size that it gives is checked to be the first one, written in another way."""
        step = first = self._traced()
        while fresh := [x for x in step.changed() if x not in step.extents]:
            step = self._traced([*step.extents, *fresh])
        changed = step.changed()
        for k, axis in first.changed():
            is_steady = (k, axis) not in changed or not step.varies(step.carried[k].shape[axis])
            is_spread = not first.varies(first.carried[k].shape[axis])
            if self.carried[k].shape[axis] == 1 and is_spread and is_steady:
                raise MustPeelError("a carried value that is broadcast to another shape")
        return step if len(changed) == len(step.extents) else self._traced(changed)

    def _most(self) -> Size | None:
        """A bound on the iterations' numbers, unless it is one that stands for none."""
        known = self.node.state.known(self.limit)
        return known[0] if known and sizes.hint(known[0]) < DType.i32.limits[1] else None

    def _trips(self, step: _Step, limit: Value, each: Size) -> Size | None:
        """The number of iterations, or else a bound on it that wastes little memory if `each`
        elements are set aside for every one."""
        if (most := self.node.sizes(limit)[0] if step.is_counted else self._most()) is None:
            return None
        is_cheap = step.is_counted or sizes.hint(most) * max(sizes.hint(each), 1) <= _MOST_SPARE
        return sizes.maximum(most - self.start, 0) if is_cheap else None

    def _scan_shapes(
        self, step: _Step, rooms: Mapping[_Place, Size], limit: Value
    ) -> tuple[list[Sequence[Size]], bool]:
        """Room for the scan outputs, and whether they are sure to fill it."""
        if not (pieces := step.pieces):
            return [], True
        is_ragged = any(step.varies(x.shape[0]) for x in pieces)
        each = sizes.total(x.type.count for x in pieces)
        trips = None if is_ragged else self._trips(step, limit, each)
        unknown = [*dict.fromkeys(n for x in pieces for n in x.shape[1:] if step.varies(n))]

        def measure(made: Sequence[Value], kept: Sequence[Value], _: object) -> list[Value]:
            totals = (ops.add(n, x.shape[0]) for n, x in zip(kept, made, strict=False))
            return [*totals, *map(_number, unknown)]

        enough = limit if trips is None else ops.minimum(limit, self.start + 1)
        seen = [_number(0) for _ in (*pieces, *unknown)]
        if unknown or trips is None:
            seen = self._run(step, rooms, enough, seen, measure)[2]
        found = dict(zip(unknown, map(self.node.define, seen[len(pieces) :]), strict=True))
        if trips is None:
            # Pieces of one length have one total, so their outputs are known to match in size.
            totals = {x.shape[0]: n for x, n in zip(pieces, seen, strict=False)}
            lengths = {length: self.node.define(total) for length, total in totals.items()}
        else:
            lengths = {x.shape[0]: trips * x.shape[0] for x in pieces}
        shapes = ([lengths[x.shape[0]], *(found.get(n, n) for n in x.shape[1:])] for x in pieces)
        return [*shapes], step.is_counted or trips is None

    def _room(self, step: _Step, place: _Place, limit: Value) -> Size | None:
        (k, axis), extent = place, step.extents[place]
        was, becomes = self.carried[k].shape[axis], step.carried[k].shape[axis]
        if sizes.known_le(becomes, extent):
            return was
        if not step.varies(becomes):
            return sizes.maximum(was, becomes)
        if step.varies(gain := becomes - extent):
            return None
        each = gain * sizes.product(p.without(self.carried[k].shape, [axis]))
        trips = self._trips(step, limit, each)
        return None if trips is None else was + sizes.maximum(gain, 0) * trips

    def _rooms(self, step: _Step, limit: Value) -> dict[_Place, Size]:
        """The room that the carried values need. Where sizes do not say, an outer loop runs this
        one from its start, with at least twice the room each time, until nothing overflows."""
        known = {place: self._room(step, place, limit) for place in step.extents}
        rooms = {place: room for place, room in known.items() if room is not None}
        if not (places := [place for place in known if place not in rooms]):
            return rooms
        state = self.node.state
        starts = [_number(2 * self.carried[k].shape[axis] + _FIRST_ROOM) for k, axis in places]
        inputs = [Value(x.type) for x in (self.goes_on, *starts)]
        with tracing(state) as trace:
            tried = dict(zip(places, map(self.node.define, inputs[1:]), strict=True))
            ends = self._run(step, rooms | tried, limit, [], lambda *_: [], may_overflow=True)[1]
            needed = dict(zip(step.extents, ends, strict=True))
            overflows = {x: ops.gt(needed[x], tried[x]) for x in places}
            larger = (ops.select(overflows[x], ops.mul(needed[x], 2), tried[x]) for x in places)
            outputs = [functools.reduce(ops.or_, overflows.values()), *larger]
        captured = [x for x in trace.reads(outputs) if x not in inputs]
        operands = [ops.as_value(True, DType.bool), *starts, *captured]
        search = While(
            region(lambda overflowed, *_: [overflowed], operands),
            trace.region([*inputs, *captured], outputs),
        )
        _, *enough = apply_control(state, search, *operands)
        return rooms | dict(zip(places, map(self.node.define, enough), strict=True))

    def _written(
        self, pieces: Sequence[Value], kept: Sequence[Value], effects: list[Node]
    ) -> list[Value]:
        """What is kept is the scan outputs, and then how much of each has been written."""
        message = f"the iterations give tensors of different shapes ({self.node.source})"
        scans, ends = [], []
        for piece, scan, end in zip(pieces, kept, kept[len(pieces) :], strict=False):
            pairs = (x for x in zip(piece.shape[1:], scan.shape[1:], strict=True) if x[0] != x[1])
            effects += (make_node(Check(RuntimeError, message), ops.eq(*x)) for x in pairs)
            # A shape cast would fail before that check, and say less.
            fitted = _fitted(piece, (piece.shape[0], *scan.shape[1:]))
            scans.append(ops.scatter(scan, [0], [ops.add(ops.iota(piece.shape[:1]), end)], fitted))
            ends.append(ops.add(end, piece.shape[0]))
        return scans + ends

    def _run(
        self,
        step: _Step,
        rooms: Mapping[_Place, Size],
        limit: Value,
        kept: Sequence[Value],
        keep: _Keeper,
        may_overflow: bool = False,
    ) -> tuple[list[Value], list[Value], list[Value]]:
        """The carried values' last buffers, their extents in those, and what `keep` has kept. The
        loop ends early by lowering its limit, as it does once an extent outgrows its room."""
        buffers = [_fitted(x, _shape(x, k, rooms)) for k, x in enumerate(self.carried)]
        lengths = [_number(self.carried[k].shape[axis]) for k, axis in step.extents]
        groups = [_number(self.start)], buffers, lengths, kept, [limit], step.captured
        operands = [*itertools.chain(*groups)]

        def grouped(values: Sequence[Value]) -> list[list[Value]]:
            rest = iter(values)
            return [[*itertools.islice(rest, len(group))] for group in groups]

        def advance(inputs: Sequence[Value]) -> Graph:
            (number,), old, lengths, kept, (limit,), captured = grouped(inputs)
            effects = [*map(make_node, map(AsSize, step.extents.values()), lengths)]
            carried = (_corner(x, _shape(x, k, step.extents)) for k, x in enumerate(old))
            (goes_on, *made), inner = inline(step.graph, [number, *carried, *captured])
            effects += inner
            extents = {(k, axis): made[k].shape[axis] for k, axis in step.extents}
            new = [ops.shape_cast(made[k], _shape(x, k, extents)) for k, x in enumerate(old)]
            outputs = [ops.add(number, 1), *map(_stored, old, new), *map(_number, extents.values())]
            outputs += keep(made[len(old) :], kept, effects)
            if may_overflow or not step.is_counted:
                fits = (ops.le(n, rooms[place]) for place, n in extents.items() if may_overflow)
                outputs.append(ops.select(functools.reduce(ops.and_, fits, goes_on), limit, 0))
            return Graph.of((), inputs, outputs, effects)

        more = region(lambda *xs: [ops.lt(xs[0], grouped(xs)[4][0])], operands)
        loop = While(more, advance([Value(x.type) for x in operands]))
        _, last, lengths, kept, *_ = grouped(apply_control(self.node.state, loop, *operands))
        return last, lengths, kept
