"""Loop and Scan. A few short iterations are unrolled, and `iteration.py` builds the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from rushlight import ops
from rushlight.frontend.onnx.iteration import (
    Iteration,
    Loop,
    MustPeelError,
    MustUnrollError,
    Varies,
)
from rushlight.frontend.onnx.model import subgraphs
from rushlight.frontend.onnx.registry import (
    Context,
    Datum,
    Span,
    Subgraph,
    TensorSequence,
    axis_in,
    rule,
)
from rushlight.frontend.onnx.rules.sequences import as_span, item_shape, joined
from rushlight.frontend.onnx.tensors import InvalidError, RefusalError
from rushlight.ir import DType, Size, Value
from rushlight.ops.recurrent import LONGEST_UNROLLED

_MOST_UNROLLED_NODES, _MOST_FORCED = 256, 1024
"""The nodes that a loop is unrolled into by choice, and its iterations if there is no choice."""
_READS_A_SEQUENCE = {"SequenceAt", "SequenceErase", "SequenceLength", "ConcatFromSequence"}
_Body: TypeAlias = Callable[[Value, Sequence[Datum]], list[Datum]]
"""From the iteration's number and the carried values: the condition, those, and the rows."""


def _op_types(graph: Any) -> Iterator[str]:
    for node in graph.node:
        yield node.op_type
        yield from (name for inner in subgraphs(node) for name in _op_types(inner))


def _tensors(data: Sequence[Datum]) -> list[Value]:
    if len(found := [x for x in data if isinstance(x, Value)]) < len(data):
        raise InvalidError("a condition or a scan output is not a tensor")
    return found


def _ragged_axis(x: TensorSequence, varies: Varies) -> int | None:
    """The axis, if any, along which the tensors that an iteration appends may differ in size."""
    spans = [*map(as_span, x.items)]
    if len({len(item_shape(span)) for span in spans}) == 1:
        columns = enumerate(zip(*map(item_shape, spans), strict=True))
        axes = {k for k, each in columns if len({*each}) > 1 or varies(each[0])}
        return min({span.axis for span in spans if span.lengths} or axes, default=None)
    raise MustUnrollError("tensors of several ranks appended to a sequence")


def _true() -> Value:
    return ops.as_value(True, DType.bool)


