"""The tensors on the `"lazy"` device. They have sizes and strides, and their data comes later."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import for_lazy
from rushlight.frontend.torch.lazy.runner import RUNNER
from rushlight.frontend.torch.lazy.tape import Owner, Place

LAZY = torch.device("lazy", 0)
OWN_ATTRIBUTES = frozenset(("_place", "_owner", for_lazy.PARAMETER_MARK))


class LazyTensor(torch.Tensor):
    """Its `__torch_dispatch__` is set when the device is registered."""

    _place: Place
    _owner: Owner

    __torch_function__ = for_lazy.NO_TORCH_FUNCTION

    @property
    def data(self) -> torch.Tensor:
        return for_lazy.DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        if isinstance(new, LazyTensor):  # Otherwise PyTorch takes them for different types.
            compat.set_math_bits(self, *new._place.meta.math_bits)
        for_lazy.DATA.__set__(self, new)
        assert isinstance(new, LazyTensor)  # PyTorch has refused anything else.
        self._place, self._owner = new._place, new._owner
        self._place.cell.is_weight |= _is_parameter(self)

    def add_(self, *operands: Any, **settings: Any) -> torch.Tensor:
        return _scaling(torch.Tensor.add_, "alpha", self, [*operands], settings)

    def addcmul_(self, *operands: Any, **settings: Any) -> torch.Tensor:
        return _scaling(torch.Tensor.addcmul_, "value", self, [*operands], settings)

    def addcdiv_(self, *operands: Any, **settings: Any) -> torch.Tensor:
        return _scaling(torch.Tensor.addcdiv_, "value", self, [*operands], settings)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        value, suffixes = fetch(self, "printing"), [f"device='{self.device}'"]
        if self.grad_fn is not None:
            suffixes.append(f"grad_fn=<{self.grad_fn.name().rpartition('::')[2]}>")
        elif self.requires_grad:
            suffixes.append("requires_grad=True")
        heading = "Parameter containing:\n" * isinstance(self, torch.nn.Parameter)
        return f"{heading}{repr(value)[:-1]}, {', '.join(suffixes)})"

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec) if self.dim() else format(self.detach().item(), spec)

    def untyped_storage(self) -> Any:
        """That of the tensor's memory as of now, by which safetensors tells tied weights."""
        return read(self, "untyped_storage").untyped_storage()

    def tolist(self) -> Any:
        return fetch(self, "tolist").tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        """A read-only copy, since a write to it would not reach the tensor."""
        value = fetch(self, "numpy").clone().requires_grad_(self.requires_grad)
        array = value.numpy(force=force)
        array.flags.writeable = False
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A lazy tensor is pickled as a tensor on the CPU, which loads without Rushlight."""
        value = fetch(self, "saving")
        if isinstance(self, torch.nn.Parameter):
            value = torch.nn.Parameter(value, self.requires_grad)
        vars(value).update(users_attributes(self))
        return value.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __copy__(self) -> torch.Tensor:
        twin = self.detach().requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("only tensors that are leaves of the autograd graph can be copied")
        root = self._place.root
        if root not in memo:  # The copies of two views share memory too.
            memo[root] = wrap(root, self._owner).clone()
        twin: torch.Tensor = wrap(self._place.within(memo[root]._place), memo[root]._owner)
        twin = twin.resolve_conj().resolve_neg()  # As eager does.
        memo[id(self)] = twin.requires_grad_(self.requires_grad)
        others = {name: x for name, x in vars(self).items() if name not in vars(twin)}
        vars(twin).update(copy.deepcopy(others, memo))
        memo[root]._place.cell.is_weight = self._place.cell.is_weight
        if not isinstance(self, torch.nn.Parameter):
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin


def _scaling(
    method: Callable[..., torch.Tensor],
    name: str,
    x: LazyTensor,
    operands: list[Any],
    settings: Any,
) -> torch.Tensor:
    """Optimisers pass a learning rate that is a tensor where a number is due, and PyTorch would
    read it. Scaling the operand instead leaves it an input of the step."""
    scale = settings.get(name)
    if type(scale) is LazyTensor and operands and not (scale.dim() or scale.requires_grad):
        first = operands[0]
        if isinstance(first, torch.Tensor) and first.dtype == x.dtype and x.is_floating_point():
            operands[0] = first.to(torch.promote_types(x.dtype, torch.float32)) * settings.pop(name)
    return method(x, *operands, **settings)


def _is_parameter(tensor: LazyTensor) -> bool:
    return bool(vars(tensor).get(for_lazy.PARAMETER_MARK))


def _mark_parameter(tensor: LazyTensor, value: bool) -> None:
    vars(tensor)[for_lazy.PARAMETER_MARK] = tensor._place.cell.is_weight = value


setattr(LazyTensor, for_lazy.PARAMETER_MARK, property(_is_parameter, _mark_parameter))


def users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: x for name, x in vars(tensor).items() if name not in OWN_ATTRIBUTES}


def wrap(place: Place, owner: Owner) -> LazyTensor:
    meta, offset = place.layout.meta, place.offset or None  # PyTorch parses None faster than 0.
    tensor: LazyTensor = for_lazy.make_wrapper(
        LazyTensor, meta.shape, meta.strides, offset, None, meta.dtype, torch.strided, LAZY
    )
    if place.layout.has_bits:
        compat.set_math_bits(tensor, *meta.math_bits)
    tensor._place, tensor._owner = place, owner
    return tensor


def read(tensor: LazyTensor, why: str, writes: bool = False) -> torch.Tensor:
    """The tensor's own memory, up to date."""
    with RUNNER.lock:
        return RUNNER.read(tensor._place, why, writes)


def fetch(tensor: LazyTensor, why: str) -> torch.Tensor:
    """The tensor's values on the CPU. It waits for a GPU, and raises what has gone wrong there."""
    value = read(tensor, why)
    with for_lazy.plain_dispatch():
        return RUNNER.adapter.to_host(value)
