"""What the pipeline asks of a target. `rushlight.extend.Target` is `plugins.PluginBase`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from rushlight.ir import Graph, Layout, Node
from rushlight.loops.builder import LoweringOptions
from rushlight.loops.memory import plan_memory
from rushlight.loops.program import LoopProgram
from rushlight.passes.freeze import Packer
from rushlight.passes.split import is_barrier
from rushlight.runtime.compiled import CompiledGraph
from rushlight.runtime.devices import HOST, Device
from rushlight.support.dump import Dump

Compiler: TypeAlias = Callable[[Graph, Layout], CompiledGraph]


class Target:
    """Compiles a straight line of primitives, in which every size is known before it starts."""

    name: str
    """What `targets.registry.find` finds it by."""
    device: Device = HOST
    packer: Packer | None = None
    """How it wants frozen weights packed, if at all."""
    preparer: str | None = None
    """The name of another target, if that is to do the work on frozen weights, which runs once."""
    whole_ops: frozenset[str] = frozenset()
    """The ATen ops that it would rather get as `Call`s, since its device has a routine for each."""

    has_doubles = True
    """Whether it is to get the f64 that rules bring into a program that has none of its own."""
    multiplies_levels = False
    """Whether it would rather multiply quantised tensors as integers than dequantise them."""

    def splits_at(self, node: Node) -> bool:
        """Whether a node must run between two compiled pieces, and not within one."""
        return is_barrier(node)

    def in_mode(self, mode: str | None) -> Target:
        """The target under one of `torch.compile`'s modes."""
        return self

    def unscheduled(self, graph: Graph) -> Graph:
        """The graph without the primitives of its own that `packer` has put in."""
        return graph

    def compile(self, graph: Graph, layout: Layout) -> CompiledGraph:
        raise NotImplementedError


class LoopTarget(Target):
    """A target that takes loop nests. The pipeline lowers and fuses them, in place of `compile`."""

    lowering: LoweringOptions
    sorts_integers = False
    """Whether it claims to sort and select integer keys, to which other keys are then reduced."""
    cache_key: bytes | None = None
    """All that its code depends on, besides the graph. Without one, the code is not cached."""

    def claims(self, node: Node) -> bool:
        """Whether it takes a node as it is. It gets expansions of the others."""
        raise NotImplementedError

    def choose(self, graph: Graph, compile_trial: Compiler) -> Graph:
        """The graph, before expansion, with a choice made wherever the target has several ways to
        run a node. `compile_trial` compiles a small graph for it to time."""
        return graph

    def prepare(self, graph: Graph) -> Graph:
        """The expanded graph, with any rewrites that suit the target's own schedules."""
        return graph

    def tile(self, loops: LoopProgram) -> LoopProgram:
        """The fused kernels with their loops shaped, at least by `loops.tile.shape_loops`."""
        raise NotImplementedError

    def plan(self, loops: LoopProgram, layout: Layout) -> LoopProgram:
        """The tiled program with its memory plan."""
        return plan_memory(loops)

    def generate(self, loops: LoopProgram, dump: Dump) -> Any:
        """The code, which need not be for this machine."""
        raise NotImplementedError

    def link(self, code: Any) -> CompiledGraph:
        """Makes what `generate` gave runnable in this process."""
        raise NotImplementedError

    def load(self, object_code: bytes, graph: Graph) -> CompiledGraph:
        """The reverse of `CompiledGraph.object_code`, for the graph that was compiled."""
        raise NotImplementedError
