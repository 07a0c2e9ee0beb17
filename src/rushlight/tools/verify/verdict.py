"""What `verify` found, and what it does alike for every front end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from rushlight.errors import InputError
from rushlight.program.program import Program
from rushlight.program.snapshot import LayerReport
from rushlight.tools.explain import layers

Quantize: TypeAlias = str | Callable[[Program], Program]


@dataclass(frozen=True)
class Verdict:
    """What `verify` found: true if nothing differed. `op` is None if no single op is at fault."""

    oracle: ClassVar[str] = "eager"
    checked: int
    stage: str | None = None
    difference: str = ""
    op: str | None = None
    line: str | None = None
    unspecified: tuple[str, ...] = ()
    """The ops whose results may rightly differ. With any, the model's own are not compared."""
    layers: tuple[LayerReport, ...] = ()
    error: float | None = None
    """With `quantize`: each layer's error, and that of the quantised program's float results."""

    def __bool__(self) -> bool:
        return self.stage is None

    def __str__(self) -> str:
        if self.error is None:
            return self._of_floats()
        table = layers.aligned([layers.HEADINGS, *layers.rows(self.layers)])
        summary = f"Quantised, the results differ from {self.oracle}'s by {self.error:.2%}."
        return "\n".join([self._of_floats(), summary, "", *map(layers.printable, table)])

    def _of_floats(self) -> str:
        if self.stage is None and self.unspecified:
            return (
                f"{self.checked} ops agree with {self.oracle} one by one. The results were not"
                f" compared, since those of {', '.join(self.unspecified)} may rightly differ."
            )
        if self.stage is None:
            return (
                f"The results agree with {self.oracle}'s, and so did {self.checked} ops one by one."
            )
        what = self.op + (f", at {self.line}," if self.line else "") if self.op else "The result"
        return f"{what} differs from {self.oracle}: {self.difference}. At fault: {self.stage}."


def quantised(program: Program, quantize: Quantize) -> Program:
    small = quantize(program) if callable(quantize) else program.quantize(quantize)
    if not isinstance(small, Program):
        raise InputError(f"quantize must return a Program, not {type(small).__name__}")
    return small


def stage_of_op(target: str, also_on_reference: bool) -> str:
    return "the op's rule" if also_on_reference else f"the {target} target's code for it"
