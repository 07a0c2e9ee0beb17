"""The `torch` dialect of torch-mlir, on value tensors, printed from a trace by its ops' schemas."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import numpy as np
import torch

from rushlight.errors import UnsupportedError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import OpOverload
from rushlight.frontend.torch.rules.decompositions import decompose, decomposition_for
from rushlight.frontend.torch.tensors import to_array
from rushlight.frontend.torch.trace.calls import (
    AtenCall,
    Tensor,
    Trace,
    leaves,
    map_leaves,
    written_positions,
)
from rushlight.frontend.torch.trace.recorder import Recorder
from rushlight.ir import Array, DType, Expr, Shape, Size, SourceLocation, Symbol, Value
from rushlight.ir.binding import bind
from rushlight.ir.pointwise import Convert
from rushlight.ir.primitives import Constant, SizeValue
from rushlight.ir.sizes import FloorDiv, Mod, Operation, symbols
from rushlight.ir.unsupported import Unsupported, list_of
from rushlight.program.entry import entry_results, passed_arguments
from rushlight.program.snapshot import Snapshot
from rushlight.targets.mlir import printer
from rushlight.targets.mlir.printer import ModuleText, Ssa
from rushlight.targets.mlir.sizes import MlirTensor, SizeFunction, SizeWriter

aten = compat.aten

_SIZE_OPS = {"div": "aten.floordiv", "rem": "aten.remainder", "min": "prim.min", "max": "prim.max"}
_DTYPES = "uint8 int8 int16 int32 int64 float16 float32 float64"
_ENUMS: dict[Any, int] = {
    **{getattr(torch, name): code for code, name in enumerate(_DTYPES.split())},
    torch.bool: 11,
    torch.bfloat16: 15,
    torch.float8_e5m2: 23,
    torch.float8_e4m3fn: 24,
    torch.float8_e5m2fnuz: 25,
    torch.float8_e4m3fnuz: 26,
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}
"""The integers by which TorchScript, and so the dialect, names dtypes, layouts and formats."""
_MOST_INTEGER = 2**63 - 1
_ELEMENTS = {"Tensor": "vtensor", "Optional[Tensor]": "optional<vtensor>", "number": "float"}


@functools.cache
def dialect_ops() -> frozenset[str]:
    lines = (
        resources.files(__package__)
        .joinpath("torch_dialect_ops.txt")
        .read_text("ascii")
        .splitlines()
    )
    names = (name for line in lines if line[:1] != "#" for name in line.split())
    return frozenset(name.replace("::", ".") if "::" in name else f"aten.{name}" for name in names)


def _name(op: OpOverload) -> str:
    return str(op).removesuffix(".default")


def is_in_dialect(op: OpOverload) -> bool:
    return _name(op) in dialect_ops()


def known_calls(whole: Trace, recorder: Recorder, keep: Container[OpOverload]) -> Trace:
    """Decompose the ATen calls that the dialect has no op for, where PyTorch knows how."""
    renamed: dict[Tensor, Tensor] = {}

    def rename(tree: Any) -> Any:
        return map_leaves(lambda x: renamed.get(x, x) if isinstance(x, Tensor) else x, tree)

    def expand(call: AtenCall, within: tuple[OpOverload, ...]) -> Iterator[AtenCall]:
        call, op = replace(call, args=rename(call.args)), call.op
        if call.regions:
            yield replace(call, regions=tuple(known_calls(x, recorder, keep) for x in call.regions))
            return
        if op is aten.native_batch_norm.default and not call.args[5]:
            # Its other results are empty, which the dialect's own decomposition does not expect.
            settings = *call.args, False
            yield AtenCall(aten.batch_norm.default, settings, call.results[:1], call.source)
            yield from (zeros_for(empty, call.source) for empty in call.results[1:] if empty)
            return
        whole = is_in_dialect(op) or op in keep or op in within or written_positions(op)
        function = None if whole else decomposition_for(op)
        calls, results = decompose(function, call, recorder) if function else ([], None)
        if results is None:
            yield call
            return
        for inner in calls:
            yield from expand(inner, (*within, op))
        pairs = zip(call.results, rename(results), strict=True)
        renamed.update((old, new) for old, new in pairs if old and new)

    calls = tuple(inner for call in whole.calls for inner in expand(call, ()))
    return Trace(whole.inputs, calls, rename(whole.outputs))


def with_inputs(trace: Trace, kept: Sequence[int]) -> Trace:
    """The trace with these inputs alone. Zeros replace the others, of which only sizes matter."""
    inputs = tuple(trace.inputs[k] for k in kept)
    named = {x for call in trace.calls for x in leaves(call.args) if isinstance(x, Tensor)}
    named -= {*inputs}
    return Trace(
        inputs,
        (*(zeros_for(x, None) for x in trace.inputs if x in named), *trace.calls),
        trace.outputs,
    )


def zeros_for(x: Tensor, source: SourceLocation | None) -> AtenCall:
    args = list(x.meta.shape), x.meta.dtype, None, None, None
    return AtenCall(aten.zeros.default, args, (x,), source)


@dataclass(frozen=True)
class AtenOrigin:
    """A snapshot's `Origin`: its trace, in the ops that the dialect has."""

    trace: Trace
    finish: Callable[[Trace], Trace] | None = None
    """Decomposes what is too slow to do unless the dialect is asked for: long recurrences."""
    binds_shapes: bool = False
    """Whether the text ties each dynamic shape to named symbols."""

    def finished(self) -> Trace:
        return self.finish(self.trace) if self.finish else self.trace

    def torch_dialect(
        self, snapshot: Snapshot, names: Sequence[str], constants: Sequence[Array], entry: str
    ) -> str:
        """The MLIR module. The first inputs are arguments with `names`, the rest `constants`."""
        trace = self.finished()
        calls, tensors = trace.calls, iter(trace.inputs)
        writes = (x for x in calls if not x.regions and written_positions(x.op))
        if listing := list_of([Unsupported(str(x.op), x.source) for x in writes]):
            raise UnsupportedError(f"Rushlight cannot write these on value tensors:{listing}")
        passed = (x.expected for x in passed_arguments(snapshot, seeded=False))
        inputs = [*[x if isinstance(x, Expr) else next(tensors) for x in passed], *tensors]
        results = entry_results(snapshot, trace.outputs, snapshot.contract.numbers.outputs)
        writer = _Writer(module := ModuleText(), snapshot.sizes)
        arguments = [writer.argument(x) for x in inputs[: len(names)]]
        writer.measure([x for x in arguments if isinstance(x, MlirTensor)])
        if self.binds_shapes:
            writer.bind_shapes(inputs[: len(names)])
        writer.values.update(zip(inputs[len(names) :], map(writer.literal, constants), strict=True))
        for call in calls:
            writer.call(call)
        writer.b.source = None
        module.add_entry(entry, writer.b.function(arguments, [*map(writer.result, results)], names))
        return str(module)


