"""Other packages' targets: the classes that they derive from, and finding them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import metadata
from typing import Any

import numpy as np

from rushlight.errors import InputError
from rushlight.ir import Array, Graph, Layout, Node
from rushlight.ir.effects import Extern
from rushlight.ir.pointwise import FUNCTIONS
from rushlight.passes.split import is_barrier
from rushlight.runtime.buffers import BufferDevice, BufferGraph
from rushlight.runtime.compiled import CompiledGraph
from rushlight.targets.plugin_code import PluginCode, Vendor, with_checks_first
from rushlight.targets.protocol import Target
from rushlight.targets.staging import compile_in_stages

GROUP = "rushlight.targets"
_OTHERS = """constant iota size_value select convert bitcast broadcast reshape respell transpose
    slice reverse pad concat update_slice gather scatter reduce arg_reduce scan reduce_window sort
    matmul convolution softmax mean_var attention search_sorted"""
PRIMITIVES = frozenset([*FUNCTIONS, *_OTHERS.split()])
"""The names of all that a target can be handed."""


class _Claims:
    primitives: Collection[str] = ()
    """Those that it takes, by their names in a Graph's text."""
    dynamic: bool = True
    """Whether it takes symbolic sizes. If not, it gets a graph for each set of sizes."""

    def takes(self, node: Node) -> bool:
        """Override this to refuse some dtypes or attributes of a primitive."""
        return node.op.mnemonic in self.primitives


class PluginBase(_Claims):
    """`rushlight.extend.Target`: the base of another package's target, which an entry point names.

    Its members are few and never change, so `PluginTarget` meets the pipeline's protocol for it.
    """

    def compile(self, graph: Graph) -> Callable[..., Sequence[Array]]:
        """A function from a dense array for each input, which it must not change or keep, to an
        array for each output. Every symbol can be read from the inputs' shapes."""
        raise NotImplementedError


class DeviceTarget(_Claims):
    """The base of another package's target that has memory of its own. A buffer is any object."""

    def upload(self, array: Array) -> Any:
        """A buffer with a copy of a dense array. It is freed when Rushlight drops it."""
        raise NotImplementedError

    def download(self, buffer: Any) -> Array:
        """A buffer's value, with its dtype and shape. Rushlight copies it."""
        raise NotImplementedError

    def compile(
        self, graph: Graph, weights: frozenset[int], aliases: Mapping[int, int]
    ) -> Callable[..., Sequence[Any]]:
        """A function from a buffer for each input to a buffer for each output.

        `weights` are the positions of the model's weights among the inputs. `aliases` gives, for
        each input that the program writes to, the position of the output that replaces it. The
        function may overwrite those inputs, provided that it never makes two buffers share memory.
        """
        raise NotImplementedError


def installed() -> list[str]:
    return sorted({entry.name for entry in metadata.entry_points(group=GROUP)})


@functools.cache
def _loaded(name: str) -> PluginBase | DeviceTarget:
    entry, *_ = metadata.entry_points(group=GROUP, name=name)
    try:
        target = entry.load()()
    except Exception as error:
        raise InputError(
            f"the target {name!r} cannot be loaded from {entry.value}: {error!r}"
        ) from error
    if not isinstance(target, PluginBase | DeviceTarget):
        raise InputError(f"{entry.value} is no subclass of rushlight.extend.Target or DeviceTarget")
    if unknown := sorted(set(target.primitives) - PRIMITIVES):
        raise InputError(f"the target {name!r} takes {unknown[0]!r}, which is no primitive")
    return target


class _HostArrays:
    """The memory of a target that has none: its buffers are the host's arrays."""

    def upload(self, array: Array) -> Array:
        return array

    def download(self, array: Array) -> Array:
        return np.array(array)  # It may be a view of an input that another result overwrites.


@functools.cache
def _device(name: str) -> BufferDevice:
    target = _loaded(name)
    return BufferDevice(name, target if isinstance(target, DeviceTarget) else _HostArrays())


class PluginTarget(Target):
    preparer, has_doubles = "cpu", False

    def __init__(self, name: str) -> None:
        self.name, self._theirs = name, _loaded(name)
        self._vendor = Vendor(_device(name), self._takes, self._theirs.dynamic, self._compile)
        if isinstance(self._theirs, DeviceTarget):
            self.device = self._vendor.device

    def _takes(self, node: Node) -> bool:
        return node.op.mnemonic in PRIMITIVES and self._theirs.takes(node)

    def _compile(self, graph: Graph, *roles: Any) -> Callable[..., Sequence[Any]]:
        theirs = self._theirs
        return theirs.compile(graph, *(roles if isinstance(theirs, DeviceTarget) else ()))

    def splits_at(self, node: Node) -> bool:
        return is_barrier(node) or isinstance(node.op, Extern)

    def compile(self, graph: Graph, layout: Layout) -> CompiledGraph:
        overwrites = layout.mutated and isinstance(self._theirs, DeviceTarget)
        if overwrites and (checked := with_checks_first(graph)):
            return compile_in_stages(checked, layout, self, self.compile)
        code = PluginCode(self._vendor, graph, layout)
        return BufferGraph(graph, layout, self._vendor.device, code)


def create(name: str, device: str) -> Target:
    return PluginTarget(name)
