"""Branches and loops over tensors, in `scf`, for the linalg target."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from rushlight.ir import DType, Node, Size, sizes
from rushlight.ir.control import If, While
from rushlight.targets.mlir.options import MlirOptions
from rushlight.targets.mlir.printer import ModuleText, Ssa, is_static, listed, region, types
from rushlight.targets.mlir.searching import Searching
from rushlight.targets.mlir.sizes import MlirTensor

_MOST_ELEMENTS = 1 << 48
"""No address space holds a tensor of this many elements."""


class ControlFlow(Searching):
    def __init__(self, module: ModuleText, options: MlirOptions) -> None:
        super().__init__(module, options)
        self._limits = itertools.count(_MOST_ELEMENTS)

    def _passed(self, x: MlirTensor) -> MlirTensor:
        """`x`, to be handed to a loop or out of a region. It is not copied.

        Where two paths meet, and a dynamic tensor has a constant offset in its buffer on one of
        them, IREE 3.14 takes that for its offset on both. An `scf.if` whose other branch never
        runs hides the offset from that analysis.
        """
        if is_static(x.shape):
            return x
        # Each has a limit of its own, or the branches would be merged, and share a buffer again.
        count, most = self.size(sizes.product(x.shape)), self.size(next(self._limits))
        exists = self.scalars.function("lt", DType.u64, count, most)
        # If the program had the same fill, IREE would share it and make a select of the branch.
        if x.dtype is DType.bool:
            odd = self.scalars.function("eq", DType.u64, count, most)
        else:
            pattern = np.full(x.dtype.bytes, 0x5A, np.uint8).view(x.dtype.numpy)
            odd = self.scalars.constant(pattern.reshape(()), x.dtype)
        return self._either(exists, x, lambda: self._named("linalg.fill", [odd], x))

    def _carried(self, x: Ssa) -> Ssa:
        """IREE 3.14 crashes on a loop unless it sees that each tensor keeps its sizes. The reshape
        changes nothing, but spells them alike before the loop and after each step."""
        if not isinstance(x, MlirTensor) or is_static(x.shape):
            return x
        return self._passed(self._resized(x, x.shape))

    def _either(self, holds: Ssa, x: MlirTensor, otherwise: Callable[[], MlirTensor]) -> MlirTensor:
        with self.b.block() as kept:
            self.b.end("scf.yield", [x])
        with self.b.block() as replaced:
            self.b.end("scf.yield", [other := otherwise()])
        text = f"scf.if {holds} -> ({x.type}) {region(kept)} else {region(replaced)}"
        return self.tensor(self.b.op(text, x.type), x.dtype, other.shape)

    def _if(self, op: If, node: Node) -> list[MlirTensor]:
        condition, branches = self._scalar(node.operands[0]), []
        operands = [*map(self.materialise, node.operands[1:])]
        for branch in (op.then, op.otherwise):
            with self.b.block() as block:
                self.b.end("scf.yield", [*map(self._passed, self.run(branch, operands))])
            branches.append(region(block))
        results = self.types_of(node.results)
        text = f"scf.if {condition} -> ({listed(results)}) {' else '.join(branches)}"
        return self.tensors(self.b.several(text, *results), node.results)

    def _loop(
        self,
        starts: Sequence[Ssa],
        condition: Callable[[list[Ssa]], Ssa],
        body: Callable[[list[Ssa]], Sequence[Ssa]],
    ) -> list[Ssa]:
        starts = [*map(self._carried, starts)]
        before, after = ([self.b.fresh(x.type) for x in starts] for _ in range(2))
        with self.b.block() as test:
            self.b.end(f"scf.condition({condition(before)})", before)
        with self.b.block() as step:
            self.b.end("scf.yield", [*map(self._carried, body(after))])
        given = listed(f"{name} = {start}" for name, start in zip(before, starts, strict=True))
        text = f"scf.while ({given}) : ({types(before)}) -> ({types(before)}) {region(test)}"
        return self.b.several(f"{text} do {region(step, after)}", *(x.type for x in before))

    def _while(self, op: While, node: Node) -> list[MlirTensor]:
        operands, count = self.operands(node), len(node.results)

        def inputs(state: Sequence[Ssa]) -> list[MlirTensor]:
            return self.tensors(state, node.results) + operands[count:]

        def condition(state: Sequence[Ssa]) -> Ssa:
            return self._extract(self.run(op.condition, inputs(state))[0], [])

        results = self._loop(operands[:count], condition, lambda x: self.run(op.body, inputs(x)))
        return self.tensors(results, node.results)

    def _doubling(self, op: While, node: Node, limit: Size) -> list[MlirTensor]:
        """The span is carried as a scalar, so no step waits to read it from a device."""
        _, *operands = self.operands(node)
        carried, scalars = node.results[1:], self.scalars
        end = scalars.index_cast(self.size(limit), "i64")

        def tensors(span: Ssa, *state: Ssa) -> list[MlirTensor]:
            return [self._map([], DType.i64, (), lambda: span), *self.tensors(state, carried)]

        def body(state: Sequence[Ssa]) -> list[Ssa]:
            self._scalar_values[op.body.inputs[0]] = span = state[0]
            results = self.run(op.body, tensors(*state) + operands[len(carried) :])
            return [scalars.function("add", DType.i64, span, span), *results[1:]]

        starts = [scalars.constant(1, DType.i64), *operands[: len(carried)]]
        return tensors(
            *self._loop(starts, lambda x: scalars.function("lt", DType.i64, x[0], end), body)
        )
