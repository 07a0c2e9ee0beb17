"""Builds a `While` from a loop's body.

A `While` carries tensors of fixed shapes. So a tensor that grows lies in a buffer with room for
its last size, and each iteration writes its scan outputs in place, as one row of another. If the
rows' number or shape depends on data, the loop first runs without them to find it.
"""

from __future__ import annotations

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

_MOST_SPARE, _MOST_GROWN = 1 << 20, 1 << 28
"""The elements set aside, for iterations that may never come, of a scan output and of a tensor
that grows."""
_MOST_GROWING_TRIPS = 1 << 31


class Iteration(NamedTuple):
    goes_on: Value
    carried: Sequence[Value]
    rows: Sequence[Value]


Body: TypeAlias = Callable[[Value, Sequence[Value]], Iteration]
"""Builds one iteration from its number and the carried values."""
_Place: TypeAlias = tuple[int, int]
"""A carried value's position, and one of its axes."""
_Keeper: TypeAlias = Callable[[Value, Sequence[Value], Sequence[Value], list[Node]], list[Value]]
"""Updates what is kept of the rows, from the iteration's number, its rows, and what was kept."""


class MustUnrollError(Exception):
    """A `While` cannot do this loop. The message completes "Loop with ..."."""


class MustPeelError(MustUnrollError):
    """The first iteration gives a carried value another shape, which it may keep from then on."""


@dataclass(frozen=True)
class _Step:
    graph: Graph
    """From the number, the carried and the captured values, to the fields of an `Iteration`."""
    captured: Sequence[Value]
    counter: Symbol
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
    def rows(self) -> Sequence[Value]:
        return self.graph.outputs[self._count :]

    def varies(self, size: Size) -> bool:
        return bool(sizes.symbols(size) & {*self.graph.unbacked_symbols(), *self.extents.values()})


def _shape(x: Value, k: int, extents: Mapping[_Place, Size]) -> tuple[Size, ...]:
    return tuple(extents.get((k, axis), n) for axis, n in enumerate(x.shape))


def _corner(x: Value, shape: Sequence[Size]) -> Value:
    if x.shape == tuple(shape):
        return x
    return apply(p.Slice((0,) * x.rank, (1,) * x.rank, tuple(shape)), x)