def _element(dtype: DType) -> str:
    return "s" * (dtype.kind == "i") + printer.element_type(dtype, signless=False)


def _affine(size: Size, names: Mapping[Symbol, str]) -> str | None:
    """A size as a semi-affine expression, unless it takes a minimum or a maximum."""
    match size:
        case int():
            return str(size)
        case Symbol():
            return names[size]
        case Operation():
            word = {FloorDiv: "floordiv", Mod: "mod"}.get(type(size))
            left, right = _affine(size.left, names), _affine(size.right, names)
            return f"(({left}) {word} ({right}))" if word and left and right else None
    terms = [[*(_affine(x, names) or "" for x in atoms), str(scale)] for atoms, scale in size.terms]
    return " + ".join(map(" * ".join, terms)) if all(map(all, terms)) else None


class _Writer(SizeWriter):
    title = "the torch dialect"

    def __init__(self, module: ModuleText, sizes: Mapping[Symbol, int]) -> None:
        super().__init__(module)
        self.values: dict[Any, Ssa] = {}
        self._fixed = sizes
        self._binds_shapes = False

    def type(self, dtype: DType, shape: Shape) -> str:
        return f"!torch.vtensor<[{','.join(printer.extents(shape))}],{_element(dtype)}>"

    def _type_of(self, x: Tensor | None) -> str:
        if x and x.meta.dtype.is_complex:
            raise UnsupportedError("Rushlight does not write complex numbers in the torch dialect")
        return self.type(x.meta.type.dtype, bind(x.meta.shape, self._fixed)) if x else "!torch.none"

    def _op(self, name: str, operands: Sequence[Ssa], *results: str) -> list[Ssa]:
        return self.b.generic(f"torch.{name}", operands, results)

    def size_constant(self, number: int) -> Ssa:
        return self.b.op(f"torch.constant.int {number}", "!torch.int")

    def size_of(self, x: MlirTensor, axis: int) -> Ssa:
        return self._op("aten.size.int", [x, self.size(axis)], "!torch.int")[0]

    def size_function(self, function: SizeFunction, left: Ssa, right: Ssa) -> Ssa:
        name = _SIZE_OPS.get(function, f"aten.{function}")
        return self._op(f"{name}.int", [left, right], "!torch.int")[0]

    def argument(self, x: Tensor | Expr) -> Ssa:
        if isinstance(x, Expr):
            self.defined[x] = self.b.fresh("!torch.int")
            return self.defined[x]
        shape = bind(x.meta.shape, self._fixed)
        self.values[x] = self.tensor(self.b.fresh(self._type_of(x)), x.meta.type.dtype, shape)
        return self.values[x]

    def bind_shapes(self, arguments: Sequence[Tensor | Expr]) -> None:
        """Binds the dynamic shapes of these arguments, and from now on of every result."""
        self._binds_shapes = True
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        for x in tensors:
            self._symbols_of(bind(x.meta.shape, self._fixed))
        for x in tensors:
            self._bind_shape(x)

    def _symbols_of(self, shape: Shape) -> dict[Symbol, Ssa]:
        found = {}
        for x in sorted({symbol for size in shape for symbol in symbols(size)}, key=str):
            low, high = int(max(x.low, -_MOST_INTEGER - 1)), int(min(x.high, _MOST_INTEGER))
            head = f"torch.symbolic_int {printer.string(x.name)}"
            text = f"{head} {{min_val = {low}, max_val = {high}}} : !torch.int"
            found[x] = self.b.op(text, "!torch.int")
        return found

    def _bind_shape(self, x: Tensor) -> None:
        shape = bind(x.meta.shape, self._fixed)
        if not self._binds_shapes or not (named := self._symbols_of(shape)):
            return
        names = {symbol: f"s{k}" for k, symbol in enumerate(named)}
        extents = [_affine(size, names) for size in shape]
        if all(extents):
            value, operands = self.values[x], printer.listed(named.values())
            mapping = (
                f"affine_map<()[{printer.listed(names.values())}] -> ({printer.listed(extents)})>"
            )
            self.b.several(
                f"torch.bind_symbolic_shape {value}, [{operands}], {mapping} : {value.type}"
            )

    def literal(self, array: Array) -> Ssa:
        dtype = DType.of(array)
        builtin = f"tensor<{'x'.join([*printer.extents(array.shape), _element(dtype)])}>"
        type, elements = self.type(dtype, array.shape), printer.dense(array)
        return self.b.op(f"torch.vtensor.literal({elements} : {builtin}) : {type}", type)

    def result(self, x: Any) -> Ssa:
        """A number is returned as a tensor, as in the other dialects."""
        if isinstance(x, Value):
            origin = x.operands[0] if isinstance(x.op, Convert) else x
            if not isinstance(origin.op, SizeValue | Constant) or x.dtype is not DType.i64:
                problem = "the torch dialect cannot return a float or a bool made of sizes"
                raise UnsupportedError(problem)
            x = origin.op.size if isinstance(origin.op, SizeValue) else int(origin.op.array)
        return self._operand(x, "Tensor")

    def _operand(self, x: Any, type: str) -> Ssa:
        """An argument as an SSA value. `type` is the schema's, such as `Optional[List[int]]`."""
        x = bind(x, self._fixed) if isinstance(x, Expr) else x
        if type.startswith("Optional["):
            type = type[len("Optional[") : -1]
        match x:
            case None:
                return self.b.op("torch.constant.none", "!torch.none")
            case Tensor(constant=constant):
                return self.values[x] if constant is None else self.literal(to_array(constant))
            case _ if type.startswith("List["):
                inner = type[len("List[") : -1]
                given = x if isinstance(x, list | tuple) else [x]
                items = [self._operand(item, inner) for item in given]
                list_type = f"!torch.list<{_ELEMENTS.get(inner, inner)}>"
                return self._op("prim.ListConstruct", items, list_type)[0]
            case Expr() if type == "Tensor":
                scalar_type = self.type(DType.i64, ())
                return self._op("prim.NumToTensor.Scalar", [self.size(x)], scalar_type)[0]
            case Expr() if type == "float":
                return self._op("aten.Float.Scalar", [self.size(x)], "!torch.float")[0]
            case bool() | int() | float() if type == "Tensor":
                return self.literal(np.asarray(x))
            case bool() | int() if type == "bool":
                return self.b.op(f"torch.constant.bool {str(bool(x)).lower()}", "!torch.bool")
            case int() | float() if type == "float" or isinstance(x, float):
                text = printer.number(np.asarray(float(x)))
                return self.b.op(f"torch.constant.float {text}", "!torch.float")
            case int() | Expr():
                return self.size(int(x) if isinstance(x, bool) else x)
            case str():
                return self.b.op(f"torch.constant.str {printer.string(x)}", "!torch.str")
            case torch.device():
                return self.b.op(f"torch.constant.device {printer.string(str(x))}", "!torch.Device")
            case torch.dtype() | torch.layout() | torch.memory_format() if x in _ENUMS:
                return self.size(_ENUMS[x])
        shown, source = getattr(x, "expression", x), self.b.source
        raise UnsupportedError(f"the torch dialect cannot hold the argument {shown} at {source}")

    def call(self, call: AtenCall) -> None:
        self.b.source = call.source
        if call.regions:
            return self._control(call)
        op, args = _scalar_overload(call)
        if isinstance(call.number, Symbol):
            (item,) = self._op("aten.item", [self._operand(args[0], "Tensor")], "!torch.int")
            self.defined[call.number] = item
        if op is aten.alias.default and self._type_of(args[0]) == self._type_of(call.results[0]):
            self.values[call.results[0]] = self._operand(args[0], "Tensor")
            return
        if not call.results:  # An assertion.
            return
        schema, name = compat.schema(op), _name(op)
        pairs = zip(args, schema.arguments, strict=True)
        operands = [self._operand(arg, str(parameter.type)) for arg, parameter in pairs]
        results = [*map(self._type_of, call.results)]
        gives_list = str(schema.returns[0].type).startswith("List[")
        declared = ["!torch.list<vtensor>"] if gives_list else results
        if name in dialect_ops():
            made = self._op(name, operands, *declared)
        else:
            signature = f"({printer.types(operands)}) -> ({printer.listed(declared)})"
            head = f"torch.operator {printer.string(f'torch.{name}')}({printer.listed(operands)})"
            made = self.b.several(f"{head} : {signature}", *declared)
        if torch.Tag.nondeterministic_seeded in op.tags or op.namespace != "aten":
            self.b.forget_last()
        made = self._op("prim.ListUnpack", made, *results) if gives_list else made
        self.values.update(zip(call.results, made, strict=True))
        for result, held in zip(call.results, made, strict=True):
            shape = bind(result.meta.shape, self._fixed) if result else ()
            for axis, size in enumerate(shape):
                if isinstance(size, Symbol) and not self.knows(size):  # An unbacked size.
                    self.defined[size] = self.size_of(self.tensor(held, DType.bool, shape), axis)
            if result:
                self._bind_shape(result)

    def _run(self, part: Trace, operands: Sequence[Ssa]) -> list[Ssa]:
        self.values.update(zip(part.inputs, operands, strict=True))
        for call in part.calls:
            self.call(call)
        return [self._operand(x, "Tensor") for x in part.outputs]

    def _truth(self, x: Ssa) -> Ssa:
        return self._op("aten.Bool.Tensor", [x], "!torch.bool")[0]

    def _control(self, call: AtenCall) -> None:
        operands = [self._operand(x, "Tensor") for x in call.args]
        results = [*map(self._type_of, call.results)]
        if call.op is compat.COND:
            branches = []
            for branch in call.regions:
                with self.b.block() as block:
                    self._op("prim.If.yield", self._run(branch, operands[1:]))
                branches.append(printer.region(block))
            made = self.b.generic("torch.prim.If", [self._truth(operands[0])], results, branches)
        else:
            (condition, body), fixed = call.regions, operands[len(results) :]
            head = [self.size(_MOST_INTEGER), self._truth(*self._run(condition, operands))]
            arguments = [*map(self.b.fresh, ["!torch.int", *results])]
            with self.b.block() as block:
                state = self._run(body, arguments[1:] + fixed)
                goes_on = self._truth(*self._run(condition, state + fixed))
                self._op("prim.Loop.condition", [goes_on, *state])
            initial, regions = operands[: len(results)], [printer.region(block, arguments)]
            made = self.b.generic("torch.prim.Loop", head + initial, results, regions)
        self.values.update(zip(call.results, made, strict=True))


def _scalar_overload(call: AtenCall) -> tuple[OpOverload, tuple[Any, ...]]:
    """The Scalar overload of a call like `add.Tensor(x, 1)`, which the dialect does not allow."""
    op, args = call.op, call.args
    name = _name(op).replace(".Tensor", ".Scalar")
    has_twin = name != _name(op) and name in dialect_ops()
    if has_twin and len(args) > 1 and isinstance(args[0], Tensor):
        twin = getattr(op.overloadpacket, name.rpartition(".")[2])
        count = len(compat.schema(twin).arguments)
        if isinstance(args[1], int | float | Expr) and count == len(args):
            return twin, args
    return op, args
