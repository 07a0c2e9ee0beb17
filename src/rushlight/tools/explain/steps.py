"""Describes a loop program's steps and its memory, at the sizes that it has run at."""

from __future__ import annotations

import linecache
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rushlight.ir import Node, Size, SourceLocation, Symbol
from rushlight.ir import primitives as p
from rushlight.ir.effects import Check, Extern
from rushlight.ir.graph import reachable
from rushlight.ir.quantised import IntegerConvolution
from rushlight.ir.sizes import evaluate, hint, product
from rushlight.ir.vendor import VendorCall
from rushlight.loops import nests as n
from rushlight.loops.dependences import Indexed, buffers_of, dependences
from rushlight.loops.expressions import Apply, Buffer, walk
from rushlight.loops.program import LoopProgram
from rushlight.loops.text import kernel_text
from rushlight.runtime.native import Run
from rushlight.targets.cpu.gemm.lowering import (
    DecodingGemv,
    DepthwiseNest,
    DirectConvolution,
    DotProductGemm,
    RowsStationary,
    WinogradNest,
)
from rushlight.targets.triton.schedules import Scheduled
from rushlight.tools.explain.facts import ArenaBlock, Line, StepFacts, Tenant

Sizes = Mapping[Symbol, int]
_KINDS = {
    WinogradNest: "winograd",
    DepthwiseNest: "sliding",
    DirectConvolution: "convolution",
    RowsStationary: "matmul",
    DotProductGemm: "matmul",
    DecodingGemv: "matmul",
    n.Contraction: "matmul",
    n.AttentionNest: "attention",
    n.DecodingAttentionNest: "attention",
    n.AttentionBackwardNest: "attention",
    n.FourierNest: "fft",
    n.SortNest: "sort",
    n.SelectionNest: "sort",
    n.SegmentNest: "reduction",
    n.RepeatNest: "scan",
    n.ScanNest: "scan",
    n.ScatterNest: "scatter",
    n.Reduction: "reduction",
    n.Alarm: "check",
    n.Elementwise: "elementwise",
}


def steps_of(
    program: LoopProgram,
    tiles: Mapping[int, Sequence[int]],
    runs: Sequence[Run],
    seconds: Sequence[float],
    on_cpu: bool,
) -> Iterator[StepFacts]:
    """Each step's facts over the `runs` of one call. A step that did not run is left out."""
    kernels = (step for step in program.steps if isinstance(step, n.Kernel))
    stored = {nest.origin for kernel in kernels for nest in kernel.nests}
    writers: dict[Buffer, int] = {}
    for number, step in enumerate(program.steps):
        ran = [(run.sizes, run.turns[number]) for run in runs if run.turns[number]]
        if isinstance(step, n.HostStep) and isinstance(step.op, VendorCall):
            yield _vendor_step(number, step, step.op, [at for at, _ in ran], seconds[number])
        elif isinstance(step, n.HostStep):
            if not (ran and isinstance(step.op, Check | Extern)):
                continue
            kind = "check" if isinstance(step.op, Check) else "PyTorch"
            what = step.op.message if isinstance(step.op, Check) else step.op.name
            what, lines = what.removesuffix(f" ({step.source})"), _lines([step.source])
            yield StepFacts(number, kind, "", "", lines, "", None, seconds[number], 0, 0, what)
        elif active := [(at, turns) for at, turns in ran if evaluate(step.constraint, at) >= 0]:
            read, apart = step.apart or (None, "")
            yield StepFacts(
                number,
                _kind(step),
                _loops(step, active[0][0]),
                _tiling(step, tiles[number], on_cpu),
                _lines([node.source for node in _nodes(step, stored)]),
                apart if read in writers else "",
                writers.get(read) if read else None,
                seconds[number],
                sum(evaluate(_flops(x), at) * turns for x in step.nests for at, turns in active),
                sum(_bytes(step, at) * turns for at, turns in active),
                kernel_text(step),
                _choice(step),
            )
        else:
            continue
        writers.update(dict.fromkeys(step.written, number))


