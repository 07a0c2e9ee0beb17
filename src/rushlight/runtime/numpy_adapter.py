"""The `TensorAdapter` of a loaded executable: NumPy's arrays, and any tensor that lends memory."""

from __future__ import annotations

import os
import secrets
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rushlight.errors import InputError, UnsupportedError
from rushlight.ir import Array
from rushlight.ir.shapes import span_of
from rushlight.runtime.borrowing import DTYPE_NAMES, from_dlpack, is_pytorchs, math_bits, memory_of
from rushlight.runtime.calling import T, TensorAdapter
from rushlight.runtime.devices import ALIGNMENT, HOST, Device
from rushlight.runtime.signature import NO_BITS, Geometry, MathBits
from rushlight.support.platform import usable_cpus


def check_dtype(name: str, x: Array) -> None:
    if x.dtype.name not in DTYPE_NAMES or not x.dtype.isnative:
        raise InputError(f"{name} has the dtype {x.dtype}, which Rushlight does not take")


@dataclass(slots=True)
class _HostTensor:
    memory: Array
    math_bits: MathBits = NO_BITS
    owner: Any = None
    """The user's object, if the memory is borrowed from one."""


def _flipped(x: Array, bits: MathBits) -> Array:
    """From memory to the values that it shows through these math bits, or back."""
    x = np.conjugate(x) if bits[0] else x
    return np.asarray(np.negative(x) if bits[1] else x)


def _array(memory: Array, x: Geometry, start: int) -> Array:
    """The elements that `x` describes, within some bytes."""
    dtype = np.dtype(f"c{2 * x.dtype.bytes}") if x.is_complex else x.dtype.numpy
    start, steps = start + x.offset * dtype.itemsize, [n * dtype.itemsize for n in x.strides]
    return np.ndarray(x.shape, dtype, memory, start * all(x.shape), steps)


@dataclass(frozen=True)
class NumpyAdapter:
    elsewhere: Callable[[Device], TensorAdapter] | None = None
    """Gives the adapter for a device that cannot hold NumPy's arrays."""
    device = HOST

    def on(self, device: Device) -> TensorAdapter:
        if device.name == HOST.name:
            return self
        if self.elsewhere is None:
            raise UnsupportedError(
                f"this program takes NumPy's arrays, which {device.name} cannot hold"
            )
        return self.elsewhere(device)

    def to_host(self, tensor: _HostTensor) -> _HostTensor:
        return tensor

    def accept(self, name: str, x: Any) -> tuple[Any, Array] | None:
        if isinstance(x, np.ndarray):
            memory = np.asarray(x)
        elif hasattr(x, "__dlpack__"):
            memory = memory_of(name, x) if is_pytorchs(x) else from_dlpack(name, x)
        else:
            return None
        check_dtype(name, memory)
        return _HostTensor(memory, math_bits(x), x), memory

    def release(self, result: Any) -> Any:
        is_tensor = isinstance(result, _HostTensor)
        return _flipped(result.memory, result.math_bits) if is_tensor else result

    def address(self, tensor: _HostTensor) -> int:
        return tensor.memory.ctypes.data

    def has_layout(self, tensor: _HostTensor, wanted: Geometry) -> bool:
        array = tensor.memory
        columns = zip(array.shape, array.strides, wanted.strides, strict=True)
        same = all(have == want * array.itemsize or n == 1 for n, have, want in columns)
        plain = array.flags.aligned and tensor.math_bits == wanted.math_bits
        return (same and plain) or not array.size

    def starts_storage(self, tensor: _HostTensor) -> bool:
        return True

    def allocator(self, geometry: Geometry) -> Callable[[], _HostTensor]:
        count = span_of(geometry.shape, geometry.strides) * geometry.dtype.bytes

        def allocate() -> _HostTensor:
            memory = np.empty((count << geometry.is_complex) + ALIGNMENT, np.uint8)
            return _HostTensor(_array(memory, geometry, -memory.ctypes.data % ALIGNMENT))

        return allocate

    def copy(self, source: _HostTensor, target: _HostTensor) -> None:
        np.copyto(target.memory, _flipped(self.release(source), target.math_bits))
        self.mark_written([target])

    def view(self, base: _HostTensor, geometry: Geometry) -> _HostTensor:
        array, width = base.memory, base.memory.itemsize
        count = span_of(array.shape, [step // width for step in array.strides])
        spanned = np.lib.stride_tricks.as_strided(array, (count,), (width,)).view(np.uint8)
        return _HostTensor(_array(spanned, geometry, 0), geometry.math_bits)

    adopt = view

    def mark_written(self, tensors: Sequence[_HostTensor]) -> None:
        if theirs := [x.owner for x in tensors if is_pytorchs(x.owner)]:
            sys.modules["torch"].autograd.graph.increment_version(theirs)

    def seed(self) -> int:
        return secrets.randbits(63)

    def threads(self) -> int:
        if torch := sys.modules.get("torch"):
            return int(torch.get_num_threads())
        wanted = os.environ.get("OMP_NUM_THREADS", "")
        return (int(wanted) if wanted.isdecimal() else usable_cpus()) or 1

    def profiled(self, function: Callable[..., T]) -> Callable[..., T]:
        return function
