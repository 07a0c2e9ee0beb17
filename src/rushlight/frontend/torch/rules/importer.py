"""From a functional trace to the Graph.

Each call becomes its rule's primitives, else those of an allow-listed PyTorch decomposition, else
an extern call. A rule that raises is a bug, and is never papered over by the next choice.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rushlight import ops
from rushlight.errors import InputError, InternalError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.rules import rule_for
from rushlight.frontend.torch.rules.complex import complex_rule_for, involves_complex
from rushlight.frontend.torch.rules.decompositions import decompose, decomposition_for
from rushlight.frontend.torch.rules.extern import chosen_call, extern_call, must_run
from rushlight.frontend.torch.rules.linalg import is_for_lapack
from rushlight.frontend.torch.rules.registry import Context
from rushlight.frontend.torch.rules.reproducer import eagers_refusal, script_for
from rushlight.frontend.torch.rules.requirements import requirements
from rushlight.frontend.torch.tensors import to_array
from rushlight.frontend.torch.trace.calls import (
    AtenCall,
    CannotTraceError,
    Draw,
    Tensor,
    Trace,
    leaves,
    map_leaves,
    settings_of,
)
from rushlight.frontend.torch.trace.closing import ClosedTrace
from rushlight.frontend.torch.trace.doubles import float64_ops
from rushlight.frontend.torch.trace.recorder import Recorder
from rushlight.frontend.torch.trace.symbols import Scalar
from rushlight.ir import DType, Graph, Node, Primitive, Symbol, Value, control, make_node
from rushlight.ir.effects import SEED, AsSize, Check, Extern
from rushlight.ir.graph import MisfitError, attribute_to, sizes_within
from rushlight.ir.reproducers import ReproducedError, reported
from rushlight.ir.sizes import symbols
from rushlight.ir.unsupported import Unsupported
from rushlight.ops.random import hashed
from rushlight.passes.doubles import without_doubles
from rushlight.support.signals import let_through
from rushlight.targets.protocol import Target


def import_trace(
    closed: ClosedTrace,
    recorder: Recorder,
    wrapped_floats: Mapping[Any, int] | None = None,
    keep: Container[compat.OpOverload] = (),
    has_lapack: bool = False,
) -> tuple[Graph, list[Unsupported]]:
    """The graph, and the calls in it that are left to PyTorch. Ops in `keep` become `Call`s. One
    that will run beside PyTorch `has_lapack`, which large factorisations then go to by choice."""
    trace, specs = closed.trace, closed.signature.inputs + closed.signature.outputs
    inputs = [Value(tensor.meta.type) for tensor in trace.inputs]
    given = {s for size in sizes_within(tuple(x.type for x in inputs)) for s in size.symbols}
    shared = _Shared(recorder, given, has_lapack)
    importer = _Importer(
        shared, {key: inputs[k] for key, k in (wrapped_floats or {}).items()}, keep
    )
    graph = importer.graph(trace, inputs)
    mentions = tuple(x.strides for x in specs), graph
    free = {symbol for size in sizes_within(mentions) for symbol in size.symbols}
    free -= {symbol for node in graph.walk() for symbol in node.op.defined()}
    externs = ((node.op, node.source) for node in graph.walk() if isinstance(node.op, Extern))
    left = [Unsupported(op.name, source) for op, source in externs if op.is_fallback]
    graph = replace(graph, symbols=tuple(sorted(free, key=lambda symbol: symbol.name)))
    return graph, shared.obstacles + left


def import_for(
    target: Target, closed: ClosedTrace, recorder: Recorder, wrapped_floats: Any = None
) -> tuple[Graph, list[Unsupported]]:
    """`import_trace`, for code that a target is to compile and to run beside PyTorch."""
    keep = ops_named(target.whole_ops)
    graph, left = import_trace(closed, recorder, wrapped_floats, keep, has_lapack=True)
    if not (
        target.has_doubles or any(x.whole_graph for x in left) or any(float64_ops(closed.trace))
    ):
        graph = without_doubles(graph, keeps_scalars=True)
    return graph, left


def ops_named(names: Iterable[str]) -> set[compat.OpOverload]:
    """The overloads with names such as "aten.mm.default"."""
    return {operator.attrgetter(name)(torch.ops) for name in names}


def _with_seed_first(region: Graph, *carried: Value) -> Graph:
    *others, seed = region.inputs
    return Graph.of((), [seed, *others], [*carried, *region.outputs], region.effects)


@dataclass
class _Shared:
    """What a graph's importer has in common with those of its regions."""

    recorder: Recorder
    defined: set[Symbol]
    has_lapack: bool
    streams: Counter[Tensor | Draw | None] = field(default_factory=Counter)
    """How many streams of random numbers each seed has started."""
    obstacles: list[Unsupported] = field(default_factory=list)


