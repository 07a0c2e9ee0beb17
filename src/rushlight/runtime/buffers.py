"""The memory of another package's target. Its buffers are opaque, and hold values, not bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from rushlight.errors import RushlightError
from rushlight.ir import Array, Graph, Layout, Shape, Symbol, TensorType
from rushlight.ir.binding import bind
from rushlight.ir.effects import Extern
from rushlight.runtime.compiled import CompiledGraph
from rushlight.runtime.devices import Address, Device, DeviceTensor, Place, array_at, extern_results


class Transfers(Protocol):
    def upload(self, array: Array, /) -> Any: ...

    def download(self, buffer: Any, /) -> Array: ...


@dataclass(eq=False, slots=True)
class Buffer:
    """The address of a tensor on a `BufferDevice`. Its value moves only when it has to."""

    device: BufferDevice
    type: TensorType | None = None
    """None until it has a value."""
    array: Array | None = None
    """The value, until code first takes it."""
    handle: Any = None
    """The target's own object, from then on."""

    def on_device(self) -> Any:
        if self.array is not None:
            self.handle = self.device.transfers.upload(np.asarray(self.array, order="C"))
            self.array = None
        return self.handle

    def on_host(self) -> Array:
        """The value, which must not be written to."""
        if self.array is not None:
            return self.array
        assert self.type is not None
        array = np.asarray(self.device.transfers.download(self.handle))
        found, wanted = (
            (array.dtype.name, array.shape),
            (self.type.dtype.numpy_name, self.type.shape),
        )
        if found != wanted:
            raise RushlightError(f"the target {self.device.owner!r} returned {found}, not {wanted}")
        return array


class BufferDevice(Device):
    """Its code takes the caller's tensors at the host's addresses, and all others as `Buffer`s."""

    def __init__(self, owner: str, transfers: Transfers) -> None:
        self.owner, self.transfers = owner, transfers

    def allocate(self, count: int) -> tuple[Address, Any]:
        return (buffer := Buffer(self)), buffer

    def buffer(self, array: Array) -> Buffer:
        return Buffer(self, TensorType.of(array), array)

    def upload(self, array: Array) -> DeviceTensor:
        return DeviceTensor(self.buffer(array), TensorType.of(array), None)

    def download(self, tensor: DeviceTensor) -> Array:
        if isinstance(tensor.address, Buffer):
            return np.array(tensor.address.on_host(), order="C")
        return super().download(tensor)

    def call_extern(
        self, op: Extern, operands: Sequence[Place], results: Sequence[Place], sizes: Any
    ) -> None:
        arrays = [self.at(*x, sizes).on_host() for x in operands]
        made = extern_results(op, arrays, [bind(type, sizes) for _, type, _ in results])
        store(results, [self.buffer(np.array(x)) for x in made], sizes)

    def at(
        self, address: Address, type: TensorType, strides: Shape, sizes: dict[Symbol, int]
    ) -> Buffer:
        if isinstance(address, Buffer):
            return address
        return self.buffer(array_at(address, type, strides, sizes))


def store(places: Sequence[Place], values: Sequence[Buffer], sizes: dict[Symbol, int]) -> None:
    """Nothing changes unless every value that the host is to get can be read."""
    pairs = [*zip(places, values, strict=True)]
    fetched = [(place, x.on_host()) for place, x in pairs if not isinstance(place[0], Buffer)]
    for place, array in fetched:
        array_at(*place, sizes)[...] = array
    for (address, *_), x in pairs:
        if isinstance(address, Buffer):
            address.type, address.array, address.handle = x.type, x.array, x.handle


BufferFunction: TypeAlias = Callable[[Sequence[int], Sequence[Buffer]], Sequence[Buffer]]
"""From the symbols' values and a buffer for each input, to a buffer for each output."""


class BufferGraph(CompiledGraph):
    """A function on buffers, called as compiled code is."""

    def __init__(
        self, graph: Graph, layout: Layout, device: BufferDevice, function: BufferFunction
    ) -> None:
        self.symbols, self._device, self._function = graph.symbols, device, function
        self._count, self._mutated = len(graph.inputs), layout.mutated
        values = graph.inputs + graph.outputs[: len(layout.output_strides)]
        self._types = [x.type for x in values]
        self._strides = layout.input_strides + layout.output_strides

    def run(self, sizes: Sequence[int], addresses: Sequence[Address], thread_count: int) -> None:
        bound = dict(zip(self.symbols, sizes, strict=True))
        places = [*zip(addresses, self._types, self._strides, strict=True)]
        inputs = [self._device.at(*x, bound) for x in places[: self._count]]
        results = self._function(sizes, inputs)
        store(places[self._count :] + [places[k] for k in self._mutated], results, bound)
