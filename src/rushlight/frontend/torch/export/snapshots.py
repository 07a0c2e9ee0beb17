"""Makes a `Snapshot` of a model whose calls have been traced."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rushlight.errors import UnsupportedError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.adapter import TorchAdapter
from rushlight.frontend.torch.export.guards import contract_of
from rushlight.frontend.torch.export.torch_dialect import AtenOrigin, known_calls, with_inputs
from rushlight.frontend.torch.overlap import find_overlaps
from rushlight.frontend.torch.rules.importer import import_trace
from rushlight.frontend.torch.tensors import to_array
from rushlight.frontend.torch.trace.aliasing import Alias
from rushlight.frontend.torch.trace.canonicalise import RECURRENCES
from rushlight.frontend.torch.trace.doubles import float64_ops
from rushlight.frontend.torch.trace.symbols import Scalar
from rushlight.frontend.torch.trace.tracer import Tracer
from rushlight.ir import Array, Expr, Symbol, TensorType
from rushlight.ir.graph import sizes_within
from rushlight.ir.shapes import dense_order, dense_strides
from rushlight.ir.unsupported import list_of
from rushlight.program.snapshot import Held, Snapshot
from rushlight.runtime.arena import aligned
from rushlight.runtime.contract import Argument
from rushlight.runtime.nesting import Nesting
from rushlight.runtime.signature import Fixed, Result, Signature, TensorResult, TensorSpec
from rushlight.support.dump import Dump

_MOST_EXAMPLE_BYTES = 16 << 20


def copied(tensor: torch.Tensor) -> Array:
    """An aligned copy, made by NumPy: on one thread, and on large pages, which are quicker. For a
    meta tensor, zeros that take no memory."""
    if tensor.is_meta:
        zero = to_array(torch.zeros((), dtype=tensor.dtype, device="cpu"))
        return np.broadcast_to(zero, (*tensor.shape, *zero.shape))
    array = to_array(tensor)
    (copy,) = aligned([TensorType.of(array)])
    copy[...] = array
    return copy


@dataclass(frozen=True)
class Traced:
    tracer: Tracer
    leaves: Mapping[str, Any]
    """What stands for each leaf of the arguments, by its name."""
    tensors: Mapping[int, tuple[list[str], torch.Tensor]]
    """The model's own tensors with their names, by their positions among the trace's inputs."""
    results: Sequence[Any]
    nesting: Nesting
    guards: Sequence[str] = ()
    """Conditions on the arguments in Python, besides those of the tracer's `ShapeEnv`."""
    saw_layout: bool = True
    """Whether tracing may have depended on the strides of a tensor that was written to."""
    examples: Any = None
    above_one: Collection[Symbol] = ()
    """The symbols that may be 1, though they were traced as if they were larger."""

    @functools.cached_property
    def _arguments(self) -> list[int]:
        return [x.argument or 0 for x in self.leaves.values() if isinstance(x, Alias)]

    def _read_unbacked(self, result: Any) -> Any:
        """A result that is an unbacked number comes out of the compiled code as a tensor."""
        known = self.tracer.recorder.symbols
        unbacked = isinstance(result, Scalar) and known.depends_on_data(result.expression)
        if unbacked or (isinstance(result, Expr) and any(map(known.is_unbacked, result.symbols))):
            return replace(self.tracer.functionaliser.as_tensor(result), is_number=True)
        return result

    def _returned(self, result: Any) -> Any:
        """A caller may be handed a view of its own dense tensor, but never one of the model's."""
        if not isinstance(result, Alias) or result.argument is None:
            return result
        root = result.storage.value.meta
        is_plain = dense_order(root.shape, root.strides) is not None and not any(root.math_bits)
        lent = result.argument in self._arguments and (is_plain or result in self.leaves.values())
        return result if lent else self.tracer.functionaliser.copy(result)

    def snapshot(
        self,
        keep: Collection[compat.OpOverload],
        dump: Dump,
        array_of: Callable[[torch.Tensor], Array] = copied,
    ) -> Snapshot:
        results, copy = [*map(self._read_unbacked, self.results)], self.tracer.functionaliser.copy
        shared = {id(x): self._returned(x) for x in results}
        values = [copy(x) for x in results if isinstance(x, Alias)]
        closed = self.tracer.close([*(shared[id(x)] for x in results), *values])
        trace, signature = dump.stage("aten", closed.trace), closed.signature
        graph, externs = import_trace(closed, self.tracer.recorder, keep=keep)
        if obstacles := [x for x in externs if x.whole_graph]:
            raise UnsupportedError(f"Rushlight cannot export:{list_of(obstacles)}")
        trace, finish = known_calls(trace, self.tracer.recorder, {*keep, *RECURRENCES}), None
        if any(call.op in RECURRENCES or call.regions for call in trace.calls):
            finish = functools.partial(known_calls, recorder=self.tracer.recorder, keep=keep)

        tensors, written = self.tensors, signature.mutated
        read = graph.used_values()
        state = [k for k in tensors if k in written]
        weights = [k for k in tensors if k not in written and graph.inputs[k] in read]
        weights.sort(key=lambda k: not tensors[k][1].is_meta)  # MLIR's arguments come first.
        _refuse_shared_state([tensors[k] for k in state + weights], len(state))
        inputs = [*self._arguments, *state, *weights]
        count = len(signature.outputs)
        outputs = [*range(count), *(count + written.index(k) for k in inputs if k in written)]
        graph = replace(graph, outputs=tuple(graph.outputs[k] for k in outputs))
        graph = replace(graph, inputs=tuple(graph.inputs[k] for k in inputs))
        trace = replace(trace, outputs=tuple(trace.outputs[k] for k in outputs))
        trace = with_inputs(trace, inputs)

        fresh = signature.outputs[: count - len(values)]
        signature = self._for_arguments(signature, fresh, signature.results[: len(results)])
        # The strides that the arguments had in the example are gone, and so are their symbols.
        laid_out = tuple((x.strides, x.offset) for x in (*fresh, *signature.views()))
        used = {s for size in sizes_within((graph, laid_out)) for s in size.symbols}
        graph = replace(graph, symbols=tuple(s for s in graph.symbols if s in used))
        offsets = {reach.argument for reach in closed.reaches if reach.starts_its_storage}
        if any(tensors[k][1].storage_offset() for k in offsets & tensors.keys()):
            raise UnsupportedError("Rushlight cannot export as_strided of a weight that is a view")
        rooms, numbers = [x.room for x in closed.reaches], closed.numbers
        arguments = [_argument(name, leaf, offsets) for name, leaf in self.leaves.items()]
        contract = contract_of(
            self.guards, arguments, graph, numbers, rooms, self.tracer.recorder, self.above_one
        )
        states, frozen = (
            tuple(
                Held(tuple(names), array_of(x), x.is_meta)
                for names, x in map(tensors.__getitem__, side)
            )
            for side in (state, weights)
        )
        calling = signature, contract, self.nesting, TorchAdapter()
        origin, device = AtenOrigin(trace, finish), str(self.tracer.recorder.device)
        return Snapshot(
            graph,
            *calling,
            states,
            frozen,
            externs,
            origin,
            device=device,
            examples=self._examples(),
            float64_ops=[*float64_ops(closed.trace)],
        )

    def _examples(self) -> list[Any] | None:
        """`Program.quantize` runs the model on these, if it is given no calibration."""
        given = compat.pytree.tree_leaves(self.examples or ())
        tensors = [x for x in given if isinstance(x, torch.Tensor)]
        is_real = all(type(x) is torch.Tensor and (x.is_cpu or x.is_cuda) for x in tensors)
        if len(given) != len(self.leaves) or not (is_real and all(map(compat.is_strided, tensors))):
            return None
        if not all(x.untyped_storage().nbytes() for x in tensors):
            return None
        if sum(x.nbytes for x in tensors) > _MOST_EXAMPLE_BYTES:
            return None
        return [
            x.detach().to("cpu", copy=True) if isinstance(x, torch.Tensor) else x for x in given
        ]

    def _for_arguments(
        self, traced: Signature, outputs: tuple[TensorSpec, ...], results: Sequence[Result]
    ) -> Signature:
        """The signature whose inputs are just the user's tensor arguments, and dense."""

        def dense(x: TensorSpec) -> TensorSpec:
            strides = dense_strides(x.type.shape, dense_order(x.type.shape, x.strides))
            return TensorSpec(x.type, strides, is_complex=x.is_complex)

        place = {k: position for position, k in enumerate(self._arguments)}
        lent = (x for x in results if isinstance(x, TensorResult) and not x.fresh)
        moved = {id(x): replace(x, position=place[x.position]) for x in lent}
        mutated = tuple(place[k] for k in self._arguments if k in traced.mutated)
        return Signature(
            tuple(dense(traced.inputs[k]) for k in self._arguments),
            outputs,
            mutated,
            tuple(moved.get(id(x), x) for x in results),
            frozenset(mutated if self.saw_layout else ()),
        )


def _argument(name: str, leaf: Any, start_storage: Collection[int]) -> Argument:
    if isinstance(leaf, Scalar):
        raise UnsupportedError(f"Rushlight cannot export {name}, a float or a bool that varies")
    if isinstance(leaf, Alias):
        starts_storage = leaf.argument in start_storage
        return Argument(name, leaf.meta.type, leaf.meta.dtype.is_complex, starts_storage)
    return Argument(name, leaf if isinstance(leaf, Expr) else Fixed(leaf))


def _refuse_shared_state(tensors: Sequence[tuple[list[str], torch.Tensor]], written: int) -> None:
    spaces: defaultdict[Any, list[int]] = defaultdict(list)
    for k, (_, x) in enumerate(tensors):  # Each storage on the meta device starts at address 0.
        spaces[x.untyped_storage() if x.is_meta else None].append(k)
    for members in spaces.values():
        count = sum(k < written for k in members)
        for overlap in find_overlaps([tensors[k][1] for k in members], range(count)):
            names = " and ".join(tensors[members[k]][0][0] for k in overlap.members)
            raise UnsupportedError(
                f"Rushlight cannot export a write to {names}, whose elements overlap"
            )
