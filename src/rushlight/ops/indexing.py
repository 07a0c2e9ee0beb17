"""Ops on positions: of the elements that are set, of a sorted order, and of distinct slices."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from rushlight import ops
from rushlight.ir import DType, Size, Value, apply, make_node, sizes
from rushlight.ir.composites import Sort
from rushlight.ir.control import While, region
from rushlight.ir.primitives import Combiner, identity
from rushlight.ops import Operand
from rushlight.ops.elementary import floor_quotient

Reduction: TypeAlias = Combiner | Literal["mean"]
_MOST_UNROLLED_COLUMNS = 64
"""Some consumers of MLIR run a loop of sorts wrongly, so few columns do without one."""


def flags(mask: Value) -> Value:
    """Whether each element is set, in one row."""
    return ops.convert(ops.flatten(mask), DType.bool)


def count_set(mask: Value) -> Value:
    return ops.reduce(ops.convert(flags(mask), DType.i64), "add", [0])


def set_positions(mask: Value, count: Size) -> Value:
    """The flat positions of the first `count` elements that are set, and then the mask's length."""
    return ops.repeat_positions(flags(mask), count)


def coordinates(flat: Value, shape: Sequence[Size]) -> list[Value]:
    found: list[Value] = []
    for size in reversed(shape[1:]):
        flat, rest = ops.div(flat, size), flat
        found.insert(0, ops.sub(rest, ops.mul(flat, size)))
    return [flat, *found] if shape else []


def from_front(index: Value, size: Size) -> Value:
    """An i64 index in which a negative one counts from the end, as one from the front."""
    # The minimum shows that an index which fits in 32 bits still does.
    return ops.select(ops.lt(index, 0), ops.add(ops.minimum(index, 0), size), index)


def is_within(index: Value, size: Size) -> Value:
    return ops.and_(ops.ge(index, 0), ops.lt(index, size))


def along_axis(index: Value, axis: int) -> list[Value]:
    """One index for each axis: `index` for `axis`, and the element's own position for the rest."""
    return [index if k == axis else ops.iota(index.shape, k) for k in range(index.rank)]


def scatter_reduce(
    x: Value,
    axes: Sequence[int],
    indices: Sequence[Value],
    updates: Value,
    reduction: Reduction | None,
    include_self: bool = True,
) -> Value:
    """A scatter with a reduction, or with none. A mean of integers is rounded down."""
    if reduction is None:
        return ops.scatter(x, axes, indices, updates)
    if x.dtype.compute is not x.dtype:  # A sum in a half type would soon stop growing.
        wide = ops.widen(x), axes, indices, ops.widen(updates)
        return ops.convert(scatter_reduce(*wide, reduction, include_self), x.dtype)
    combiner: Combiner = "add" if reduction == "mean" else reduction
    if x.dtype is DType.bool:
        combiner = "or" if combiner in ("add", "max") else "and"
    if not include_self:
        x = ops.scatter(x, axes, indices, ops.as_value(identity(combiner, x.dtype), x.dtype))
    result = ops.scatter(x, axes, indices, updates, combiner)
    if reduction != "mean":
        return result
    counts = ops.full(x.shape, include_self, DType.i64)
    counts = ops.scatter(counts, axes, indices, ops.as_value(1, DType.i64), "add")
    counts = ops.convert(ops.maximum(counts, 1), x.dtype)
    return ops.div(result, counts) if x.dtype.is_float else floor_quotient(result, counts)


def triangle(side: Callable[[Value, Operand], Value], x: Value, diagonal: Operand) -> Value:
    """Zeros, but for the elements on one `side` of a diagonal: `ops.le` keeps the lower."""
    diagonals = ops.sub(ops.iota(x.shape[-1:]), ops.iota([x.shape[-2], 1]))
    return ops.select(side(diagonals, diagonal), x, 0)


def pick(rows: Value, positions: Value) -> Value:
    """Gather along the last axis, with separate positions for each row."""
    return ops.gather(rows, range(rows.rank), along_axis(positions, rows.rank - 1))


def in_order(rows: Value, count: Size | None = None, descending: bool = False) -> list[Value]:
    """The first `count` elements of each sorted row, and their original positions."""
    positions = apply(Sort(rows.shape[-1] if count is None else count, descending), rows)
    return [pick(rows, positions), positions]


def _lexical_order(rows: Value) -> Value:
    """The rows' positions in order, by a stable sort on each column from the last to the first."""

    def step(left: Value, order: Value, rows: Value) -> list[Value]:
        keys = ops.gather(rows, [0, 1], [order, column := ops.sub(left, 1)])
        return [column, ops.gather(order, [0], [in_order(keys)[1]])]

    (size, width), first = rows.shape, ops.as_value(rows.shape[1], DType.i64)
    operands = [first, ops.iota([size]), rows]
    if isinstance(width, int) and width <= _MOST_UNROLLED_COLUMNS:
        for _ in range(width):
            operands[:2] = step(*operands)
        return operands[1]
    more = region(lambda left, *_: [ops.gt(left, 0)], operands)
    return make_node(While(more, region(step, operands)), *operands).results[1]


class Distinct(NamedTuple):
    values: Value
    firsts: Value
    """Where each of the values first occurs."""
    inverse: Value
    """Which of the values each slice is."""
    counts: Value


def distinct(slices: Value, sort: bool, define: Callable[[Value], Size]) -> Distinct:
    """The distinct slices across the first axis. Unless they are sorted, only neighbours are
    merged. `define` makes a size of their number."""
    size, width = slices.shape[0], sizes.product(slices.shape[1:])
    rows = ops.reshape(slices, (size, width))
    order = _lexical_order(rows) if sort else ops.iota([size])
    rows, places = ops.gather(rows, [0], [order]), ops.iota([size])
    differs = ops.reduce(ops.ne(rows, ops.gather(rows, [0], [ops.sub(places, 1)])), "or", [1])
    starts = ops.or_(ops.eq(places, 0), differs)
    firsts = set_positions(starts, count := define(count_set(starts)))
    numbers = ops.sub(ops.scan(ops.convert(starts, DType.i64), "add", 0), 1)
    return Distinct(
        ops.reshape(ops.gather(rows, [0], [firsts]), (count, *slices.shape[1:])),
        ops.gather(order, [0], [firsts]),
        ops.scatter(ops.full([size], 0, DType.i64), [0], [order], numbers),
        ops.sub(ops.slice_axis(set_positions(starts, count + 1), 0, 1, count), firsts),
    )