class _Importer:
    def __init__(
        self,
        shared: _Shared,
        scalars: dict[Any, Value],
        keep: Container[compat.OpOverload],
        is_region: bool = False,
    ) -> None:
        self._is_region = is_region
        self.values: dict[Tensor, Value] = {}
        self.effects: list[Node] = []
        self._shared, self._recorder = shared, shared.recorder
        self._scalars = scalars
        """The value of each symbolic float that is known so far, and of the seed within a loop."""
        self._keep = keep
        self._expanding: set[Any] = set()

    def graph(self, trace: Trace, inputs: Sequence[Value]) -> Graph:
        self.values.update(zip(trace.inputs, inputs, strict=False))
        for call in trace.calls:
            try:
                self.add(call, call)
            except InternalError as error:
                if (
                    isinstance(error, ReproducedError)
                    or call.regions
                    or call.op.namespace != "aten"
                ):
                    raise
                if refusal := eagers_refusal(call):  # Fake kernels check few dtypes.
                    raise InputError(f"{call.op} at {call.source}: {refusal}") from error
                raise reported(error, script_for(call)) from error
        return Graph.of((), inputs, [self.value(x) for x in trace.outputs], self.effects)

    def value(self, tensor: Tensor) -> Value:
        if tensor not in self.values and tensor.constant is not None:
            with compat.real_tensors():
                self.values[tensor] = ops.constant(to_array(tensor.constant).copy())
        elif tensor not in self.values and tensor.opaque:
            self.values[tensor] = Value(tensor.meta.type)
        return self.values[tensor]

    def _operand(self, leaf: Any) -> Any:
        if isinstance(leaf, Scalar):
            value = self._recorder.symbols.value(leaf, self._scalars)
            if value is None and self._recorder.symbols.depends_on_data(leaf.expression):
                raise CannotTraceError(f"the number {leaf.expression}, which depends on data")
            if value is None:  # The scalar becomes a constant, under a guard.
                return (bool if isinstance(leaf.number, torch.SymBool) else float)(leaf.number)
            return value
        return self.value(leaf) if isinstance(leaf, Tensor) else leaf

    def _define(self, number: Any, value: Value) -> None:
        known, defined = self._recorder.symbols, self._shared.defined
        if isinstance(number, Scalar) and number.expression.is_Symbol:
            self._scalars[number.expression] = ops.convert(value, DType.f64)
            return
        if isinstance(number, Scalar):  # A bool, which PyTorch holds as `symbol == 1`.
            (symbol,) = number.expression.free_symbols
            number = known.convert(symbol)
        value = ops.convert(value, DType.f64 if isinstance(number, float) else DType.i64)
        if isinstance(number, Symbol) and known.is_unbacked(number) and number not in defined:
            defined.add(number)
            self.effects.append(make_node(AsSize(number), value))
        else:  # Tracing has already fixed the number, and the program relies on that.
            message = f"a size or a number that depends on data must equal {number}"
            self.effects.append(make_node(Check(RuntimeError, message), ops.eq(value, number)))

    def _has_value(self, scalar: Any) -> bool:
        known, free = self._recorder.symbols, getattr(scalar, "expression", None)
        unbacked = (s for s in getattr(free, "free_symbols", ()) if known.depends_on_data(s))
        return all(
            s in self._scalars or symbols(known.convert(s)) <= self._shared.defined
            for s in unbacked
        )

    def _require(self, call: AtenCall) -> None:
        """Turn the call's least sizes into constraints, or if unbacked into run-time checks."""
        for size, least, error in requirements(call):
            where = f" at {call.source}" if call.source else ""
            is_unbacked = any(map(self._recorder.symbols.is_unbacked, symbols(size - least)))
            if is_unbacked or self._is_region:
                message = f"{call.op}{where} needs a size of at least {least}"
                holds = ops.ge(ops.as_value(size - least, DType.i64), 0)
                self.effects.append(make_node(Check(error, message), holds))
            else:
                text = f"{size} >= {least} for {call.op}{where}"
                self._recorder.constraints.setdefault(size - least, text)

    def _results(self, call: AtenCall, origin: AtenCall) -> Sequence[Value | None]:
        if call.op is torch.ops.aten._assert_scalar.default and not self._has_value(call.args[0]):
            return ()  # The assertion is about strides or offsets, which have symbols too.
        if call.regions:
            return self._control(call)
        if call is origin:
            self._require(call)
        args = map_leaves(self._operand, call.args)
        if self._shared.has_lapack and call.op not in self._keep and is_for_lapack(call):
            return chosen_call(call, args)
        results = (
            self._kept(call) if call.op in self._keep else self._by_rule(call, args, origin.seed)
        )
        if results is None:
            results = self._by_decomposition(call, origin)
        if results is not None:
            return results
        sizes = sizes_within(tuple(x.meta.shape for x in call.results if x))
        unknown = {symbol for size in sizes for symbol in size.symbols} - self._shared.defined
        if any(map(self._recorder.symbols.is_unbacked, unknown)):
            raise CannotTraceError("it has no rule, and the size of its result depends on data")
        name = str(call.op) if call.op is origin.op else f"{call.op}, as part of {origin.op}"
        node = extern_call(name, call, args)
        self.effects += [node] if must_run(call) else []
        made = iter(node.results)
        return [next(made) if tensor else None for tensor in call.results]

    def add(self, call: AtenCall, origin: AtenCall) -> None:
        """Import a call, which is `origin` or a part of its decomposition."""
        first_effect = len(self.effects)
        try:
            results = self._results(call, origin)
        except CannotTraceError as error:
            self._shared.obstacles.append(Unsupported(f"{origin.op} ({error})", call.source, True))
            results = [Value(tensor.meta.type) if tensor else None for tensor in call.results]
        for tensor, result in zip(call.results, results, strict=True):
            if tensor is not None and result is not None:
                if (result.dtype, result.rank) != (tensor.meta.type.dtype, tensor.meta.type.rank):
                    raise InternalError(f"{call.op} gave {result.type}, not {tensor.meta.type}")
                # PyTorch may spell the same sizes in another way.
                self.values[tensor] = ops.broadcast(result, tensor.meta.type.shape)
        roots = [self.values[tensor].node for tensor in call.results if tensor in self.values]
        attribute_to(call.source, [*roots, *self.effects[first_effect:]])

    def _regions(
        self, traces: Sequence[Trace], keep: Container[compat.OpOverload], seed: Value | None = None
    ) -> tuple[list[Graph], list[Value]]:
        """The regions' graphs, and the outer symbolic floats that each takes after its tensors.
        A `seed` of their own comes last."""
        graphs, scalars = (
            [],
            {key: x for key, x in self._scalars.items() if not seed or key is not SEED},
        )
        scalars |= {SEED: seed} if seed else {}
        for trace in traces:
            floats = {key: Value(value.type) for key, value in scalars.items()}
            outside = {*self._shared.defined}
            inputs = [*(Value(tensor.meta.type) for tensor in trace.inputs), *floats.values()]
            graphs.append(_Importer(self._shared, floats, keep, True).graph(trace, inputs))
            self._shared.defined = outside
        return graphs, list(scalars.values())

    def _apply(self, op: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
        node = make_node(op, *operands)
        self.effects += [node] if op.has_effect else []
        return node.results

    def _control(self, call: AtenCall) -> Sequence[Value]:
        streams, operands = self._shared.streams.total(), [*map(self.value, call.args)]
        (first, second), floats = self._regions(call.regions, self._keep)
        if call.op is compat.COND:
            condition = ops.convert(ops.reshape(operands[0], ()), DType.bool)
            return self._apply(control.If(first, second), [condition, *operands[1:], *floats])
        if draws := streams != self._shared.streams.total():
            # The loop carries a seed, which each iteration hashes, so that its draws are new.
            (first, second), floats = self._regions(
                call.regions, self._keep, hashed(*self._stream(None))
            )
            first = _with_seed_first(first)
            second = _with_seed_first(second, hashed(second.inputs[-1], 0))
            operands.insert(0, floats.pop())
        flag = ops.convert(ops.reshape(first.outputs[0], ()), DType.bool)
        first = Graph.of((), first.inputs, [flag], first.effects)
        return self._apply(control.While(first, second), operands + floats)[draws:]

    def _kept(self, call: AtenCall) -> Sequence[Value | None]:
        args = map_leaves(lambda x: Tensor(x.meta) if isinstance(x, Tensor) else x, call.args)
        inputs = tuple(x for x in leaves(args) if isinstance(x, Tensor))
        trace = Trace(inputs, (replace(call, args=args),), tuple(filter(None, call.results)))
        (body,), floats = self._regions([trace], ())
        if body.unbacked_symbols() or SEED in sizes_within(body):
            raise CannotTraceError("an op that is random, or sized by data, cannot be kept")
        settings = settings_of(call.op, args, (Tensor,))
        op = control.Call(str(call.op).removesuffix(".default"), settings, body)
        operands = [self.value(x) for x in leaves(call.args) if isinstance(x, Tensor)]
        made = iter(self._apply(op, operands + floats))
        return [next(made) if tensor else None for tensor in call.results]

    def _stream(self, seed: Tensor | Draw | None) -> tuple[ops.Operand, int]:
        self._shared.streams[seed] += 1
        count = self._shared.streams[seed] + (seed.number << 32 if isinstance(seed, Draw) else 0)
        return self.value(seed) if isinstance(seed, Tensor) else self._scalars.get(
            SEED, SEED
        ), count

    def _by_rule(
        self, call: AtenCall, args: Sequence[Any], seed: Tensor | Draw | None
    ) -> Sequence[Value | None] | None:
        rule = complex_rule_for(call.op) if involves_complex(call) else rule_for(call.op)
        if rule is None:
            return None
        first_effect = len(self.effects)
        context = Context(call, self.effects, self._define, functools.partial(self._stream, seed))
        try:
            results = rule(context, args)
        except MisfitError as error:  # Tracing misses some of what eager's kernels check.
            shapes = [x.type for x in leaves(args) if isinstance(x, Value)]
            raise InputError(f"{call.op} at {call.source} cannot take {shapes}") from error
        except InputError:
            raise
        except Exception as error:
            let_through(error)
            raise InternalError(
                f"the rule for {call.op} at {call.source} failed: {error}"
            ) from error
        if results is NotImplemented:
            del self.effects[first_effect:]
            return None
        return [results] if isinstance(results, Value) else list(results)

    def _by_decomposition(self, call: AtenCall, origin: AtenCall) -> Sequence[Value | None] | None:
        function = decomposition_for(call.op)
        if function is None or call.op in self._expanding:
            return None
        calls, results = decompose(function, call, self._recorder)
        if results is None:
            return None
        self._expanding.add(call.op)
        for inner in calls:
            self.add(inner, origin)
        self._expanding.remove(call.op)
        return [
            ops.convert(self.value(result), wanted.meta.type.dtype) if result and wanted else None
            for result, wanted in zip(results, call.results, strict=True)
        ]
