"""Brings what branches, loops and calls pass to their regions within TOSA's types and level 8k."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from rushlight import ops
from rushlight.ir import DType, Graph, Node, Value, make_node, sizes
from rushlight.ir.binding import inline
from rushlight.ir.control import Call, Control, If, While
from rushlight.ir.graph import sizes_within
from rushlight.passes.rewrite import Replacement, rewrite
from rushlight.targets.mlir.printer import is_static
from rushlight.targets.mlir.tosa_level import MAX_NESTING, MAX_RANK, MAX_TENSOR_LIST_SIZE

_STAND_INS = {DType.f64: DType.f32, DType.u64: DType.i64}


def with_legal_regions(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Control) for node in graph.nodes):
        return graph
    return rewrite(_within_nesting(graph, 1), _repacked)


def _within_nesting(graph: Graph, depth: int) -> Graph:
    """A branch that lies too deep computes both sides and selects, unless one might never end."""

    def rule(node: Node) -> Replacement:
        if depth < MAX_NESTING or not isinstance(op := node.op, If) or op.has_effect:
            return None
        if any(isinstance(x.op, While) for side in op.regions() for x in side.walk()):
            return None
        condition, *operands = node.operands
        sides = (inline(side, operands)[0] for side in (op.then, op.otherwise))
        return [ops.select(condition, *pair) for pair in zip(*sides, strict=True)]

    return rewrite(graph, rule, regions=lambda region: _within_nesting(region, depth + 1))


class _Packing:
    """How some tensors cross into or out of a region. Empty ones do not. Given the `room` that a
    list has, high ranks are flattened, and small tensors are concatenated until the rest fit."""

    def __init__(self, values: Sequence[Value], room: int | None) -> None:
        self._types = [x.type for x in values]
        self._flattens = room is not None
        kept = [k for k, x in enumerate(values) if 0 not in x.shape]
        self._groups = {k: [k] for k in kept}
        static = [k for k in kept if is_static(values[k].shape)]
        leaders: dict[DType, int] = {}
        for k in sorted(static, key=lambda k: sizes.hint(values[k].type.count)):
            leader = leaders.setdefault(values[k].dtype, k)
            if room is not None and len(self) > room and leader != k:
                self._groups[leader] += self._groups.pop(k)
        self.is_needed = [x.type for x in self.pack(values)] != self._types

    def __len__(self) -> int:
        return len(self._groups)

    def pack(self, values: Sequence[Value]) -> list[Value]:
        packed = []
        for group in self._groups.values():
            dtype = values[group[0]].dtype
            parts = [ops.convert(values[k], _STAND_INS.get(dtype, dtype)) for k in group]
            is_flat = parts[1:] or (self._flattens and parts[0].rank > MAX_RANK)
            packed.append(ops.concat([*map(ops.flatten, parts)], 0) if is_flat else parts[0])
        return packed

    def unpack(self, packed: Sequence[Value]) -> list[Value]:
        values = [ops.full(x.shape, 0, x.dtype) for x in self._types]
        for x, group in zip(packed, self._groups.values(), strict=True):
            start: sizes.Size = 0
            for k in group:
                type = self._types[k]
                part = ops.slice_axis(x, 0, start, type.count) if group[1:] else x
                values[k] = ops.convert(ops.reshape(part, type.shape), type.dtype)
                start += type.count
        return values


def _repacked(node: Node) -> Replacement:
    if not isinstance(op := node.op, Control):
        return None
    # Each symbol may take one more operand, whose length gives it to the region.
    symbols = {s for x in op.regions() for size in sizes_within(x) for s in size.symbols}
    room = None if isinstance(op, Call) else MAX_TENSOR_LIST_SIZE - len(symbols)
    flags = node.operands[: isinstance(op, If)]
    carried = node.operands[: len(node.results) if isinstance(op, While) else 0]
    fixed = node.operands[len(flags) + len(carried) :]
    # What a loop does not change is packed first, since that is done once.
    given = _Packing(fixed, room and room - len(carried))
    made = _Packing(node.results, room and room - len(given) * bool(carried))
    if not (given.is_needed or made.is_needed):
        return None
    state = made.pack(carried) if carried else []
    operands = [*state, *given.pack(fixed)]

    def rebuilt(region: Graph, pack: Callable[[Sequence[Value]], list[Value]]) -> Graph:
        inputs = [Value(x.type) for x in operands]
        first = made.unpack(inputs[: len(state)]) if carried else []
        outputs, effects = inline(region, first + given.unpack(inputs[len(state) :]))
        return Graph.of((), inputs, pack(outputs), effects)

    regions = {
        name: rebuilt(x, list if name == "condition" else made.pack)
        for name, x in op.attributes().items()
        if isinstance(x, Graph)
    }
    new = make_node(replace(op, **regions), *flags, *operands)
    return [*made.unpack(new.results), new]
