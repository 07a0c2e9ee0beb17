"""Builds and runs Graphs without PyTorch: by hand, or at random."""

import ctypes
import math
import mmap
import random

import numpy as np
from systems import forbid

from rushlight import ops
from rushlight.ir import primitives as p
from rushlight.ir import sizes
from rushlight.ir.composites import (
    ArgReduce,
    Attention,
    AttentionBackward,
    KthPosition,
    MeanVar,
    SearchSorted,
    SegmentReduce,
    Softmax,
    Sort,
)
from rushlight.ir.control import If, While, region
from rushlight.ir.graph import Graph, Layout, Value, apply, make_node
from rushlight.ir.interpreter import interpret
from rushlight.ir.pointwise import widened
from rushlight.ir.shapes import dense_strides
from rushlight.ir.sizes import Symbol
from rushlight.ir.types import DType, TensorType
from rushlight.pipeline import compile_graph, with_frozen
from rushlight.support.dump import Dump
from rushlight.targets.registry import find


def tensor(*shape, dtype=DType.f32):
    return Value(TensorType(dtype, shape))


def graph_of(inputs, outputs, effects=()):
    symbols = {s for x in inputs for size in x.shape for s in sizes.symbols(size)}
    return Graph.of(sorted(symbols, key=str), inputs, outputs, effects)


def row_major(graph, mutated=()):
    inputs, fresh = graph.inputs, graph.outputs[: len(graph.outputs) - len(mutated)]
    strides = (tuple(dense_strides(x.shape) for x in side) for side in (inputs, fresh))
    return Layout(*strides, tuple(mutated))


