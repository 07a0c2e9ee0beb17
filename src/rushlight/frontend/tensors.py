"""Between PyTorch's dtypes and tensors, and ours and NumPy's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from rushlight.frontend import compat
from rushlight.ir.types import Array, DType
from rushlight.runtime import arena

T = TypeVar("T")
DTYPES = {
    torch.bool: DType.bool,
    torch.int8: DType.i8,
    torch.int16: DType.i16,
    torch.int32: DType.i32,
    torch.int64: DType.i64,
    torch.uint8: DType.u8,
    torch.uint16: DType.u16,
    torch.uint32: DType.u32,
    torch.uint64: DType.u64,
    torch.float16: DType.f16,
    torch.bfloat16: DType.bf16,
    torch.float32: DType.f32,
    torch.float64: DType.f64,
}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
DTYPES |= {torch.complex64: DType.f32, torch.complex128: DType.f64}


def to_array(tensor: torch.Tensor) -> Array:
    """Shares the tensor's memory. A complex one gets a last axis for its two parts."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(DType.bf16.numpy)
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> torch.Tensor:
    """Shares the array's memory where PyTorch can."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype == DType.bf16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def strided_view(
    base: torch.Tensor,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
) -> torch.Tensor:
    """`offset` counts from the start of `base`."""
    offset += int(base.storage_offset()) * base.itemsize // dtype.itemsize
    if base.dtype != dtype:
        return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, shape, strides)
    return base.detach().as_strided(shape, strides, offset)


def copies(tree: Any) -> Any:
    return compat.pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), tree)


def profiled(run: Callable[..., T]) -> Callable[..., T]:
    """The function; or, while `torch.profiler` is on, one that shows up in it."""
    return torch.profiler.record_function("rushlight")(run) if compat.is_profiling() else run


def draw_seed(generator: torch.Generator | None = None) -> int:
    """From PyTorch's own generator, so that `torch.manual_seed` governs it."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def allocator(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device = compat.CPU,
) -> Callable[[], torch.Tensor]:
    """Makes tensors for compiled code to fill."""

    def large() -> torch.Tensor:
        tensor = compat.empty_strided(shape, strides, dtype)
        arena.ask_for_huge_pages(tensor.data_ptr(), tensor.untyped_storage().nbytes())
        return tensor

    if device != compat.CPU:
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if math.prod(shape) * dtype.itemsize >= arena.ALWAYS_FRESH_BYTES:
        return large
    return functools.partial(compat.empty_strided, shape, strides, dtype)