def _with_corner(x: Value, update: Value) -> Value:
    return apply(p.UpdateSlice((0,) * x.rank, (1,) * x.rank), x, update)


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
        buffers = self._buffers(step)
        limit = ops.select(self.goes_on, self.limit, 0)
        unknown = [*dict.fromkeys(n for x in step.rows for n in x.shape if step.varies(n))]
        room = 0 if not step.rows else self._trips(limit) if step.is_counted else self._spare(step)
        is_exact, found = step.is_counted or room is None, dict[Size, Size]()
        if unknown or room is None:
            enough = limit if room is None else ops.minimum(limit, self.start + 1)
            zeros = [_number(0) for _ in unknown]
            count, _, _, seen = self._run(
                step, buffers, enough, zeros, lambda *_: [*map(_number, unknown)]
            )
            found = dict(zip(unknown, map(node.define, seen), strict=True))
            room = node.define(count) if room is None else room
        shapes = ((room, *(found.get(n, n) for n in x.shape)) for x in step.rows)
        blanks = [ops.full(shape, 0, x.dtype) for shape, x in zip(shapes, step.rows, strict=True)]
        count, last, lengths, scans = self._run(step, buffers, limit, blanks, self._written)
        extents = dict(zip(step.extents, map(node.define, lengths), strict=True))
        length = room if is_exact or not scans else node.define(count)
        carried = [_corner(x, _shape(x, k, extents)) for k, x in enumerate(last)]
        return carried, [ops.slice_axis(x, 0, 0, length) for x in scans]

    def _traced(self, places: Sequence[_Place] = ()) -> _Step:
        state, knowledge = self.node.state, self.node.state.knowledge
        extents = {place: knowledge.symbol() for place in places}
        types = (TensorType(x.dtype, _shape(x, k, extents)) for k, x in enumerate(self.carried))
        inputs = [number := Value(TensorType(DType.i64, ())), *map(Value, types)]
        # As a size, the number has bounds, so that `x[i : i + 1]` can be known to have one row.
        most = self._most()
        high = max(most - 1, self.start) if isinstance(most, int) and most < _MOST_GROWN else np.inf
        counter = Symbol(knowledge.symbol().name, self.start, high, self.start)
        knowledge.tell(number, np.array(counter, object))
        knowledge.tentative[counter] = number, 0
        state.iterations.append(number)
        try:
            with tracing(state) as trace:
                goes_on, carried, rows = self.body(number, inputs[1:])
                is_counted = state.known(goes_on) == [1]
        finally:
            state.iterations.pop()
        outputs = [goes_on, *carried, *rows]
        captured = [x for x in trace.reads(outputs) if x not in inputs]
        graph = trace.region([*inputs, *captured], outputs)
        return _Step(graph, captured, counter, extents, is_counted)

    def _settled(self) -> _Step:
        """The body, with a symbol for each size of a carried value that an iteration changes. Any
        other size that it gives is checked to be the first one, written in another way."""
        step, places = self._traced(), list[_Place]()
        for k, (old, new) in enumerate(zip(self.carried, step.carried, strict=True)):
            if old.dtype is not new.dtype:
                raise InvalidError(f"its body turns a carried {old.dtype} into {new.dtype}")
            if old.rank != new.rank:
                raise MustPeelError("a carried value whose rank changes")
            places += [(k, axis) for axis, n in enumerate(old.shape) if n != new.shape[axis]]
        if not places:
            return step
        general, changing = self._traced(places), list[_Place]()
        for (k, axis), extent in general.extents.items():
            if general.carried[k].rank != self.carried[k].rank:
                raise MustUnrollError("a carried value whose rank changes")
            was, becomes = self.carried[k].shape[axis], step.carried[k].shape[axis]
            then = general.carried[k].shape[axis]
            is_steady = then == extent or not general.varies(then)
            if was == 1 and is_steady and not step.varies(becomes):
                raise MustPeelError("a carried value that is broadcast to another shape")
            changing += [(k, axis)] * (then != extent)
        return general if changing == places else self._traced(changing) if changing else step

    def _most(self) -> Size | None:
        known = self.node.state.known(self.limit)
        return known[0] if known else None

    def _trips(self, limit: Value) -> Size:
        return sizes.maximum(self.node.sizes(limit)[0] - self.start, 0)

    def _spare(self, step: _Step) -> Size | None:
        """The most iterations that there can be, if rows for them all take little memory."""
        if (most := self._most()) is None:
            return None
        each = sum(max(sizes.hint(x.type.count), 1) for x in step.rows)
        return self._trips(self.limit) if sizes.hint(most) * each <= _MOST_SPARE else None

    def _buffers(self, step: _Step) -> list[Value]:
        """The first carried values, padded to the greatest sizes that they reach."""
        rooms = {place: self._room(step, place) for place in step.extents}
        return [
            ops.pad(
                x, [0] * x.rank, [n - m for n, m in zip(_shape(x, k, rooms), x.shape, strict=True)]
            )
            for k, x in enumerate(self.carried)
        ]

    def _room(self, step: _Step, place: _Place) -> Size:
        """No iteration is taken to add more than the first can. Writing to the buffer checks it."""
        (k, axis), extent = place, step.extents[place]
        was, becomes = self.carried[k].shape[axis], step.carried[k].shape[axis]
        if sizes.known_le(becomes, extent):
            return was
        if not step.varies(becomes):
            return sizes.maximum(was, becomes)
        if (high := sizes.bounds(becomes)[1]) <= _MOST_SPARE:
            return sizes.maximum(was, int(high))
        if step.varies(gain := becomes - extent):
            at_first = sizes.substitute(gain, {step.counter: self.start})
            gain = at_first if sizes.hint(at_first) == 1 else gain  # As for `x[i : i + 1]`.
        if step.varies(gain) and (high := sizes.bounds(gain)[1]) <= _MOST_SPARE:
            gain = int(high)
        most = self._most()
        each = sizes.hint(gain * sizes.product(p.without(self.carried[k].shape, [axis])))
        if step.varies(gain) or (most is not None and sizes.hint(most) * each > _MOST_GROWN):
            raise MustUnrollError("a carried value that grows with no bound that is known")
        if most is None:
            most = self.node.define(ops.maximum(self.limit, 0), 0, _MOST_GROWING_TRIPS)
        return was + sizes.maximum(gain, 0) * sizes.maximum(most - self.start, 0)

    def _written(
        self, number: Value, rows: Sequence[Value], scans: Sequence[Value], effects: list[Node]
    ) -> list[Value]:
        message = f"the iterations give tensors of different shapes ({self.node.source})"
        for row, scan in zip(rows, scans, strict=True):
            pairs = (x for x in zip(row.shape, scan.shape[1:], strict=True) if x[0] != x[1])
            effects += (make_node(Check(ValueError, message), ops.eq(*x)) for x in pairs)
        place = ops.sub(number, self.start) if self.start else number
        return [
            ops.scatter(scan, [0], [place], _fitted(row, scan.shape[1:]))
            for row, scan in zip(rows, scans, strict=True)
        ]

    def _run(
        self,
        step: _Step,
        buffers: Sequence[Value],
        limit: Value,
        kept: Sequence[Value],
        keep: _Keeper,
    ) -> tuple[Value, list[Value], list[Value], list[Value]]:
        """The number of iterations, the last buffers, the extents in them, and what `keep` has
        kept. The loop ends early by lowering its limit."""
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
            new = [self._stored(step, k, x, made[k]) for k, x in enumerate(old)]
            lengths = [_number(made[k].shape[axis]) for k, axis in step.extents]
            outputs = [ops.add(number, 1), *new, *lengths]
            outputs += keep(number, made[len(old) :], kept, effects)
            outputs += [] if step.is_counted else [ops.select(goes_on, limit, 0)]
            return Graph.of((), inputs, outputs, effects)

        more = region(lambda *xs: [ops.lt(xs[0], grouped(xs)[4][0])], operands)
        loop = While(more, advance([Value(x.type) for x in operands]))
        (end,), last, lengths, kept, *_ = grouped(apply_control(self.node.state, loop, *operands))
        return ops.sub(end, self.start), last, lengths, kept

    def _stored(self, step: _Step, k: int, buffer: Value, new: Value) -> Value:
        if not (own := {x: new.shape[x[1]] for x in step.extents if x[0] == k}):
            return ops.shape_cast(new, buffer.shape)
        return _with_corner(buffer, ops.shape_cast(new, _shape(buffer, k, own)))


def _fitted(x: Value, shape: Sequence[Size]) -> Value:
    """`x` in a shape that a `Check` finds to be its own. A shape cast would fail before that."""
    amounts = [sizes.maximum(n - m, 0) for n, m in zip(shape, x.shape, strict=True)]
    return _corner(ops.pad(x, [0] * x.rank, amounts), shape)
