"""Reads PyTorch's control flow into calls that hold a trace for each of their regions.

A trace has only `cond` and `while_loop`. `scan`, `map` and the rest are written as loops.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import fx

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.trace.aliasing import Alias, Functionaliser, Storage
from rushlight.frontend.torch.trace.calls import (
    AtenCall,
    CannotTraceError,
    Tensor,
    Trace,
    leaves,
    map_leaves,
)
from rushlight.frontend.torch.trace.tracer import Tracer
from rushlight.ir import Size
from rushlight.ir.sizes import symbols

Function: TypeAlias = Callable[..., Any]
"""It takes and gives aliases and numbers, and adds to whichever trace is current."""


def _row(x: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    return x.index_select(0, k[None])[0]


def _with_row(x: torch.Tensor, k: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
    return x.index_copy(0, k[None], row[None])


def _repeated(x: torch.Tensor, count: int) -> torch.Tensor:
    return x.expand(count, *x.shape).contiguous()


def _positions(x: torch.Tensor) -> torch.Tensor:
    return torch.arange(x.shape[0], device=x.device)


def _earlier(x: torch.Tensor, span: torch.Tensor) -> torch.Tensor:
    return x.index_select(0, (_positions(x) - span).clamp(min=0))


def _from_span(new: torch.Tensor, old: torch.Tensor, span: torch.Tensor) -> torch.Tensor:
    return torch.where((_positions(old) >= span).view(-1, *[1] * (old.dim() - 1)), new, old)


def _draws(module: fx.GraphModule) -> bool:
    return any(map(compat.is_random, compat.all_nodes(module)))


class ControlFlow:
    """Each public method takes the arguments of one of PyTorch's higher-order ops."""

    def __init__(self, tracer: Tracer, inline: Function, example: Any) -> None:
        """`inline(module, *args)` reads a graph into the trace. `example` is the op's result."""
        self._tracer, self._inline, self._examples = tracer, inline, [*leaves(example)]
        self._known = tracer.recorder.symbols

    def _call(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        return self._tracer.apply(function, args, kwargs)

    def _tensor(self, x: Any) -> Alias:
        return self._tracer.functionaliser.as_tensor(x)

    def _as_given(self, results: Sequence[Any], examples: Sequence[Any]) -> list[Any]:
        """Tensors, but numbers again where the examples are."""
        item = self._tracer.functionaliser.item
        return [
            item(x, self._known.converted(y)) if isinstance(y, (*compat.NUMBERS, int)) else x
            for x, y in zip(results, examples, strict=True)
        ]

    def _function(self, module: fx.GraphModule, carried: int = 0) -> Function:
        """A graph as a function, whose `carried` first arguments come as tensors."""
        nodes = module.graph.find_nodes(op="placeholder")[:carried]
        examples = [
            x if isinstance(x, compat.NUMBERS) else None for x in map(compat.example_value, nodes)
        ]

        def function(*args: Any) -> list[Any]:
            given = *self._as_given(args[:carried], examples), *args[carried:]
            return [*leaves(self._inline(module, *given))]

        return function

    def _region(self, function: Function, operands: Sequence[Any]) -> Trace:
        inputs, tracer = list[Storage](), self._tracer

        def as_input(x: Any) -> Any:
            if not isinstance(x, Alias):
                return x
            inputs.append(Storage(Tensor(replace(x.meta, offset=0))))
            return Alias(inputs[-1])

        args, outer, inner = map_leaves(as_input, operands), tracer.functionaliser, Functionaliser()
        starts, inner.source = tuple(storage.value for storage in inputs), outer.source
        tracer.functionaliser = inner
        try:
            outputs = [inner.read(inner.as_tensor(x)) for x in function(*args)]
        finally:
            tracer.functionaliser = outer
        if any(storage.written for storage in inputs):
            raise CannotTraceError("a branch or a loop that writes to a tensor from outside it")
        return Trace(starts, tuple(inner.calls), tuple(outputs))

    def _control(self, op: Any, operands: Sequence[Any], regions: Sequence[Trace]) -> list[Alias]:
        outer = self._tracer.functionaliser
        tensors = [outer.read(x) for x in leaves(operands) if isinstance(x, Alias)]
        results = [Tensor(replace(x.meta, offset=0)) for x in regions[-1].outputs]
        outer.calls.append(
            AtenCall(op, (*tensors,), (*results,), outer.source, regions=(*regions,))
        )
        return [Alias(Storage(result)) for result in results]

    def _loop(
        self, test: Function, body: Function, carried: Sequence[Any], fixed: Sequence[Any]
    ) -> list[Alias]:
        operands = [*map(self._tensor, carried), *fixed]
        shapes = [x.meta.shape for x in operands[: len(carried)]]
        regions = (
            self._region(test, operands),
            self._region(lambda *args: self._shaped(body(*args), shapes), operands),
        )
        return self._control(compat.WHILE_LOOP, operands, regions)

    def _shaped(self, results: Sequence[Any], shapes: Sequence[Sequence[Size]]) -> list[Alias]:
        """PyTorch has found these sizes equal, but may spell them otherwise."""
        with_shape = self._tracer.functionaliser.with_shape
        pairs = zip(map(self._tensor, results), shapes, strict=True)
        return [x if x.meta.shape == (*shape,) else with_shape(x, shape) for x, shape in pairs]

    def _counted(
        self, count: Size | Alias, body: Function, carried: Sequence[Any], fixed: Sequence[Any]
    ) -> list[Alias]:
        """`body` takes the iteration's number first."""

        def test(k: Alias, *rest: Any) -> list[Alias]:
            return [self._call(torch.lt, k, rest[-1])]

        def step(k: Alias, *rest: Any) -> list[Alias]:
            return [self._call(torch.add, k, 1), *body(k, *rest[:-1])]

        return self._loop(test, step, [0, *carried], [*fixed, count])[1:]

    def cond(self, condition: Any, *rest: Any) -> list[Any]:
        """Sizes that depend on the branch are found first, by a `cond` that gives nothing else."""
        (*modules, operands), flag = rest, self._tensor(condition)
        present = [x for x in self._examples if x is not None]
        shapes = [[*map(self._known.size, getattr(x, "shape", ()))] for x in present]

        def branches(ending: Function) -> list[Trace]:
            def branch(module: fx.GraphModule, *args: Any) -> Any:
                return ending(
                    [self._tensor(x) for x in self._function(module)(*args) if x is not None]
                )

            return [self._region(functools.partial(branch, x), operands) for x in modules]

        given = {
            s
            for x in leaves(operands)
            if isinstance(x, Alias)
            for n in x.meta.shape
            for s in symbols(n)
        }
        places = {
            size: (k, axis)
            for k, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
            if any(map(self._known.is_unbacked, symbols(size) - given))
        }
        if places:
            measured = branches(lambda xs: [xs[k].meta.shape[axis] for k, axis in places.values()])
            for size, x in zip(
                places, self._control(compat.COND, [flag, operands], measured), strict=True
            ):
                self._tracer.functionaliser.item(x, size)
        regions = branches(lambda xs: self._shaped(xs, shapes))
        made = iter(self._as_given(self._control(compat.COND, [flag, operands], regions), present))
        return [None if x is None else next(made) for x in self._examples]

    def while_loop(self, test: Any, body: Any, carried: Any, fixed: Any, **_: Any) -> list[Any]:
        parts = (self._function(x, len(carried)) for x in (test, body))
        return self._as_given(self._loop(next(parts), next(parts), carried, fixed), self._examples)

    def while_loop_stack_output(self, test: Any, body: Any, carried: Any, fixed: Any) -> list[Any]:
        """Each iteration's state, for the gradient. A first run of the loop counts them."""
        if _draws(test) or _draws(body):
            raise CannotTraceError("the gradient of a while_loop that draws random numbers")
        goes_on, advance, parts = self._function(test), self._function(body), len(carried)

        def counting(k: Alias, *rest: Any) -> list[Any]:
            return [self._call(torch.add, k, 1), *advance(*rest)]

        def keeping(k: Alias, *rest: Any) -> list[Any]:
            state = advance(*rest[:parts], *rest[2 * parts :])
            return [
                *state,
                *(
                    self._call(_with_row, x, k, y)
                    for x, y in zip(rest[parts:], state, strict=False)
                ),
            ]

        count = self._loop(lambda _, *rest: goes_on(*rest), counting, [0, *carried], fixed)[0]
        length = self._known.size(self._examples[0].shape[0])
        self._tracer.functionaliser.item(self._call(torch.clamp_min, count, 1), length)
        stacks = [self._call(_repeated, x, length) for x in carried]
        return self._counted(count, keeping, [*carried, *stacks], fixed)[parts:]

    def scan(self, module: Any, carried: Any, series: Any, fixed: Any) -> list[Any]:
        parts, advance = len(carried), self._function(module)
        stacks = [
            self._call(
                torch.zeros, [*map(self._known.size, x.shape)], dtype=x.dtype, device=x.device
            )
            for x in self._examples[parts:]
            if x is not None
        ]
        kept = parts + len(stacks)

        def body(k: Alias, *rest: Any) -> list[Any]:
            rows = (self._call(_row, x, k) for x in rest[kept : kept + len(series)])
            made = advance(*rest[:parts], *rows, *rest[kept + len(series) :])
            shown = zip(rest[parts:kept], (x for x in made[parts:] if x is not None), strict=True)
            return [*made[:parts], *(self._call(_with_row, x, k, y) for x, y in shown)]

        made = iter(
            self._counted(series[0].meta.shape[0], body, [*carried, *stacks], [*series, *fixed])
        )
        return [None if x is None else next(made) for x in self._examples]

    def map_impl(self, module: Any, series: Any, fixed: Any) -> list[Any]:
        return self.scan(module, (), series, fixed)

    def associative_scan(self, module: Any, series: Any, fixed: Any) -> list[Any]:
        """Hillis and Steele's scan. The function is pointwise, so it takes all the rows at once."""
        combine, count = self._function(module), series[0].meta.shape[0]

        def body(span: Alias, *rest: Any) -> list[Any]:
            old = rest[: len(series)]
            new = combine(*(self._call(_earlier, x, span) for x in old), *rest)
            chosen = (self._call(_from_span, *pair, span) for pair in zip(new, old, strict=True))
            return [self._call(torch.mul, span, 2), *chosen]

        return self._loop(
            lambda span, *_: [self._call(torch.lt, span, count)], body, [1, *series], fixed
        )[1:]
