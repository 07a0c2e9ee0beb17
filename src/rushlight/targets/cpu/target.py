"""The `cpu` target: native code for this processor, or for a named one."""

from __future__ import annotations

import functools
from dataclasses import replace

from rushlight.ir import Graph, Layout, Node
from rushlight.ir.composites import Attention, AttentionBackward
from rushlight.ir.fourier import Fourier
from rushlight.ir.quantised import IntegerProduct
from rushlight.loops import lower
from rushlight.loops.attention import decodes
from rushlight.loops.builder import LoweringOptions
from rushlight.loops.inlining import dropout_factors
from rushlight.loops.memory import plan_memory, with_turnovers
from rushlight.loops.program import LoopProgram
from rushlight.passes.rewrite import rewrite
from rushlight.passes.split import defines_a_size, guards_its_memory
from rushlight.runtime.compiled import CompiledGraph
from rushlight.runtime.native import NativeGraph
from rushlight.runtime.object_code import Interface, unpack
from rushlight.support.dump import Dump
from rushlight.targets.cpu import entry, fourier, machine
from rushlight.targets.cpu.codegen.assemble import assemble
from rushlight.targets.cpu.codegen.vectorise import vectorise
from rushlight.targets.cpu.gemm import integer_lowering
from rushlight.targets.cpu.gemm.convolutions import convolution
from rushlight.targets.cpu.gemm.lowering import matmul, multiversioned
from rushlight.targets.cpu.gemm.prepack import Prepacker, without_winograd
from rushlight.targets.cpu.gemm.skinny import for_skinny_gemms
from rushlight.targets.cpu.lone_queries import with_decoding_attention
from rushlight.targets.protocol import LoopTarget


class CpuTarget(LoopTarget):
    sorts_integers = multiplies_levels = True

    def __init__(self, processor: str | None = None) -> None:
        self.name = "cpu" if processor is None else f"cpu:{processor}"
        self.machine = machine.host() if processor is None else machine.named(processor)
        self.preparer = None if processor is None else "cpu"
        self.packer = functools.partial(Prepacker, self.machine)
        hooks = matmul, convolution, integer_lowering.integer_product
        first, second, third = (functools.partial(x, machine=self.machine) for x in hooks)
        self.lowering = LoweringOptions(
            first,
            second,
            third,
            fourier.lower,
            decodes_weights=True,
            band=32,
            gathers_keys=True,
            key_block=128,
        )
        self.cache_key = repr(self.machine).encode()

    def splits_at(self, node: Node) -> bool:
        return defines_a_size(node) or guards_its_memory(node)

    def unscheduled(self, graph: Graph) -> Graph:
        return rewrite(graph, without_winograd)

    def claims(self, node: Node) -> bool:
        if isinstance(node.op, AttentionBackward) and node.operands[0].dtype.bytes < 4:
            return False
        if isinstance(node.op, IntegerProduct):
            return integer_lowering.claims(node)
        if isinstance(node.op, Fourier):
            return True
        is_decoding = isinstance(node.op, Attention) and decodes(node)
        return (is_decoding or lower.claims(node)) and not dropout_factors(node)

    def prepare(self, graph: Graph) -> Graph:
        graph = for_skinny_gemms(with_decoding_attention(graph), self.machine)
        return fourier.with_stockham(graph, self.machine)

    def tile(self, loops: LoopProgram) -> LoopProgram:
        return vectorise(
            replace(loops, steps=tuple(y for x in loops.steps for y in multiversioned(x)))
        )

    def plan(self, loops: LoopProgram, layout: Layout) -> LoopProgram:
        return with_turnovers(plan_memory(loops)) if layout.is_donated else plan_memory(loops)

    def generate(self, loops: LoopProgram, dump: Dump) -> tuple[bytes, Interface]:
        module, interface = entry.generate(loops, self.machine)
        dump.stage("llvm", module, suffix="ll")
        return dump.stage("object", assemble(module, self.machine), suffix="o"), interface

    def link(self, code: tuple[bytes, Interface]) -> CompiledGraph:
        return NativeGraph(*code)

    def load(self, object_code: bytes, graph: Graph) -> CompiledGraph:
        return self.link(unpack(object_code, graph))


def create(name: str, device: str) -> CpuTarget:
    return CpuTarget(name.partition(":")[2] or None)
