"""`NonMaxSuppression`: filter by score, sort, and then one loop over what is left."""

from collections.abc import Sequence

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, one_of, rule, unless_empty
from rushlight.frontend.onnx.tensors import InvalidError
from rushlight.ir import DType, Shape, Value, make_node, sizes
from rushlight.ir.control import While, region
from rushlight.ops import add, div, indexing, mul, sub

_BLOCK = 32
"""How many of the boxes that have been kept one iteration compares a candidate with."""


def _at(x: Value, index: Value) -> Value:
    return ops.gather(x, [0], [index])


def _corners(boxes: Value, is_centred: int) -> Value:
    """`[boxes, 4]`: the two least coordinates, and then the two greatest."""
    rows = ops.reshape(boxes, (sizes.product(boxes.shape[:2]), 4))
    a, b = (ops.slice_axis(rows, 1, start, 2) for start in (0, 2))
    if is_centred:
        return ops.concat([sub(a, mul(b, 0.5)), add(a, mul(b, 0.5))], 1)
    return ops.concat([ops.minimum(a, b), ops.maximum(a, b)], 1)


def _sides(x: Value) -> list[Value]:
    return [ops.reshape(ops.slice_axis(x, 0, k, 1), x.shape[1:]) for k in range(4)]


def _overlap(a: Sequence[Value], b: Sequence[Value], threshold: Value) -> Value:
    """Whether the intersection over the union exceeds the threshold."""
    shared = [*map(ops.maximum, a[:2], b[:2]), *map(ops.minimum, a[2:], b[2:])]
    first, second, both = (
        mul(*(ops.maximum(sub(box[k + 2], box[k]), 0) for k in (0, 1))) for box in (a, b, shared)
    )
    return ops.gt(div(both, sub(add(first, second), both)), threshold)


def _candidates(scores: Value, threshold: Value | None, node: Context) -> Value:
    """The flat positions of the scores above the threshold: row by row, and the best first."""
    if threshold is None:
        rows = ops.reshape(scores, (sizes.product(scores.shape[:2]), scores.shape[2]))
        order = indexing.in_order(rows, descending=True)[1]
        return ops.flatten(add(order, mul(ops.iota(rows.shape), rows.shape[1])))
    passes = ops.gt(scores, threshold)
    count = node.define(indexing.count_set(passes), 0, sizes.bounds(scores.type.count)[1])
    places = indexing.set_positions(passes, count)
    best = _at(places, indexing.in_order(_at(ops.flatten(scores), places), descending=True)[1])
    return _at(best, indexing.in_order(ops.convert(div(best, scores.shape[2]), DType.i32))[1])


def _kept(shape: Shape, candidates: Value, *settings: Value) -> Sequence[Value]:
    """How many candidates are kept, and a vector that starts with them.

    The settings are the corners, the most to keep of a row, and the threshold. A candidate meets
    only the boxes that have been kept of its row, up to the first block that suppresses it, and a
    row is left as soon as it is full. So the work does not grow as the square of the candidates.
    """
    (batch, classes, boxes), (total,) = shape, candidates.shape
    ends = ops.search_sorted(div(candidates, boxes), ops.iota([batch * classes]))

    def step(*operands: Value) -> list[Value]:
        at, block, in_row, count, kept, table, *fixed = operands
        candidates, ends, corners, most, threshold = fixed
        row = div(candidate := _at(candidates, at), boxes)
        box = _at(corners, add(mul(div(row, classes), boxes), sub(candidate, mul(row, boxes))))
        # The candidate takes the next free place at once, and stays there only if `count` grows.
        kept = ops.scatter(kept, [0], [count], candidate)
        table = ops.scatter(table, [0, 2], [div(in_row, _BLOCK), ops.rem(in_row, _BLOCK)], box)
        overlaps = _overlap(_sides(box), _sides(_at(table, block)), threshold)
        left = sub(in_row, mul(block, _BLOCK))
        is_suppressed = ops.reduce(ops.and_(overlaps, ops.lt(ops.iota([_BLOCK]), left)), "or", [0])
        is_decided = ops.or_(is_suppressed, ops.le(left, _BLOCK))
        gain = ops.convert(ops.xor(is_decided, is_suppressed), DType.i64)
        in_row, end = add(in_row, gain), _at(ends, row)
        at = ops.select(ops.ge(in_row, most), end, add(at, ops.convert(is_decided, DType.i64)))
        block, in_row = (
            ops.select(is_decided, 0, add(block, 1)),
            ops.select(ops.eq(at, end), 0, in_row),
        )
        return [at, block, in_row, add(count, gain), kept, table]

    zero, blocks = ops.as_value(0, DType.i64), boxes // _BLOCK + 1
    tables = ops.full([total], 0, DType.i64), ops.full([blocks, 4, _BLOCK], 0, settings[0].dtype)
    first = ops.select(ops.gt(settings[1], 0), zero, total)
    operands = [first, zero, zero, zero, *tables, candidates, ends, *settings]
    more = region(lambda at, *_: [ops.lt(at, total)], operands)
    return make_node(While(more, region(step, operands)), *operands).results[3:5]


def _scalar(x: Value | None) -> Value | None:
    return (given := unless_empty(x)) and ops.reshape(given, ())


@rule("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
    node: Context,
) -> Value:
    if boxes.rank != 3 or scores.rank != 3:
        raise InvalidError("its boxes and its scores are not both of rank 3")
    boxes = ops.shape_cast(boxes, (scores.shape[0], scores.shape[2], 4))
    corners = _corners(boxes, one_of("center_point_box", center_point_box, 0, 1))
    if (most := _scalar(max_output_boxes_per_class)) is None:
        return ops.full((0, 3), 0, DType.i64)
    overlap = _scalar(iou_threshold) or ops.as_value(0, boxes.dtype)
    is_share = ops.and_(ops.ge(overlap, 0), ops.le(overlap, 1))
    node.check(is_share, RuntimeError, "iou_threshold is not between 0 and 1")
    candidates = _candidates(scores, _scalar(score_threshold), node)
    count, kept = _kept(scores.shape, candidates, corners, most, overlap)
    kept = _at(kept, ops.iota([node.define(count, 0, sizes.bounds(scores.type.count)[1])]))
    return ops.concat([ops.unsqueeze(x, 1) for x in indexing.coordinates(kept, scores.shape)], 1)
