"""`torch.autocast("lazy")`, which casts as the CPU's autocast does.

PyTorch keeps no such setting for this device, so it borrows that of a device that is never there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import OpOverload, for_lazy
from rushlight.frontend.torch.trace.calls import leaves, map_leaves

aten = compat.aten

_BORROWED = "ipu"
_NARROW = """conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    _convolution mm bmm addmm addbmm baddbmm matmul linear linalg_vecdot prelu _addmm_activation
    scaled_dot_product_attention _native_multi_head_attention mkldnn_rnn_layer"""
_WIDEST = ("cat", "stack", "index_copy")
is_on = functools.partial(torch.is_autocast_enabled, _BORROWED)
_libraries: list[torch.library.Library] = []


def casting(op: OpOverload, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, but under autocast it gets the op's tensors in the dtype that the CPU's would."""
    if op not in for_lazy.autocast_ops():
        return kernel
    name = op.overloadpacket.__name__
    is_narrow = name in _NARROW.split()

    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_on():
            return kernel(*args, **kwargs)
        dtype = torch.get_autocast_dtype(_BORROWED) if is_narrow else torch.float32

        def cast(x: Any) -> Any:
            is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
            return x.to(dtype) if is_float and x.dtype is not torch.float64 else x

        if name not in _WIDEST or torch.float32 in (
            getattr(x, "dtype", None) for x in leaves(args)
        ):
            args, kwargs = map_leaves(cast, (args, kwargs))
        with torch.autocast(_BORROWED, enabled=False):
            return kernel(*args, **kwargs)

    return call


def _prepare() -> None:
    """Each op's cast goes before its gradient is recorded. Until it is needed, it costs nothing."""
    if not is_on():
        torch.set_autocast_dtype(_BORROWED, torch.bfloat16)  # The default, as on the CPU.
    if not _libraries:
        _libraries.append(torch.library.Library("aten", "IMPL"))
        have_their_own = {aten.linear.default, aten.scaled_dot_product_attention.default}
        for op in for_lazy.autocast_ops() - have_their_own:
            _libraries[0].impl(op, casting(op, for_lazy.with_autograd(op)), "AutogradLazy")


def allow() -> None:
    for_lazy.alias_autocast_device("lazy", _BORROWED, _prepare)