def _vendor_step(
    number: int, step: n.HostStep, op: VendorCall, ran: Sequence[Sizes], seconds: float
) -> StepFacts:
    views = [x for x in step.arguments if isinstance(x, n.StridedView)]
    kind, shapes = op.routine.partition("_")[0], [x.shape for x in views]
    match op.routine:
        case "matmul":
            work = op.types[0].count * shapes[0][-1]
        case "convolution" | "convolution_backward":
            is_backward, settings = op.routine != kind, dict(op.settings)
            result = shapes[0] if is_backward else op.types[0].shape
            image, weight = shapes[is_backward : is_backward + 2]
            products = sum(settings.get("output_mask", [True])[:2])
            work = product([*(image if settings["transposed"] else result), *weight[1:], products])
        case "attention_backward":
            work = 5 * product(shapes[3]) * shapes[4][2]
        case _:
            work = 2 * product(shapes[0]) * shapes[1][2] if kind == "attention" else 0
    touched = [Buffer("", x.buffer.dtype, x.shape, x.strides) for x in views] + [*step.written]
    return StepFacts(
        number,
        kind,
        "x".join(str(evaluate(size, ran[0])) for size in op.types[0].shape),
        "vendor",
        _lines([step.source]),
        "",
        None,
        seconds,
        sum(2 * evaluate(work, at) for at in ran),
        sum(_size(x, at) for x in touched for at in ran),
        f"{op.routine}({', '.join(str(x.type) for x in touched[: len(views)])})",
        f"the vendor's {op.routine}, since {op.reason}",
    )


def _choice(kernel: n.Kernel) -> str:
    ops = (nest.origin.op for nest in kernel.nests if nest.origin)
    return next((f"our own kernel, since {x.reason}" for x in ops if isinstance(x, Scheduled)), "")


def _kind(kernel: n.Kernel) -> str:
    kind = next(name for form, name in _KINDS.items() if any(type(x) is form for x in kernel.nests))
    origin = kernel.nests[0].origin
    convolves = origin is not None and isinstance(origin.op, p.Convolution | IntegerConvolution)
    return "convolution" if kind == "matmul" and convolves else kind


def _nodes(kernel: n.Kernel, stored: set[Node | None]) -> list[Node]:
    """A kernel's nodes, less constants and reshapes: CSE merges those, so their lines mislead."""
    own = {nest.origin for nest in kernel.nests}
    nodes = reachable(own, stop=lambda node: node in stored and node not in own)
    sourced = [x for x in nodes if not isinstance(x.op, p.Constant | p.Broadcast | p.Reshape)]
    return sourced or nodes[-1:]


def _lines(sources: Sequence[SourceLocation | None]) -> tuple[Line, ...]:
    ops: defaultdict[tuple[str, int], dict[str, None]] = defaultdict(dict)
    for source in filter(None, sources):
        ops[source.file, source.line][source.op.removeprefix("aten.")] = None
    return tuple(
        Line(file, line, linecache.getline(file, line).strip() if line else "", (*names,))
        for (file, line), names in ops.items()
    )


def _loops(kernel: n.Kernel, at: Sizes) -> str:
    """The extents of a kernel's parallel loops, and then of its reduction loops."""
    first, inner = kernel.nests[0], kernel.columns
    if isinstance(first, n.Contraction):
        inner = first.inner
    elif isinstance(first, n.AttentionNest):
        inner = first.key_axis, first.depth_axis
    outer = "x".join(str(evaluate(x.extent, at)) for x in kernel.rows)
    within = "x".join(str(evaluate(x.extent, at)) for x in inner)
    return (outer or "1") + f" over {within}" * bool(within)


