"""The `triton` target: kernels for a GPU, or for Triton's interpreter on the host."""

from __future__ import annotations

from rushlight.ir import Graph, Node
from rushlight.ir.composites import (
    AttentionBackward,
    BandedAttention,
    KthPosition,
    RepeatPositions,
    SegmentReduce,
)
from rushlight.loops import contractions, convolutions, lower
from rushlight.loops.builder import LoweringOptions
from rushlight.loops.program import LoopProgram
from rushlight.loops.tile import shape_loops
from rushlight.runtime.compiled import CompiledGraph
from rushlight.runtime.gpu.devices import InterpretedGpu, device_named
from rushlight.support.dump import Dump
from rushlight.targets.protocol import Compiler, LoopTarget
from rushlight.targets.triton import calls, choices, generate, vendor
from rushlight.targets.triton.generate import KernelModule
from rushlight.targets.triton.launcher import TritonGraph
from rushlight.targets.triton.replay import ReplayedGraph
from rushlight.targets.triton.scans import with_blocked_scans
from rushlight.targets.triton.sorting import with_scratch

_CPU_ONLY = BandedAttention | KthPosition | RepeatPositions | SegmentReduce


class TritonTarget(LoopTarget):
    name = "triton"
    lowering = LoweringOptions(
        contractions.matmul,
        convolutions.convolution,
        few_rows=256,
        parts=512,
        enough_tasks=1024,
        band=64,
        scales_scores=True,
        call=calls.call,
        has_dear_launches=True,
        defers_checks=True,
    )
    sorts_integers = True
    whole_ops = vendor.WHOLE_OPS
    device: InterpretedGpu

    def __init__(self, device: InterpretedGpu, mode: str | None = None) -> None:
        self.device = device
        self._tunes = mode in ("max-autotune", "max-autotune-no-cudagraphs")
        self._replays = mode in ("max-autotune", "reduce-overhead") and device.can_record

    def in_mode(self, mode: str | None) -> TritonTarget:
        return TritonTarget(self.device, mode)

    def claims(self, node: Node) -> bool:
        if isinstance(node.op, AttentionBackward):
            return all(size not in (0, 1) for x in node.operands[3:6] for size in x.shape[2:])
        return lower.claims(node) and not isinstance(node.op, _CPU_ONLY)

    def choose(self, graph: Graph, compile_trial: Compiler) -> Graph:
        return choices.choose(graph, self.device, compile_trial, self._tunes)

    def prepare(self, graph: Graph) -> Graph:
        return with_blocked_scans(graph)

    def tile(self, loops: LoopProgram) -> LoopProgram:
        return shape_loops(with_scratch(loops))

    def generate(self, loops: LoopProgram, dump: Dump) -> tuple[LoopProgram, KernelModule]:
        return loops, dump.stage("triton", generate.generate(loops), suffix="py")

    def link(self, code: tuple[LoopProgram, KernelModule]) -> CompiledGraph:
        graph = TritonGraph(*code, self.device)
        # What PyTorch runs for an op with no rule may wait for the device, or use the host.
        is_replayed = self._replays and len(code[0].steps) > 1 and not graph.calls_externs
        return ReplayedGraph(graph) if is_replayed and not self.device.is_synchronous else graph


def create(name: str, device: str) -> TritonTarget:
    return TritonTarget(device_named(device))
