"""Scatters into state, such as a KV cache, as updates of slices, which a consumer does in place.

None is a loop over the updates: IREE copies a loop-carried tensor in every step.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from rushlight import ops
from rushlight.ir import Graph, Node, Size, Symbol, Value, apply, make_node, sizes
from rushlight.ir import primitives as p
from rushlight.ir.effects import AsSize
from rushlight.ir.pointwise import Pointwise
from rushlight.passes.expansions import indexed
from rushlight.passes.rewrite import Replacement, rewrite

_MOST_UNROLLED = 8


def writes_one_slice(node: Node) -> bool:
    """Whether a scatter replaces one slice, as each step of a loop does, of axes that have one."""
    return node.operands[2].type.count == 1 and _replaces_slices(node)


def _replaces_slices(node: Node) -> bool:
    op, shape = node.op, node.operands[0].shape
    assert isinstance(op, p.Scatter)
    return op.combiner is None and all(sizes.known_le(1, shape[axis]) for axis in op.axes)


def _may_alias(node: Node) -> bool:
    """Whether a consumer may leave a node's result in its operand's buffer, as one dense piece."""
    if not isinstance(node.op, p.Slice):
        return isinstance(node.op, p.Reshape | p.ShapeCast | p.Transpose)
    whole, shape = node.operands[0].shape, node.op.shape
    first = next((axis for axis, size in enumerate(shape) if size != 1), len(shape))
    return shape[first + 1 :] == whole[first + 1 :]


def copying_updates(graph: Graph, kept: Collection[Value]) -> set[Node]:
    """The updates whose operand is still needed afterwards, as the inputs in `kept` are, and those
    that shift a part of it onto itself."""
    shifts: set[Node] = set()
    origin: dict[Value, Value] = {}
    last_reader: dict[Value, Node | None] = {}
    writers: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        operands = [origin.get(x, x) for x in node.operands]
        last_reader.update(dict.fromkeys(operands, node))
        if _may_alias(node):
            origin[node.results[0]] = operands[0]
        elif isinstance(node.op, p.UpdateSlice | p.Scatter):
            writers[operands[0]].append(node)
            if operands[0] is operands[1] and not _moves_apart(node):
                shifts.add(node)
    last_reader.update(dict.fromkeys(origin.get(x, x) for x in (*graph.outputs, *kept)))
    return shifts | {y for x, nodes in writers.items() for y in nodes if last_reader[x] is not y}


def _moves_apart(node: Node) -> bool:
    """Whether an update copies a slice of its own operand to a place that does not meet it."""
    x, part, *_ = node.operands
    while isinstance(part.op, p.Reshape | p.ShapeCast):
        part = part.operands[0]
    if not (isinstance(node.op, p.UpdateSlice) and isinstance(part.op, p.Slice)):
        return False
    if part.operands[0] is not x or part.shape != node.operands[1].shape:
        return False
    columns = zip(node.op.starts, part.op.starts, part.shape, strict=True)
    is_dense = set(node.op.steps + part.op.steps) <= {1}
    return is_dense and any(sizes.known_le(n, sizes.maximum(a - b, b - a)) for a, b, n in columns)


def can_overwrite(graph: Graph, old: Value, new: Value, copying: Collection[Node]) -> bool:
    """Whether an output can be stored in an input's memory as soon as it is computed, even by a
    consumer that does not wait for the input's other readers."""
    readers = Counter(x for node in graph.nodes for x in {*node.operands}) + Counter(graph.outputs)

    def leads_to_old(x: Value) -> bool:
        """Through steps that each leave their result where their operand lies."""
        pending = [x]
        while pending and old not in pending:
            x = pending.pop()
            if isinstance(x.op, p.UpdateSlice | p.Scatter | p.Reshape | p.ShapeCast):
                pending += x.operands[:1] if x.node not in copying else ()
            elif isinstance(x.op, Pointwise):
                pending += [y for y in {*x.operands} if y.type == x.type and is_private(y)]
        return old in pending

    def is_private(x: Value) -> bool:
        """Whether nothing else reads a value, or the memory that it may share."""
        while readers[x] == 1 and isinstance(x.op, p.Reshape | p.ShapeCast):
            x = x.operands[0]
        return readers[x] == 1

    is_own = new.node is not None and graph.outputs.count(new) == 1
    return is_own and (readers[old] == 0 or leads_to_old(new))


def with_updates_in_place(graph: Graph, state: Collection[int]) -> Graph:
    """`state` holds the positions of the inputs that the program mutates."""
    held, spans = {graph.inputs[k] for k in state}, _Spans()

    def is_state(x: Value) -> bool:
        while isinstance(x.op, p.Scatter | p.UpdateSlice | p.Reshape | p.ShapeCast):
            x = x.operands[0]
        return x in held

    def rule(node: Node) -> Replacement:
        if not isinstance(op := node.op, p.Scatter) or not is_state(node.operands[0]):
            return None
        count = node.operands[2].type.count
        if isinstance(count, int) and count <= _MOST_UNROLLED and _replaces_slices(node):
            return _one_by_one(op, count, *node.operands) if count > 1 else None
        return _within_spans(op, spans, *node.operands)

    return rewrite(graph, rule, regions=lambda region: region) if held else graph


def _one_by_one(op: p.Scatter, count: int, x: Value, updates: Value, *indices: Value) -> Value:
    updates = ops.reshape(updates, (count, *p.without(x.shape, op.axes)))
    for k in range(count):
        places = (ops.slice_axis(ops.flatten(index), 0, k, 1) for index in indices)
        x = apply(op, x, ops.slice_axis(updates, 0, k, 1), *places)
    return x


class _Spans:
    """The stretch of an axis that an index reaches. All of a model's layers share one."""

    def __init__(self) -> None:
        self._known: dict[tuple[Value, Size], tuple[Size, Size, Value]] = {}
        self._numbers = itertools.count()

    def of(self, index: Value, size: Size, effects: list[Node]) -> tuple[Size, Size, Value]:
        """Its start, its length, and the index from its start. Adds new sizes to `effects`."""

        def define(value: Value) -> Size:
            name, most = f"_span{next(self._numbers)}", sizes.bounds(size)[1]
            symbol = Symbol(name, 0, most, hint=sizes.hint(index.type.count))
            effects.append(make_node(AsSize(symbol), value))
            return symbol

        if (index, size) not in self._known:
            places, axes = indexed.clamp(index, size), range(index.rank)
            end = ops.minimum(ops.maximum(ops.reduce(ops.add(places, 1), "max", axes), 0), size)
            start = ops.minimum(ops.reduce(places, "min", axes), end)
            sized = define(start), define(ops.sub(end, start))
            self._known[index, size] = *sized, ops.sub(places, start)
        return self._known[index, size]


def _within_spans(
    op: p.Scatter, spans: _Spans, x: Value, updates: Value, *indices: Value
) -> Sequence[Value | Node]:
    """Only the part from the least index to the greatest is taken out, rewritten and put back.
    Where the positions are consecutive, as a prompt's are, that is no larger than the updates."""
    starts: list[Size] = [0] * x.rank
    shape, steps, effects, places = [*x.shape], (1,) * x.rank, list[Node](), []
    for axis, index in zip(op.axes, indices, strict=True):
        starts[axis], shape[axis], place = spans.of(index, x.shape[axis], effects)
        places.append(place)
    part = apply(op, apply(p.Slice((*starts,), steps, (*shape,)), x), updates, *places)
    return [*effects, apply(p.UpdateSlice((*starts,), steps), x, part)]
