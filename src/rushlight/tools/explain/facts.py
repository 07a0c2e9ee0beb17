"""All that an explanation says, as plain data."""

from __future__ import annotations

import os
from dataclasses import dataclass

from rushlight.program.snapshot import LayerReport


@dataclass(frozen=True)
class Line:
    """A line of source, or with the number 0 a node of an ONNX model, whose `file` is no path."""

    file: str
    number: int
    code: str
    ops: tuple[str, ...]

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}" if self.number else self.file


@dataclass(frozen=True)
class StepFacts:
    """A kernel, a check, or a call to PyTorch or a vendor. Its figures are for one call."""

    number: int
    kind: str
    loops: str
    tiling: str
    lines: tuple[Line, ...]
    apart: str
    """Why the step was not fused with an earlier one whose result it reads, if there is one."""
    after: int | None
    """The number of that earlier step."""
    seconds: float
    flops: int
    bytes: int
    text: str
    choice: str = ""
    """On a GPU, why this runs in the vendor's routine, or in a kernel of our own."""


@dataclass(frozen=True)
class Tenant:
    """A buffer, and the first and the last step that use it."""

    name: str
    bytes: int
    first: int
    last: int


@dataclass(frozen=True)
class ArenaBlock:
    bytes: int
    tenants: tuple[Tenant, ...]


@dataclass(frozen=True)
class StageText:
    name: str
    seconds: float
    text: str


@dataclass(frozen=True)
class Compiled:
    """A graph, or a straight piece of one that has control flow."""

    steps: tuple[StepFacts, ...]
    blocks: tuple[ArenaBlock, ...]
    in_place: int
    """How many temporary buffers lie in an argument's own memory."""
    stages: tuple[StageText, ...]

    @property
    def memory(self) -> str:
        tenants = [x for block in self.blocks for x in block.tenants]
        apart, shared = (amount(sum(x.bytes for x in xs), "B") for xs in (tenants, self.blocks))
        return (
            f"The arena of {shared} holds {counted(len(tenants), 'buffer')} of {apart} in all"
            + f", and arguments' own memory holds {self.in_place} more" * bool(self.in_place)
        )


@dataclass(frozen=True)
class Limit:
    cpu: str
    """The processor, or the GPU."""
    threads: int
    """0 for a GPU."""
    flops_per_second: float
    bytes_per_second: float

    def share(self, step: StepFacts) -> tuple[float, str]:
        """How near a step comes to the limit that binds it, and which that is."""
        least, bound = max(
            (step.flops / self.flops_per_second, "compute"),
            (step.bytes / self.bytes_per_second, "memory"),
        )
        return least / step.seconds if step.seconds else 0.0, bound

    def __str__(self) -> str:
        rates = amount(self.flops_per_second, "FLOP/s"), amount(self.bytes_per_second, "B/s")
        threads = f", {counted(self.threads, 'thread')}" * bool(self.threads)
        return f"{self.cpu}{threads}: at most {rates[0]}, and {rates[1]} from memory"


@dataclass(frozen=True)
class Facts:
    name: str
    seconds: float
    """The time of a whole call, with its Python."""
    limit: Limit
    graphs: tuple[Compiled, ...]
    graph_breaks: tuple[str, ...]
    fallbacks: tuple[str, ...]
    layers: tuple[LayerReport, ...] = ()
    """Those that `Program.quantize` has changed."""

    @property
    def steps_seconds(self) -> float:
        return sum(step.seconds for graph in self.graphs for step in graph.steps)

    @property
    def summary(self) -> str:
        steps = sum(len(graph.steps) for graph in self.graphs)
        return (
            f"{duration(self.seconds)} a call; {duration(self.steps_seconds)} in"
            f" {counted(steps, 'step')} of {counted(len(self.graphs), 'graph')}"
        )


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def amount(number: float, unit: str) -> str:
    power = next((k for k in (4, 3, 2, 1) if number >= 999.5 * 1000 ** (k - 1)), 0)
    return f"{number / 1000**power:.3g} {' kMGT'[power].strip()}{unit}"


def duration(seconds: float) -> str:
    scale, unit = (
        (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 9.995e-4 else (1e6, "us")
    )
    return f"{seconds * scale:.3g} {unit}"