def fenced(type, strides, bound, at_end=True):
    """An array with a page that cannot be touched right after it, or right before it."""
    shape = [sizes.evaluate(size, bound) for size in type.shape]
    steps = [sizes.evaluate(step, bound) * type.dtype.bytes for step in strides]
    span = type.dtype.bytes + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
    span, page = span if math.prod(shape) else 0, mmap.PAGESIZE
    room = -(-span // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + page + room):
        forbid(fence, page)
    offset = page + (room - span) * at_end
    return np.ndarray(shape, type.dtype.numpy, memory, offset, steps if span else None)


def run(program, graph, layout, bound, arrays, threads=2, at_end=True):
    """The outputs of a compiled graph, in fenced memory, with the mutated inputs last."""
    strides = layout.input_strides + layout.output_strides
    values = zip(graph.inputs + graph.outputs, strides, strict=False)
    memory = [fenced(value.type, steps, bound, at_end) for value, steps in values]
    for target, array in zip(memory, arrays, strict=False):
        target[...] = array
    program.run([bound[s] for s in graph.symbols], [a.ctypes.data for a in memory], threads)
    for k, array in enumerate(arrays):
        if k not in layout.mutated:
            np.testing.assert_array_equal(widened(memory[k]), widened(array))
    return memory[len(arrays) :] + [memory[k] for k in layout.mutated]


def compile_for_cpu(graph, layout=None):
    return compile_graph(graph, layout or row_major(graph), find("cpu"), Dump())


class WithFrozenInputs:
    """Runs like `compile_for_cpu(graph)`, with some inputs prepared anew for each call."""

    def __init__(self, graph, layout, frozen):
        self._parts, self._frozen = with_frozen(graph, layout, frozen, find("cpu")), frozen
        self._code = compile_for_cpu(self._parts.graph, self._parts.layout)
        self._inputs = len(graph.inputs)

    def run(self, sizes, addresses, threads):
        arrays = self._parts.prepare([addresses[k] for k in self._frozen], threads)
        addresses[self._inputs : self._inputs] = [x.address for x in arrays]
        self._code.run(sizes, addresses, threads)


class RandomGraph:
    """A graph over small whole numbers, whose results do not depend on the order of its sums.

    Only its last steps may be inexact; their results are compared with a tolerance.
    """

    _EXTENTS = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 24, 33, 70)
    _DTYPES = (DType.f32, DType.f64, DType.i32, DType.i64, DType.i8, DType.bf16, DType.f16)
    _MOST_ELEMENTS = 150_000

    def __init__(self, seed):
        self.random = r = random.Random(seed)
        self.symbols = [Symbol(n, r.choice([0, 2, 2]), hint=r.choice([3, 20, 40])) for n in "ab"]
        self.dtype = r.choice([DType.f32] * 6 + list(self._DTYPES))
        self.inputs, self.pool = [], []
        self.pool.append(self.input([self.extent() for _ in range(r.randint(1, 4))]))
        steps = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("step_")]
        steps += [self.step_binary] * 4 + [self.step_reduce, self.step_transpose] * 2
        for _ in range(r.randint(2, 14)):
            result = r.choice(steps)(self.pick())
            if result is not None and self.is_small(result.shape):
                self.pool.append(result)
        outputs = [self.pool[-1], *r.sample(self.pool, min(r.randint(0, 2), len(self.pool)))]
        if self.dtype in (DType.f32, DType.f64) and r.random() < 0.4:
            outputs += self.inexact(self.pick())
        fresh, mutated = len(outputs), []
        for k, x in enumerate(self.inputs):
            alike = [value for value in self.pool if value.type == x.type and value is not x]
            if alike and r.random() < 0.5:
                mutated.append(k)
                outputs.append(r.choice(alike))
        self.graph = Graph.of(self.symbols, self.inputs, outputs)
        strides = (tuple(map(self.strides, side)) for side in (self.inputs, outputs[:fresh]))
        self.layout = Layout(*strides, tuple(mutated))

    def is_small(self, shape):
        largest = sizes.evaluate(sizes.product(shape), dict.fromkeys(self.symbols, 21))
        return len(shape) <= 5 and largest <= self._MOST_ELEMENTS

    def extent(self):
        return self.random.choice(self.symbols if self.random.random() < 0.3 else self._EXTENTS)

    def strides(self, value):
        order, shape = list(range(value.rank)), value.shape
        if self.random.random() < 0.3:
            self.random.shuffle(order)
        if self.random.random() < 0.15:
            shape = [size + 1 for size in shape]
        gap = self.random.choice([1] * 12 + [2, 3])
        return tuple(step * gap for step in dense_strides(shape, order))

    def input(self, shape, dtype=None):
        while dtype is None and not self.pool and not self.is_small(shape):
            shape = shape[1:]
        self.inputs.append(tensor(*shape, dtype=dtype or self.dtype))
        return self.inputs[-1]

    def pick(self):
        return self.pool[-1] if self.random.random() < 0.6 else self.random.choice(self.pool)

    def axis(self, x):
        return self.random.randrange(x.rank)

    def like(self, shape):
        alike = [value for value in self.pool if value.shape == tuple(shape)]
        return (
            self.random.choice(alike) if alike and self.random.random() < 0.7 else self.input(shape)
        )

    def tamed(self, x):
        """Back among the numbers that every dtype holds exactly."""
        return ops.convert(ops.rem(ops.convert(x, DType.i32), 5), self.dtype)

    def step_binary(self, x):
        shape = [1 if self.random.random() < 0.2 else size for size in x.shape]
        function = self.random.choice(["add", "sub", "mul", "min", "max"])
        result = ops.pointwise(function, x, self.like(shape))
        return ops.maximum(ops.minimum(result, 6), -6)

    def step_select(self, x):
        other = ops.iota(x.shape, self.axis(x)) if x.rank else ops.as_value(1, DType.i64)
        return ops.select(ops.lt(ops.convert(x, DType.i64), other), ops.neg(x), self.like(x.shape))

    def step_transpose(self, x):
        return ops.transpose(x, self.random.sample(range(x.rank), x.rank))

    def step_reshape(self, x):
        factors = []
        for size in x.shape:
            part = self.random.choice([2, 3, 4])
            factors += self.random.sample([size // part, part], 2) if size % part == 0 else [size]
        if self.random.random() < 0.2:
            self.random.shuffle(factors)
        shape = []
        for factor in factors:
            shape.append(shape.pop() * factor if shape and self.random.random() < 0.4 else factor)
        return ops.reshape(x, shape)

    def region(self, x):
        axis, step = self.axis(x), self.random.choice([1, 1, 2, 3, 8])
        start = sizes.minimum(self.random.choice([0, 1, 3]), x.shape[axis])
        count = sizes.ceil_divide(x.shape[axis] - start, step)
        return axis, start, sizes.minimum(count, self.random.choice([1, 5, 99, 99])), step

    def step_slice(self, x):
        return ops.slice_axis(x, *self.region(x)) if x.rank else None

    def step_update(self, x):
        if x.rank:
            axis, start, count, step = self.region(x)
            update = ops.neg(ops.slice_axis(self.like(x.shape), axis, 0, count))
            return ops.update_axis(x, update, axis, start, step)

    def step_reverse(self, x):
        return ops.reverse(x, [self.axis(x)]) if x.rank else None

    def step_pad(self, x):
        before, after = ([self.random.choice([0, 0, 1, 9]) for _ in x.shape] for _ in "ba")
        return ops.pad(x, before, after, 3)

    def step_concat(self, x):
        others = [self.like(x.shape) for _ in range(self.random.choice([1, 1, 2, 4]))]
        return ops.concat([x, *others], self.axis(x)) if x.rank else None

    def step_broadcast(self, x):
        axis = self.random.randint(0, x.rank)
        wide = ops.unsqueeze(x, axis)
        return ops.broadcast(wide, ops.replaced(wide.shape, axis, self.extent()))

    def positions(self, x):
        axes = sorted(self.random.sample(range(x.rank), self.random.randint(1, min(x.rank, 2))))
        shape = [self.extent() for _ in range(self.random.randint(0, 2))]
        return axes, [ops.mul(self.input(shape, DType.i64), 3) for _ in axes]

    def step_gather(self, x):
        return ops.gather(x, *self.positions(x)) if x.rank else None

    def step_scatter(self, x):
        if x.rank:
            axes, indices = self.positions(x)
            shape = indices[0].shape + p.without(x.shape, axes)
            if self.is_small(shape):
                combiner = self.random.choice([None, "add", "max"])
                updates, base = (ops.convert(v, DType.i32) for v in (self.like(shape), x))
                if combiner != "add":
                    return ops.scatter(x, axes, indices, ops.convert(updates, x.dtype), combiner)
                return self.tamed(ops.scatter(base, axes, indices, updates, combiner))

    def step_reduce(self, x):
        axes = [axis for axis in range(x.rank) if self.random.random() < 0.4]
        if self.random.random() < 0.5:
            total = self.tamed(ops.reduce(ops.widen(x), "add", axes, keep=True))
        else:
            total = ops.maximum(ops.reduce(x, "max", axes, keep=True), -6)
        if self.random.random() < 0.5:
            return self.tamed(ops.sub(x, total))
        return ops.reshape(total, p.without(x.shape, axes))

    def step_scan(self, x):
        return self.tamed(apply(p.Scan("add", self.axis(x)), ops.widen(x))) if x.rank else None

    def step_arg_reduce(self, x):
        if x.rank and sizes.known_le(1, x.shape[axis := self.axis(x)]):
            return self.tamed(apply(ArgReduce(axis, self.random.random() < 0.5), x))

    def step_search(self, x):
        rows = x.shape[:-1] if self.random.random() < 0.3 else ()
        if self.is_small(shape := (*rows, self.extent())):
            return self.tamed(apply(SearchSorted(self.random.random() < 0.5), self.like(shape), x))

    def step_matmul(self, x):
        if x.rank >= 2 and self.is_small(shape := (*x.shape[:-2], x.shape[-1], self.extent())):
            flipped = ops.swap_axes(self.like((*shape[:-2], shape[-1], shape[-2])), -1, -2)
            return self.tamed(ops.matmul(x, self.random.choice([flipped, self.like(shape)])))

    def windows(self, rank):
        window, strides, gaps = (
            tuple(self.random.choice(choices) for _ in range(rank))
            for choices in ([1, 2, 3], [1, 1, 2], [1, 1, 2])
        )
        # Enough padding that even an empty axis holds no fewer than zero windows.
        before = tuple(
            self.random.randint(0, (k - 1) * d) for k, d in zip(window, gaps, strict=True)
        )
        after = tuple((k - 1) * d - b for k, d, b in zip(window, gaps, before, strict=True))
        return window, (strides, gaps, before, after)

    def step_pool(self, x):
        if x.rank and all(sizes.known_le(1, size) for size in x.shape):
            window, geometry = self.windows(self.random.randint(1, min(x.rank, 2)))
            return ops.maximum(apply(p.ReduceWindow(*geometry, window, "max"), x), -6)

    def step_convolution(self, x):
        if x.rank >= 3 and all(sizes.known_le(1, size) for size in x.shape[1:]):
            window, geometry = self.windows(x.rank - 2)
            groups = self.random.choice([1, 1, 2 if x.shape[1] % 2 == 0 else 1, x.shape[1]])
            shape = (groups * self.random.choice([1, 4, 7, 50]), x.shape[1] // groups, *window)
            if self.is_small(shape):
                return self.tamed(apply(p.Convolution(*geometry, groups), x, self.input(shape)))

    def inexact(self, x):
        if x.rank == 4 and sizes.known_le(1, x.shape[1]):
            batch, heads, queries, depth = x.shape
            rows = (batch, self.random.choice([heads, 1]), self.random.choice([150, self.extent()]))
            scores, values = (batch, heads, queries, rows[2]), (*rows, self.extent())
            if all(map(self.is_small, (scores, values, (*rows, depth)))):
                hidden = ops.select(ops.lt(self.like(scores), -1), -math.inf, self.like(scores))
                operands = (
                    x,
                    self.like((*rows, depth)),
                    self.like(values),
                    ops.as_value(1 / 64, x.dtype),
                )
                bias = [hidden] * (self.random.random() < 0.5)
                return list(
                    make_node(Attention(self.random.random() < 0.5), *operands, *bias).results
                )
        if x.rank and self.random.random() < 0.5:
            return [apply(Softmax(self.axis(x)), x)]
        return list(make_node(MeanVar((self.axis(x),)), x).results) if x.rank else []

    def array(self, x, shape, numbers):
        return x.dtype.cast(np.asarray(numbers.integers(-3, 5, shape)))

    def compare(self, got, wanted):
        np.testing.assert_allclose(widened(got), widened(wanted), rtol=1e-5, atol=1e-5)

    def check(self, calls=3, compile=compile_for_cpu):
        """One compilation must agree with the interpreter at several sizes."""
        graph, layout = self.graph, self.layout
        program = compile(graph, layout)
        numbers = np.random.default_rng(self.random.getrandbits(32))
        for call in range(calls):
            choices = [0, 1, 2, 3, 8, 13, 21]
            bound = {s: max(self.random.choice(choices), s.low) for s in self.symbols}
            shapes = ([sizes.evaluate(size, bound) for size in x.shape] for x in graph.inputs)
            arrays = [self.array(*x, numbers) for x in zip(graph.inputs, shapes, strict=True)]
            expected = interpret(graph, list(bound.values()), arrays)
            actual = run(program, graph, layout, bound, arrays, 1 + call % 2, at_end=call != 1)
            for got, wanted in zip(actual, expected, strict=True):
                self.compare(got, wanted)


class RandomUpdates(RandomGraph):
    """Also sorts, repeats, writes through views, loops and branches, which the CPU runs itself."""

    def step_sort(self, x):
        if x.rank:
            count = sizes.minimum(self.random.choice([1, 3, 999]), x.shape[-1])
            return self.tamed(apply(Sort(count, self.random.random() < 0.5), x))

    def step_rank(self, x):
        if x.rank:
            return self.tamed(apply(KthPosition(), x, self.input(x.shape[:-1], DType.i64)))

    def step_repeat(self, x):
        counts = ops.convert(ops.flatten(x), self.random.choice([DType.i64, DType.bool]))
        return self.tamed(ops.repeat_positions(counts, self.extent()))

    def step_segments(self, x):
        if x.rank:
            offsets = ops.scan(ops.mul(self.input([self.extent() + 1], DType.i64), 3), "max", 0)
            return self.tamed(apply(SegmentReduce("add"), ops.widen(x), offsets))

    def step_scatter_along(self, x):
        if x.rank:
            along, shape = (
                self.axis(x),
                [self.random.choice([n, n, self.extent()]) for n in x.shape],
            )
            if self.is_small(shape):
                indices = [ops.iota(shape, axis) for axis in range(x.rank)]
                indices[along] = self.input(shape, DType.i64)
                return ops.scatter(x, range(x.rank), indices, self.like(shape))

    def step_write_through(self, x, depth=2):
        if not x.rank:
            return None
        axis, start, count, step = self.region(x)
        order = self.random.sample(range(x.rank), x.rank)
        view = ops.transpose(ops.slice_axis(x, axis, start, count, step), order)
        shape, view = view.shape, self.random.choice([view, self.step_reshape(view)])
        for _ in range(self.random.randint(1, 2)):
            writes = [self.step_update, self.step_scatter_along]
            writes += [lambda x: self.step_write_through(x, depth - 1)] * depth
            self.pool.append(view := self.random.choice(writes)(view) or view)
        part = ops.transpose(ops.reshape(view, shape), ops.inverse(order))
        return ops.update_axis(x, part, axis, start, step)

    def _changed(self, x, other):
        """A value like `x`, from these two alone."""
        choice = self.random.random()
        if x.rank and choice < 0.5:
            axis, start, count, step = self.region(x)
            part = ops.slice_axis(self.random.choice([x, other]), axis, 0, count)
            return ops.update_axis(x, ops.neg(part), axis, start, step)
        return other if choice < 0.7 else self.tamed(ops.sub(self.step_reverse(x) or x, other))

    def step_loop(self, x):
        def body(turn, a, b, fixed):
            return [
                ops.add(turn, 1),
                self._changed(a, b),
                self._changed(b, self.random.choice([a, fixed])),
            ]

        operands = [self.input((), DType.i64), x, self.like(x.shape), self.like(x.shape)]
        more = region(lambda turn, *_: [ops.lt(turn, 2)], operands)
        _, first, second = make_node(While(more, region(body, operands)), *operands).results
        self.pool.append(first)
        return second

    def step_branch(self, x):
        operands = [x, self.like(x.shape)]
        sides = (region(lambda a, b: [self._changed(a, b)], operands) for _ in range(2))
        return apply(If(*sides), ops.gt(self.input(()), 0), *operands)

    def inexact(self, x):
        results = super().inexact(x)
        if not (results and isinstance(op := results[0].op, Attention)):
            return results
        grad = ops.div(self.like(results[0].shape), 8)
        operands = grad, *results[0].node.results, *results[0].operands
        return list(make_node(AttentionBackward(op.causal), *operands).results)


class RandomGemm(RandomGraph):
    """One product or convolution with an epilogue, large enough for every schedule."""

    def __init__(self, seed):
        self.random = r = random.Random(seed)
        self.symbols = [Symbol(n, r.choice([0, 2, 2]), hint=r.choice([3, 20, 200])) for n in "ab"]
        self.dtype = r.choice([DType.f32] * 6 + [DType.f64, DType.bf16, DType.f16])
        self.inputs, self.pool, self.turned = [], [None], {}
        result = self.convolution() if r.random() < 0.5 else self.product()
        if r.random() < 0.7:
            other = self.input([n if r.random() < 0.6 else 1 for n in result.shape], result.dtype)
            result = ops.maximum(ops.add(result, other), -9)
        self.graph = Graph.of(self.symbols, self.inputs, [result])
        self.layout = Layout(tuple(map(self.strides, self.inputs)), (self.strides(result),))

    def strides(self, value):
        last = [0, *range(2, value.rank), 1]
        if value.rank > 1 and self.random.random() < 0.4:
            return dense_strides(value.shape, last if value.rank > 2 else [1, 0])
        return super().strides(value)

    def size(self, *choices):
        return self.random.choice([*choices, *self.symbols])

    def product(self):
        r = self.random
        rows, depth = (
            self.size(1, 1, 2, 3, 4, 7, 16, 49, 130, 600),
            r.choice([2, 17, 64, 300, 1100]),
        )
        x, weight = self.input([rows, depth]), self.input([depth, r.choice([9, 48, 64, 101, 384])])
        if r.random() < 0.2:
            return ops.matmul(ops.swap_axes(weight, 0, 1), ops.swap_axes(x, 0, 1))
        if r.random() < 0.2:
            x = ops.broadcast(x, (2, rows, depth))
        return ops.matmul(x, weight)

    def convolution(self):
        r = self.random
        if r.random() < 0.4:  # Winograd's kind.
            window, groups, channels = (3, 3), 1, r.choice([32, 48])
            paddings = ((r.choice([1, 1, 2]), r.choice([1, 1, 2])) for _ in "ba")
            geometry, features = ((1, 1), (1, 1), *paddings), r.choice([32, 70, 130])
        else:
            window, geometry = self.windows(r.choice([1, 2, 2, 2, 3]))
            groups, channels = r.choice(
                [(1, 1), (1, 3), (1, 16), (1, 37), (3, 20), (20, 1), (75, 1), (9, 2), (5, 8)]
            )
            features = groups * r.choice(
                [1, 20, channels, channels, 4] if groups > 1 else [8, 20, 70]
            )
        space = [3] * len(window[2:]) + [self.size(5, 12, 14, 27) for _ in window[:2]]
        space[-1] = 150 if len(window) == 1 and r.random() < 0.5 else space[-1]
        space = [n if isinstance(n, int) else n + 1 for n in space]
        x = self.input([r.choice([1, 1, 2, 3]), groups * channels, *space])
        weight = self.input([features, channels, *window])
        return apply(p.Convolution(*geometry, groups), x, weight)