def _tiling(kernel: n.Kernel, tile: Sequence[int], has_schedules: bool) -> str:
    """A kernel's tile, a GEMM's stationary operand, and "turned" if the kernel transposes."""
    words, first = ["x".join(str(max(side, 1)) for side in tile or [1])], kernel.nests[0]
    if has_schedules and type(first) in (
        n.Contraction,
        DirectConvolution,
        RowsStationary,
        DotProductGemm,
    ):
        words.append("rows stay" if isinstance(first, RowsStationary) else "columns stay")
    return ", ".join(words + ["turned"] * (kernel.tiling.across is not None))


def _points(nest: n.Nest) -> Size:
    if isinstance(nest, n.AttentionNest):
        queries = [axis for axis in nest.axes if axis is not nest.value_axis]
        depth = nest.depth_axis.extent + nest.value_axis.extent
        return n.count([*queries, nest.key_axis]) * depth
    if isinstance(nest, n.DecodingAttentionNest):
        heads = [axis for axis in nest.axes if axis not in (nest.block_axis, nest.value_axis)]
        return n.count(heads) * nest.count * (nest.depth_axis.extent + nest.value_axis.extent)
    if isinstance(nest, n.AttentionBackwardNest):
        depth = 3 * nest.depth_axis.extent + 2 * nest.value_axis.extent
        return n.count(nest.axes + nest.inner[:-2]) * depth
    if isinstance(nest, n.FourierNest):
        return n.count([*nest.axes, nest.read_axis]) * 2
    if isinstance(nest, n.SegmentNest):
        return n.count(nest.axes[1:] + nest.inner)
    assert isinstance(nest, n.Computation | n.Contraction)
    return n.count(nest.axes + nest.inner)


def _flops(nest: n.Nest) -> Size:
    """A GEMM or convolution counts its direct work, and any function of floats counts as one."""
    if isinstance(nest, n.FourierNest):
        return n.count(nest.axes) * nest.points * 5 * (hint(nest.points) - 1).bit_length()
    if not isinstance(nest, n.Computation):
        return 2 * _points(nest)
    applied = (x for x in walk([nest.value]) if isinstance(x, Apply) and x.dtype.is_float)
    each = sum(x.function not in ("convert", "bitcast", "select") for x in applied)
    return (each + (bool(nest.inner) and nest.value.dtype.is_float)) * _points(nest)


def _size(buffer: Buffer, at: Sizes) -> int:
    """A buffer's bytes. An expanded tensor holds each of its elements once."""
    held = (size for size, step in zip(buffer.shape, buffer.strides, strict=True) if step != 0)
    return evaluate(product(held), at) * buffer.dtype.bytes


def _bytes(kernel: n.Kernel, at: Sizes) -> int:
    """A kernel's memory traffic, counting each element that it reads or writes once."""
    touched = dict.fromkeys(buffers_of(kernel), 0)
    for nest in kernel.nests:
        points = evaluate(_points(nest), at)
        reads = (x.buffer for x in dependences(nest) if isinstance(x, Indexed))
        for buffer in touched.keys() & {*nest.written, *reads}:
            touched[buffer] += points * buffer.dtype.bytes
    return sum(min(count or _size(x, at), _size(x, at)) for x, count in touched.items())


def blocks_of(program: LoopProgram, at: Sizes) -> Iterator[ArenaBlock]:
    uses: defaultdict[Buffer, list[int]] = defaultdict(list)
    for number, step in enumerate(program.steps):
        for buffer in buffers_of(step):
            uses[buffer].append(number)
    tenants: defaultdict[Buffer | int | None, list[Tenant]] = defaultdict(list)
    for x, steps in uses.items():
        tenant = Tenant(f"{x.name}: {x.type}", _size(x, at), steps[0], steps[-1])
        tenants[program.memory.homes.get(x)].append(tenant)
    for block, size in enumerate(program.memory.blocks):
        yield ArenaBlock(evaluate(size, at), tuple(tenants[block]))
