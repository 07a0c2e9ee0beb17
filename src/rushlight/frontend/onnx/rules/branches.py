"""If. A condition that is known picks its branch at export."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rushlight import ops
from rushlight.errors import InputError
from rushlight.frontend.onnx.regions import Trace, apply_control, tracing
from rushlight.frontend.onnx.registry import (
    Context,
    Datum,
    Span,
    Subgraph,
    TensorSequence,
    rule,
    tensors_in,
)
from rushlight.frontend.onnx.tensors import InvalidError, RefusalError
from rushlight.ir import DType, Size, Value, sizes
from rushlight.ir.control import If
from rushlight.ir.graph import MisfitError


class _Branch(NamedTuple):
    trace: Trace
    results: list[Datum]

    @property
    def tensors(self) -> list[Value]:
        return [y for x in self.results for y in tensors_in(x)]

    @property
    def structure(self) -> list[object]:
        """What the two branches of a native `If` must have in common."""
        return [*map(_structure, self.results)]


def _structure(x: Datum | Span) -> object:
    if isinstance(x, TensorSequence):
        return x.earlier, [*map(_structure, x.items)]
    if isinstance(x, Span):
        return _structure(x.joined), _structure(x.lengths), x.axis
    return x and (x.dtype, x.rank)


def _rebuilt(x: Datum, tensors: Iterator[Value]) -> Datum:
    def item(y: Value | Span) -> Value | Span:
        first = next(tensors)
        return Span(first, y.lengths and next(tensors), y.axis) if isinstance(y, Span) else first

    if isinstance(x, TensorSequence):
        return TensorSequence((*map(item, x.items),), x.earlier)
    return x and next(tensors)


@rule("If")
def branch(
    condition: Value, *, then_branch: Subgraph, else_branch: Subgraph, node: Context
) -> list[Datum]:
    """Results of different ranks need a condition on sizes, which is assumed to stay as it is for
    typical ones, or else on inputs that an example fixes."""
    if len(then_branch.proto.output) != len(else_branch.proto.output):
        raise InvalidError("its branches differ in their number of outputs")
    flag, graphs = ops.reshape(condition, ()), (else_branch, then_branch)
    known = node.state.known(flag)
    if known and isinstance(known[0], int):
        return graphs[known[0]].run([])

    def assumed(side: int, problem: str) -> list[Datum]:
        node.check(flag if side else ops.not_(flag), RuntimeError, problem)
        return graphs[side].run([])

    sides = []
    for side in (1, 0):
        try:
            with tracing(node.state) as trace:
                sides.append(_Branch(trace, graphs[side].run([])))
        except InputError as error:
            if not isinstance(error.__context__, MisfitError):
                raise
            return assumed(1 - side, "the sizes do not fit together in the branch that is taken")
    if sides[0].structure == sides[1].structure:
        tensors = iter(_joined(flag, sides[0], sides[1], node))
        return [_rebuilt(x, tensors) for x in sides[0].results]
    if known:
        problem = "the program was exported for sizes that take the other branch"
        return assumed(sizes.hint(known[0]), problem)
    try:
        return graphs[node.ints(flag)[0]].run([])
    except RefusalError as error:
        problem = "branches whose results differ in rank or kind, and so"
        raise type(error)(f"{problem} {error}") from None


def _native(
    flag: Value, sides: Sequence[_Branch], outputs: Sequence[Sequence[Value]], node: Context
) -> list[Value]:
    pairs = [*zip((side.trace for side in sides), outputs, strict=True)]
    reads = [*dict.fromkeys(x for trace, made in pairs for x in trace.reads(made))]
    regions = (trace.region(reads, made) for trace, made in pairs)
    return apply_control(node.state, If(*regions), flag, *reads)


def _joined(flag: Value, then: _Branch, otherwise: _Branch, node: Context) -> list[Value]:
    """Each size in which the branches differ is chosen first. If one depends on a branch's own
    data, the branch runs twice: as far as that size, and then in full."""
    sides, known = (then, otherwise), node.state.known(flag)
    shapes = [
        [*zip(a.shape, b.shape, strict=True)]
        for a, b in zip(then.tensors, otherwise.tensors, strict=True)
    ]
    chosen: dict[tuple[Size, Size], Size] = {}
    inner = []
    for a, b in dict.fromkeys(pair for shape in shapes for pair in shape):
        if then.trace.varies(a) or otherwise.trace.varies(b):
            inner.append((a, b))
        elif a == b:
            chosen[a, b] = a
        elif known:
            chosen[a, b] = sizes.maximum(b + known[0] * (a - b), 0)
        else:
            chosen[a, b] = node.define(ops.select(flag, a, b))
    if inner:
        wanted = [[ops.as_value(pair[k], DType.i64) for pair in inner] for k in (0, 1)]
        chosen.update(zip(inner, map(node.define, _native(flag, sides, wanted, node)), strict=True))
    outputs = [
        [
            ops.shape_cast(x, [chosen[pair] for pair in shape])
            for x, shape in zip(side.tensors, shapes, strict=True)
        ]
        for side in sides
    ]
    return _native(flag, sides, outputs, node)
