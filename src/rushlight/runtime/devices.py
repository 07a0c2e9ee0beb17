"""Where compiled code keeps its tensors. An address means something only to its own device."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rushlight.errors import RushlightError
from rushlight.ir import Array, Shape, Symbol, TensorType
from rushlight.ir.binding import bind
from rushlight.ir.effects import Extern
from rushlight.ir.shapes import dense_strides
from rushlight.ir.sizes import evaluate, round_up

Address: TypeAlias = Any
"""An integer; on a device that `holds_tensors`, one of PyTorch's tensors that starts there; or a
`buffers.Buffer`."""
Place: TypeAlias = tuple[Address, TensorType, Shape]
"""A tensor's address, type and strides."""
ALIGNMENT = 64


class DeviceTensor(NamedTuple):
    """A dense tensor of fixed sizes, which lives for as long as its `owner` does."""

    address: Address
    type: TensorType
    owner: Any


class Device:
    """Allocates, copies, reads a scalar and calls an extern op. This base class is the host."""

    name = "cpu"
    """As PyTorch writes it, such as "cuda:1"."""
    holds_tensors = False
    """Whether its memory is PyTorch's. Its code may then hand an operand to one of PyTorch's
    kernels, and keep a result that such a kernel has allocated."""

    def allocate(self, count: int) -> tuple[Address, Any]:
        """The aligned address of this many new bytes, and the object that keeps them alive."""
        memory = np.empty(count + ALIGNMENT, np.uint8)
        return -(-memory.ctypes.data // ALIGNMENT) * ALIGNMENT, memory

    def upload(self, array: Array) -> DeviceTensor:
        """A dense array's elements on the device. On the host, they share its memory."""
        return DeviceTensor(array.ctypes.data, TensorType.of(array), array)

    def download(self, tensor: DeviceTensor) -> Array:
        """A tensor's elements on the host. On the host, they share its memory."""
        return array_at(
            tensor.address, tensor.type, dense_strides(tensor.type.shape), {}, tensor.owner
        )

    def read_scalar(self, address: Address, type: TensorType) -> int:
        """This waits for the work that the device has been given."""
        return int(self.download(DeviceTensor(address, type, None)))

    def raise_errors(self, wait: bool = False) -> None:
        """Raise the error of a check that has failed without stopping its call, if there is one.
        Unless it is to `wait`, it knows only of the work that the device has already done."""

    def call_extern(
        self,
        op: Extern,
        operands: Sequence[Place],
        results: Sequence[Place],
        sizes: Mapping[Symbol, int],
    ) -> None:
        types = [bind(type, sizes) for _, type, _ in results]
        made = extern_results(op, [array_at(*x, sizes) for x in operands], types)
        for place, result in zip(results, made, strict=True):
            array_at(*place, sizes)[...] = result

    def allocate_tensors(self, types: Sequence[TensorType]) -> list[DeviceTensor]:
        """They share one block, which on the host gets huge pages, so weights miss no TLB."""
        lengths = [evaluate(round_up(x.count * x.dtype.bytes, ALIGNMENT), {}) for x in types]
        (address, owner), tensors = self.allocate(sum(lengths)), []
        for type, length in zip(types, lengths, strict=True):
            tensors.append(DeviceTensor(address, type, owner))
            address += length
        return tensors


HOST = Device()


def extern_results(op: Extern, operands: Sequence[Array], types: Sequence[TensorType]) -> Any:
    made = op.function(*operands)
    for type, result in zip(types, made, strict=True):
        if (result.dtype, result.shape) != (type.dtype.numpy, type.shape):
            raise RushlightError(
                f"{op.name} returned {result.dtype}{list(result.shape)}, but its fake"
                f" implementation promised {type.dtype.numpy}{list(type.shape)}"
            )
    return made


def array_at(
    address: int, type: TensorType, strides: Shape, sizes: Mapping[Symbol, int], owner: Any = None
) -> Array:
    """The host's memory at an address as an array, which keeps any `owner` of that memory alive."""
    shape = [evaluate(size, sizes) for size in type.shape]
    if math.prod(shape) == 0:
        return np.empty(shape, type.dtype.numpy)
    steps = [evaluate(step, sizes) * type.dtype.bytes for step in strides]
    span = sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    memory = (ctypes.c_byte * (span + type.dtype.bytes)).from_address(address)
    vars(memory)["owner"] = owner
    return np.ndarray(shape, type.dtype.numpy, memoryview(memory), strides=steps)
