"""The `TensorAdapter` for PyTorch's tensors."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from rushlight.errors import InputError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.tensors import TORCH_DTYPES, draw_seed, strided_view, with_bits
from rushlight.ir import Array, DType
from rushlight.ir.shapes import may_overlap_itself
from rushlight.runtime import arena
from rushlight.runtime.borrowing import has_memory, memory_of, outline_of
from rushlight.runtime.calling import T
from rushlight.runtime.devices import HOST, Device
from rushlight.runtime.gpu.devices import InterpretedGpu
from rushlight.runtime.signature import Geometry
from rushlight.support.platform import system


def dtype_of(x: Geometry) -> torch.dtype:
    return TORCH_DTYPES[x.dtype].to_complex() if x.is_complex else TORCH_DTYPES[x.dtype]


def profiling() -> contextlib.AbstractContextManager[Any]:
    """Shows a block of code in `torch.profiler`, if that is on."""
    shown = compat.is_profiling()
    return torch.profiler.record_function("rushlight") if shown else contextlib.nullcontext()


class TorchAdapter:
    """For code that takes the host's addresses."""

    device: Device = HOST
    place = compat.CPU
    """Where PyTorch has the tensors."""

    address: Callable[[Any], Any] = staticmethod(torch.Tensor.data_ptr)
    mark_written = staticmethod(torch.autograd.graph.increment_version)
    threads = staticmethod(torch.get_num_threads)

    def on(self, device: Device) -> TorchAdapter:
        return GpuAdapter(device) if isinstance(device, InterpretedGpu) else TorchAdapter()

    def seed(self) -> Any:
        return draw_seed()

    def accept(self, name: str, x: Any) -> tuple[Any, Array] | None:
        return (x, memory_of(name, x)) if isinstance(x, torch.Tensor) else None

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def release(self, result: Any) -> Any:
        return result

    def has_layout(self, tensor: torch.Tensor, wanted: Geometry) -> bool:
        if 0 in wanted.shape or not has_memory("a tensor", tensor):
            return 0 in wanted.shape
        bits = tensor.is_conj(), tensor.is_neg()
        if tensor.data_ptr() % wanted.dtype.bytes or bits != wanted.math_bits:
            return False
        columns = zip(wanted.shape, strides := tensor.stride(), wanted.strides, strict=True)
        return strides == wanted.strides or all(n == 1 or have == want for n, have, want in columns)

    def starts_storage(self, tensor: torch.Tensor) -> bool:
        return not tensor.storage_offset()

    def allocator(self, geometry: Geometry) -> Callable[[], torch.Tensor]:
        shape, strides, dtype = geometry.shape, geometry.strides, dtype_of(geometry)
        make: Callable[[], torch.Tensor] = functools.partial(
            compat.empty_strided, shape, strides, dtype
        )
        if self.place != compat.CPU:
            make = functools.partial(
                torch.empty_strided, shape, strides, dtype=dtype, device=self.place
            )
        elif math.prod(shape) * dtype.itemsize >= arena.ALWAYS_FRESH_BYTES:
            make = functools.partial(_on_huge_pages, make)
        return (lambda: with_bits(make(), geometry.math_bits)) if any(geometry.math_bits) else make

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """An axis of `target` may be expanded, if `source` has one value along it."""
        distinct = tuple(slice(None if step else 1) for step in target.stride())
        with torch.inference_mode(target.is_inference()):
            written = target.detach()[distinct]
            if may_overlap_itself(written.shape, written.stride()):
                raise InputError(
                    f"expected a tensor with the strides {target.stride()}, not {source.stride()}"
                )
            written.copy_(source.detach()[distinct])

    def view(self, base: torch.Tensor, geometry: Geometry) -> torch.Tensor:
        return strided_view(base, dtype_of(geometry), *geometry[2:])

    def adopt(self, memory: torch.Tensor, geometry: Geometry) -> torch.Tensor:
        is_ready = (memory.shape, memory.stride()) == geometry[2:4] and not any(geometry.math_bits)
        return (memory if is_ready else self.view(memory, geometry)).detach()

    def profiled(self, function: Callable[..., T]) -> Callable[..., T]:
        shown = compat.is_profiling()
        return torch.profiler.record_function("rushlight")(function) if shown else function


class GpuAdapter(TorchAdapter):
    """For code on a device that holds PyTorch's tensors, which serve as their own addresses."""

    address = staticmethod(lambda tensor: tensor)

    device: InterpretedGpu

    def __init__(self, device: InterpretedGpu) -> None:
        self.device, self.place = device, device.place

    def seed(self) -> Any:
        """From the device's generator, which also serves within a CUDA graph."""
        return torch.empty((), dtype=torch.int64, device=self.place).random_()

    def accept(self, name: str, x: Any) -> tuple[Any, Array] | None:
        return (x, outline_of(name, x, self.place)) if isinstance(x, torch.Tensor) else None

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.device.to_host(tensor)

    def uploaded(self, x: torch.Tensor, length: int) -> torch.Tensor:
        """A copy of a CPU tensor's bytes, made with no wait. CUDA takes pageable ones before it
        returns. A number goes as a kernel's argument, which a CUDA graph can hold."""
        if x.numel() == 1 and not (x.is_complex() or x.is_neg()):
            return torch.full((), x.item(), dtype=x.dtype, device=self.place)
        raw = self.device.view(x, DType.u8, [length], [1], 0)
        return (raw.clone() if x.is_pinned() else raw).to(self.place, non_blocking=True, copy=True)


def _on_huge_pages(make: Callable[[], torch.Tensor]) -> torch.Tensor:
    tensor = make()
    system.ask_for_huge_pages(tensor.data_ptr(), tensor.untyped_storage().nbytes())
    return tensor