@dataclass
class _Progress:
    """A loop, of which `done` iterations have been unrolled."""

    body: _Body
    limit: Value
    goes_on: Value
    carried: list[Datum]
    node: Context
    done: int = 0
    rows: list[list[Value]] = field(default_factory=list)

    def finish(self, graph: Any) -> list[Datum]:
        """The last carried values, and then the scan outputs."""
        known, names = self.node.state.concrete(self.limit), [*_op_types(graph)]
        most = min(LONGEST_UNROLLED, _MOST_UNROLLED_NODES // max(len(names), 1))
        if {"Loop", "Scan"} & {*names}:
            most = 1
        if not all(isinstance(x, Value) for x in self.carried):
            most = LONGEST_UNROLLED
        if _READS_A_SEQUENCE & {*names}:
            most = _MOST_FORCED
        if known is not None and known <= most and self._unroll(int(known)) and self.done:
            return self._results()
        return self._rest(may_peel=True)

    def _rest(self, may_peel: bool) -> list[Datum]:
        try:
            return self._native()
        except MustUnrollError as error:
            if not (may_peel and isinstance(error, MustPeelError)):
                return self._forced(error)
        starts = ops.and_(self.goes_on, ops.gt(self.limit, self.done))
        problem = "a loop that changes the shape of what it carries must run at least once"
        self.node.check(starts, RuntimeError, problem)
        self._peel()
        return self._rest(may_peel=False)

    def _step(
        self, number: Value, carried: Sequence[Datum]
    ) -> tuple[Value, list[Datum], list[Value]]:
        goes_on, *rest = self.body(number, carried)
        if len(rest) < len(carried):
            raise InvalidError("its body gives fewer values than it carries")
        flag, *rows = _tensors([goes_on, *rest[len(carried) :]])
        return ops.reshape(flag, ()), rest[: len(carried)], rows

    def _peel(self) -> None:
        number = self.node.tensor_of([self.done], ())
        self.goes_on, self.carried, rows = self._step(number, self.carried)
        self.rows.append(rows)
        self.done += 1

    def _unroll(self, count: int) -> bool:
        """Goes on while the condition is known. Says whether that has finished the loop."""
        while self.done < count and (flag := self.node.state.known(self.goes_on)) != [0]:
            if flag != [1]:
                return False
            self._peel()
        return True

    def _forced(self, reason: Exception) -> list[Datum]:
        try:
            (count,) = self.node.ints(self.limit)
        except RefusalError as error:
            raise type(error)(f"{reason}, and so {error}") from None
        if count > _MOST_FORCED or not (self._unroll(count) and self.done):
            raise RefusalError(f"{reason}, unless it runs a fixed 1 to {_MOST_FORCED} times")
        return self._results()

    def _results(self, rest: Sequence[Value] = ()) -> list[Datum]:
        """`rest` has the rows of the iterations that were not unrolled."""
        if not self.rows:
            return [*self.carried, *rest]
        scans = [[ops.unsqueeze(x, 0) for x in each] for each in zip(*self.rows, strict=True)]
        for pieces, x in zip(scans, rest, strict=False):
            pieces.append(ops.reshape(x, (x.shape[0], *pieces[0].shape[1:])))
        return [*self.carried, *(ops.concat(pieces, 0) for pieces in scans)]

    def _native(self) -> list[Datum]:
        if None in self.carried:
            raise MustUnrollError("a carried optional that is empty")
        lists = {k: x for k, x in enumerate(self.carried) if isinstance(x, TensorSequence)}
        appended: dict[int, Span] = {}

        def body(number: Value, tensors: Sequence[Value], varies: Varies) -> Iteration:
            opened = {k: TensorSequence((), earlier=object()) for k in lists}
            goes_on, carried, rows = self._step(number, self._merged(tensors, opened))
            for k, given in opened.items():
                new = carried[k]
                if not isinstance(new, TensorSequence) or new.earlier is not given.earlier:
                    raise MustUnrollError("a carried sequence that it does more than append to")
                if new.items:
                    appended[k] = joined(new.items, _ragged_axis(new, varies), self.node)
            pieces = [
                part
                for x in appended.values()
                for part in (ops.move_axes(x.joined, [x.axis], 0), x.lengths)
                if part
            ]
            tensors = _tensors([x for k, x in enumerate(carried) if k not in lists])
            return Iteration(goes_on, tensors, [ops.unsqueeze(x, 0) for x in rows] + pieces)

        tensors = [x for x in self.carried if isinstance(x, Value)]
        last, scans = Loop(body, self.done, self.limit, self.goes_on, tensors, self.node).build()
        for k, like in reversed(appended.items()):
            lengths = like.lengths and scans.pop()
            span = Span(ops.move_axes(scans.pop(), [0], like.axis), lengths, like.axis)
            lists[k] = TensorSequence((*lists[k].items, span), lists[k].earlier)
        self.carried = self._merged(last, lists)
        return self._results(scans)

    def _merged(self, tensors: Sequence[Value], lists: dict[int, TensorSequence]) -> list[Datum]:
        rest = iter(tensors)
        return [lists.get(k) or next(rest) for k in range(len(self.carried))]


def _as_declared(x: Value, port: Any) -> Value:
    """A body may take its number and its condition as vectors of one element."""
    return ops.reshape(x, [1] * len(port.type.tensor_type.shape.dim))


@rule("Loop")
def loop(
    trips: Value | None, condition: Value | None, *carried: Datum, body: Subgraph, node: Context
) -> list[Datum]:
    """With a trip count and no first condition, ONNX ignores the condition that the body gives."""
    if len(body.proto.input) != len(carried) + 2 or not body.proto.output:
        raise InvalidError("its body does not take, or does not give, what it carries")

    def step(number: Value, carried: Sequence[Datum]) -> list[Datum]:
        first = map(_as_declared, (number, _true()), body.proto.input)
        goes_on, *rest = body.run([*map(node.state.folded, first), *carried])
        return [_true() if trips and not condition else goes_on, *rest]

    limit = ops.as_value(ops.reshape(trips, ()) if trips else DType.i64.limits[1], DType.i64)
    goes_on = ops.reshape(condition, ()) if condition else _true()
    return _Progress(step, limit, goes_on, [*carried], node).finish(body.proto)


def _row(x: Value, number: Value) -> Value:
    if (known := ops.uniform(number)) is None:
        return ops.gather(x, [0], [number])
    return ops.reshape(ops.slice_axis(x, 0, int(known), 1), x.shape[1:])


def _scanned(
    step: Callable[[Sequence[Datum]], list[Datum]],
    state: Sequence[Value],
    series: Sequence[Value],
    graph: Any,
    node: Context,
) -> list[Value]:
    """`step` takes the state and a row of each series, and gives the state and rows of its own."""
    length: Size = series[0].shape[0]
    series = [ops.shape_cast(x, (length, *x.shape[1:])) for x in series]

    def body(number: Value, carried: Sequence[Datum]) -> list[Datum]:
        return [_true(), *step([*carried, *(_row(x, number) for x in series)])]

    limit = ops.as_value(length, DType.i64)
    return _tensors(_Progress(body, limit, _true(), [*state], node).finish(graph))


def _or_zeros(settings: Sequence[int], count: int) -> Sequence[int]:
    if len(settings) not in (0, count):
        raise InvalidError(f"it has {len(settings)} axes or directions for {count} tensors")
    return settings or [0] * count


@rule("Scan")
def scan(
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    node: Context,
) -> list[Value]:
    if not 0 < num_scan_inputs <= len(operands):
        raise InvalidError(f"it cannot scan {num_scan_inputs} of its inputs")
    count = len(operands) - num_scan_inputs

    def settings(tensors: Sequence[Value], *given: Sequence[int]) -> Iterator[Any]:
        return zip(tensors, *(_or_zeros(x, len(tensors)) for x in given), strict=True)

    series = [
        ops.reverse(ops.move_axes(x, [axis_in(axis, x.rank)], 0), [0] * bool(backwards))
        for x, axis, backwards in settings(operands[count:], scan_input_axes, scan_input_directions)
    ]
    results = _scanned(body.run, operands[:count], series, body.proto, node)
    return results[:count] + [
        ops.move_axes(ops.reverse(x, [0] * bool(backwards)), [0], axis_in(axis, x.rank))
        for x, axis, backwards in settings(
            results[count:], scan_output_axes, scan_output_directions
        )
    ]


@rule("Scan", until=8)
def scan_batches(
    lengths: Value | None,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    node: Context,
) -> list[Value]:
    """The first axis of every tensor is a batch's."""
    if lengths is not None:
        raise RefusalError("sequence_lens")

    def one(rows: Sequence[Datum]) -> list[Datum]:
        return [
            *scan(
                *_tensors(rows),
                body=body,
                num_scan_inputs=num_scan_inputs,
                scan_input_directions=directions,
                node=node,
            )
        ]

    return _scanned(one, [], operands, body.proto, node)
