"""The limits of TOSA's level 8k, under the specification's names, and a check of a module's ops."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence

from rushlight.ir import SourceLocation, sizes
from rushlight.targets.mlir.printer import Block, ModuleText, OpBuilder, Ssa

MAX_RANK = 6
MAX_KERNEL = MAX_STRIDE = 8192
MAX_LOG2_SIZE = 31
MAX_NESTING = 6
"""A branch or a loop in the function itself has depth 1, so five may nest."""
MAX_TENSOR_LIST_SIZE = 64

_TENSOR = re.compile(r"tensor<((?:[0-9?]+x)*)[a-z]+([0-9]+)\w*>")


def _type_misfits(type: str) -> Iterator[str]:
    """The specification leaves dynamic sizes to be checked once they are known."""
    if found := _TENSOR.fullmatch(type):
        extents = found[1].split("x")[:-1]
        if len(extents) > MAX_RANK:
            yield f"{type} has rank {len(extents)}, and MAX_RANK is {MAX_RANK}"
        least = sizes.product(int(n) for n in extents if n != "?") * max(int(found[2]) // 8, 1)
        if sizes.known_le(2**MAX_LOG2_SIZE, least):
            amount = f"{'at least ' * ('?' in extents)}{least} bytes"
            yield f"{type} takes {amount}, and MAX_LOG2_SIZE allows under 2**{MAX_LOG2_SIZE}"


def _culprit(source: SourceLocation | None) -> str:
    return f"{source.op or 'the program'}, at {source}" if source else "the program"


class LevelChecker(OpBuilder):
    """Notes, in the module's `misfits`, each op that is printed and does not fit the level.

    Windows and concatenations are not looked at, since legalisation splits all that are too large.
    """

    def __init__(self, module: ModuleText) -> None:
        super().__init__(module)
        self._nesting = 1
        self._suspects: dict[str, list[str]] = {}
        """The lines for each op by its first result, until it is known whether the op is dead."""

    def generic(
        self,
        name: str,
        operands: Sequence[Ssa],
        result_types: Sequence[str],
        /,
        regions: Sequence[str] = (),
        **properties: object,
    ) -> list[Ssa]:
        results = super().generic(name, operands, result_types, regions, **properties)
        misfits = [line for x in (*operands, *results) for line in _type_misfits(x.type)]
        listed = max(len(operands) - (name == "tosa.cond_if"), len(results))
        if listed > (most := MAX_TENSOR_LIST_SIZE) and name != "tosa.yield":
            misfits.append(f"{name} lists {listed} tensors, and MAX_TENSOR_LIST_SIZE is {most}")
        if regions and self._nesting >= MAX_NESTING:
            misfits.append(
                f"{name} is {self._nesting} deep, and MAX_NESTING allows under {MAX_NESTING}"
            )
        lines = [f"{_culprit(self.source)}: {misfit}" for misfit in misfits]
        if lines and results:
            self._suspects.setdefault(results[0].name, lines)
        elif name != "tosa.yield":
            self.module.misfits += lines
        return results

    @contextlib.contextmanager
    def block(self, isolated: bool = False) -> Iterator[Block]:
        self._nesting += 1
        with super().block(isolated) as block:
            yield block
        self._nesting -= 1

    def function(
        self,
        arguments: Sequence[Ssa],
        results: Sequence[Ssa],
        names: Sequence[str] = (),
        attributes: Sequence[Sequence[str]] = (),
        result_attributes: Sequence[Sequence[str]] = (),
    ) -> list[str]:
        pieces = super().function(arguments, results, names, attributes, result_attributes)
        labelled = [(f"the argument {name}", x) for name, x in zip(names, arguments, strict=False)]
        if self.locates:  # It is the entry point, and not a kept op.
            labelled += [(f"result {k}", x) for k, x in enumerate(results)]
        lines = [f"{label}: {line}" for label, x in labelled for line in _type_misfits(x.type)]
        if self._suspects:
            live = {name for piece in pieces for name in re.findall(r"%\d+", piece)}
            lines += [x for name, found in self._suspects.items() if name in live for x in found]
        self.module.misfits += lines
        return pieces
