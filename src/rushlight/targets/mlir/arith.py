"""The pointwise primitives on scalars, in the `arith` and `math` dialects.

Divisors, and floats that become integers, must be within range: `partial_ops` sees to that.
"""

import numpy as np

from rushlight.ir import Array, DType, Number, Primitive
from rushlight.ir.pointwise import Bitcast, Convert, Map
from rushlight.targets.mlir.emitter import conversion_steps
from rushlight.targets.mlir.printer import OpBuilder, Ssa, element_type, listed, number

_ARITH = {
    "add": ("arith.addf", "arith.addi", "arith.addi"),
    "sub": ("arith.subf", "arith.subi", "arith.subi"),
    "mul": ("arith.mulf", "arith.muli", "arith.muli"),
    "div": ("arith.divf", "arith.divsi", "arith.divui"),
    "rem": ("arith.remf", "arith.remsi", "arith.remui"),
    "min": ("arith.minimumf", "arith.minsi", "arith.minui"),
    "max": ("arith.maximumf", "arith.maxsi", "arith.maxui"),
    "neg": ("arith.negf", "", ""),
    "and": ("", "arith.andi", "arith.andi"),
    "or": ("", "arith.ori", "arith.ori"),
    "xor": ("", "arith.xori", "arith.xori"),
    "shift_left": ("", "arith.shli", "arith.shli"),
    "shift_right": ("", "arith.shrsi", "arith.shrui"),
}
"""Each function's op for floats, for signed integers and for unsigned ones."""
_PREDICATES = {
    "eq": ("oeq", "eq", "eq"),
    "ne": ("une", "ne", "ne"),
    "lt": ("olt", "slt", "ult"),
    "le": ("ole", "sle", "ule"),
}
_MATH = {"abs": "math.absf", "round": "math.roundeven", "pow": "math.powf"}
"""The other float functions keep their names, as in `math.exp` and `math.sqrt`."""


class Scalars:
    def __init__(self, b: OpBuilder) -> None:
        self._b = b

    def constant(self, value: Number | Array, dtype: DType) -> Ssa:
        type, text = element_type(dtype), number(dtype.cast(np.asarray(value)))
        return self._b.op(f"arith.constant {text}" + f" : {type}" * (type != "i1"), type)

    def plain(self, name: str, *operands: Ssa) -> Ssa:
        """An op whose result has the type of its last operand."""
        return self._b.op(f"{name} {listed(operands)} : {operands[-1].type}", operands[-1].type)

    def cast(self, name: str, x: Ssa, type: str) -> Ssa:
        return self._b.op(f"{name} {x} : {x.type} to {type}", type)

    def index_cast(self, x: Ssa, type: str) -> Ssa:
        return self.cast("arith.index_cast", x, type)

    def apply(self, op: Primitive, dtype: DType, *operands: Ssa) -> Ssa:
        """Emits a pointwise primitive. `dtype` is that of the last operand."""
        match op:
            case Map(function):
                return self.function(function, dtype, *operands)
            case Convert(target):
                (x,) = operands
                for step in conversion_steps(dtype, target):
                    x, dtype = self._convert(x, dtype, step), step
                return x
            case Bitcast(target):
                (x,), type = operands, element_type(target)
                return x if x.type == type else self.cast("arith.bitcast", x, type)
        return self.plain("arith.select", *operands)

    def function(self, function: str, dtype: DType, *operands: Ssa) -> Ssa:
        kind, x = {"f": 0, "i": 1}.get(dtype.kind, 2), operands[0]
        if function in _PREDICATES:
            name = "arith.cmpf" if dtype.is_float else "arith.cmpi"
            predicate = _PREDICATES[function][kind]
            return self._b.op(f"{name} {predicate}, {listed(operands)} : {x.type}", "i1")
        if dtype.is_float and function not in _ARITH:
            return self.plain(_MATH.get(function, f"math.{function}"), *operands)
        match function if not dtype.is_float else "":
            case "neg":
                return self.plain("arith.subi", self.constant(0, dtype), x)
            case "not":
                return self.plain("arith.xori", x, self.constant(-1, dtype))
            case "abs":
                negated = self.function("neg", dtype, x)
                return self.plain("arith.maxsi", x, negated) if dtype.kind == "i" else x
            case "shift_left" | "shift_right":
                return self._shift(_ARITH[function][kind], dtype, *operands)
        return self.plain(_ARITH[function][kind], *operands)

    def _shift(self, name: str, dtype: DType, a: Ssa, count: Ssa) -> Ssa:
        last = self.constant(8 * dtype.bytes - 1, dtype)
        shifted = self.plain(name, a, self.plain("arith.minui", count, last))
        if name == "arith.shrsi":
            return shifted
        within = self.function("le", DType.u64, count, last)
        return self.plain("arith.select", within, shifted, self.constant(0, dtype))

    def _convert(self, x: Ssa, source: DType, target: DType) -> Ssa:
        if target is DType.bool:
            return self.function("ne", source, x, self.constant(0, source))
        type, wider = element_type(target), target.bytes > source.bytes or source is DType.bool
        if source.is_float and target.is_float:
            return self.cast("arith.extf" if wider else "arith.truncf", x, type)
        if source.is_float:
            return self.cast("arith.fptosi", x, type)
        if target.is_float:
            return self.cast("arith.sitofp" if source.kind == "i" else "arith.uitofp", x, type)
        if wider:
            return self.cast("arith.extsi" if source.kind == "i" else "arith.extui", x, type)
        return x if x.type == type else self.cast("arith.trunci", x, type)
