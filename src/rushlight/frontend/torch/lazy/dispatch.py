"""Registers the `"lazy"` device with PyTorch, and handles the calls that are not just recorded."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rushlight.errors import InputError, UnsupportedError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import OpOverload, for_lazy
from rushlight.frontend.torch.lazy import autocast, recording
from rushlight.frontend.torch.lazy.runner import RUNNER
from rushlight.frontend.torch.lazy.tensor import LAZY, LazyTensor, fetch, read
from rushlight.frontend.torch.rules import RULES
from rushlight.frontend.torch.trace.calls import in_schema_order, leaves, map_leaves, written_by
from rushlight.frontend.torch.trace.canonicalise import canonicalise, pure_twin
from rushlight.frontend.torch.trace.capture import users_line
from rushlight.frontend.torch.trace.optimisers import OPTIMISER_FORMS
from rushlight.ir import SourceLocation
from rushlight.ir.unsupported import Unsupported
from rushlight.runtime.borrowing import has_memory, math_bits

aten = compat.aten
Handler = Callable[[OpOverload, Any, Any], Any]
_HANDLERS: dict[int, tuple[Handler, OpOverload]] = {}
"""By the op's identity, since an op hashes slowly. Holding the op keeps that unique."""


def _dispatch(_cls: type, op: OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """`LazyTensor.__torch_dispatch__`."""
    try:
        handler, _ = _HANDLERS[id(op)]
    except KeyError:
        handler, _ = _HANDLERS[id(op)] = _with_autocast(op, _handler(op)), op
    if kwargs and (device := kwargs.get("device")) and device.type == "lazy" and device.index:
        raise InputError(f"there is one lazy device, lazy:0, and no {device}")
    with RUNNER.lock:
        return handler(op, args, kwargs or {})


def _with_autocast(op: OpOverload, handler: Handler) -> Handler:
    """In inference mode, a call passes no kernel that would cast its operands before this."""
    if op not in for_lazy.autocast_ops():
        return handler

    def handle(op: OpOverload, args: Any, kwargs: Any) -> Any:
        if torch.is_inference_mode_enabled():
            with torch.overrides.enable_reentrant_dispatch():  # It restores the caller's settings.
                if autocast.is_on():
                    return autocast.casting(op, op)(*args, **kwargs)
        return handler(op, args, kwargs)

    return handle


def _handler(op: OpOverload) -> Handler:
    if op in _SPECIAL:
        function = _SPECIAL[op]
        return lambda _, args, kwargs: function(*args, **kwargs)
    if compat.is_composite(op) and op not in RULES:  # Such ops come whole in inference mode.
        return _composite
    name = op.overloadpacket.__name__
    if op.namespace != "aten":
        return _custom
    if name.startswith("_foreach_"):
        return _composite
    if name in _FUSED_OPTIMISERS:
        return _fused_optimiser
    if name.startswith("_pack_padded_sequence"):
        return compat.call_composite
    if name.removeprefix("new_") in _EMPTY and not _has_outs(op):
        return _empty
    if op.overloadpacket in _SEVERAL_VIEWS and not _has_outs(op):
        return lambda _, args, kwargs: canonicalise(op, in_schema_order(op, args, kwargs), False)
    if torch.Tag.inplace_view in op.tags:
        return _view_in_place
    return _with_outs if _has_outs(op) else ordinary


def _composite(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run a composite op, whose version counters PyTorch leaves to the ops that it calls."""
    with for_lazy.counting_writes():
        return compat.call_composite(op, args, kwargs)


def _fused_optimiser(op: OpOverload, args: Any, kwargs: Any) -> None:
    """Adam's step is recorded op by op, so that its learning rate may vary."""
    if op not in OPTIMISER_FORMS:
        raise UnsupportedError(
            "the lazy device has no such fused optimiser: leave out fused=True, since all of a"
            " step is fused anyway"
        )
    with for_lazy.counting_writes():
        OPTIMISER_FORMS[op](*in_schema_order(op, args, kwargs))


def _custom(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Record a custom op, and bump the version counters that its kernel's ops would in eager."""
    result = (_with_outs if _has_outs(op) else ordinary)(op, args, kwargs)
    torch.autograd.graph.increment_version(written_by(op, in_schema_order(op, args, kwargs)))
    return result


def ordinary(op: OpOverload, args: Any, kwargs: Any) -> Any:
    if kwargs and (kwargs.get("device") or LAZY).type != "lazy":  # As `zeros_like` may be given.
        return op(*map(_stand_in, args), **kwargs)
    plan, tensors, floats = recording.plan_for(op, args, kwargs)
    if plan.obstacle is None:
        return recording.record(plan, tensors, floats, args, kwargs)
    RUNNER.report([Unsupported(f"{op} ({plan.obstacle})", SourceLocation(*users_line()))])
    return _in_pytorch(op, args, kwargs)


def _in_pytorch(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """The fallback: run an op at once in eager, on the tensors' own memory."""
    RUNNER.run(str(op))
    lent: list[tuple[torch.Tensor, LazyTensor]] = []

    def real(x: Any) -> Any:
        if isinstance(x, LazyTensor):
            lent.append((read(x, str(op), writes=True), x))
            return lent[-1][0]
        return RUNNER.place if isinstance(x, torch.device) else x

    def lazy(result: Any) -> Any:
        if not isinstance(result, torch.Tensor):
            return result
        if result.layout is not torch.strided or result.is_nested or result.is_quantized:
            raise UnsupportedError(f"the lazy device holds only dense tensors, unlike {op}'s")
        for given, x in lent:
            if given is result and given.shape == x.shape:
                return x
            if given is result:
                return _become(x, recording.adopt(result.clone()))
            if compat.share_storage(given, result) and given.dtype == result.dtype:
                start = result.storage_offset() - given.storage_offset() + x.storage_offset()
                view = recording.as_strided(x, result.shape, result.stride(), int(start))
                return recording.with_bits(view, math_bits(result))
        return recording.adopt(result.detach().resolve_conj().resolve_neg().clone())

    args, kwargs = map_leaves(real, (args, kwargs))
    with for_lazy.plain_dispatch():
        results = op(*args, **kwargs)
    return map_leaves(lazy, results)


@functools.cache
def _factory_behind(op: OpOverload) -> OpOverload | None:
    """The factory that an `out=` overload stands for: `arange.start_step` for `start_out`."""

    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        parameters = (x for x in compat.schema(overload).arguments if not x.is_out)
        return [(x.name, str(x.type)) for x in parameters if x.name not in _OPTIONS]

    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((x for x in overloads if _is_factory(x) and inputs(x) == inputs(op)), None)


def _has_outs(op: OpOverload) -> bool:
    return any(parameter.is_out for parameter in compat.schema(op).arguments)


def _with_outs(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Handle an `out=` call, which resizes the tensors that it is given."""
    if factory := _factory_behind(op):
        out, settings = kwargs["out"], {name: x for name, x in kwargs.items() if name != "out"}
        result = factory(*args, **settings, dtype=out.dtype, device=out.device)
        return _copy(_resize(out, result.shape), result)
    if recording.plan_for(op, args, kwargs)[0].obstacle and (twin := pure_twin(op)):
        names = [x.name for x in compat.schema(op).arguments if x.is_out]
        outs = [*leaves([kwargs[name] for name in names])]
        results = twin(*args, **{name: x for name, x in kwargs.items() if name not in names})
        for out, result in zip(outs, leaves(results), strict=True):
            if out.shape != result.shape and isinstance(out, LazyTensor):
                _resize(out, result.shape)
        if all(x.dtype == y.dtype for x, y in zip(outs, leaves(results), strict=True)):
            copies = [_copy(*pair) for pair in zip(outs, leaves(results), strict=True)]
            return None if not compat.schema(op).returns else copies if names[1:] else copies[0]
    return ordinary(op, args, kwargs)


def _stand_in(x: Any) -> Any:
    if not isinstance(x, LazyTensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _empty(op: OpOverload, args: Any, kwargs: Any) -> torch.Tensor:
    """Allocate at once, with the strides that PyTorch picks. Untouched pages cost nothing."""
    device = kwargs.get("device") or LAZY
    with for_lazy.plain_dispatch():
        on = {"device": RUNNER.place if device.type == "lazy" else device}
        data: torch.Tensor = op(*map(_stand_in, args), **kwargs | on)
    return recording.adopt(data) if device.type == "lazy" else data


def _become(x: LazyTensor, other: torch.Tensor) -> LazyTensor:
    assert isinstance(other, LazyTensor)
    with torch.inference_mode(x.is_inference()):
        x.data = recording.sharing(x, other._place)
    x._owner = other._owner
    return x


def _view_in_place(op: OpOverload, args: Any, kwargs: Any) -> LazyTensor:
    twin = pure_twin(op)
    if twin is None or not twin.is_view:
        raise UnsupportedError(f"the lazy device cannot do {op}: its tensors have no storage")
    return _become(args[0], _dispatch(LazyTensor, twin, (), args, kwargs))


def _resize(x: LazyTensor, shape: Sequence[int], memory_format: Any = None) -> LazyTensor:
    if tuple(shape) == x.shape and memory_format is None:
        return x
    root, layout = x._place.root.meta, {"memory_format": memory_format}
    new = _empty(aten.empty.memory_format, (shape,), {"dtype": x.dtype, **layout})
    assert isinstance(new, LazyTensor)
    room = math.prod(root.shape) * root.dtype.itemsize // x.itemsize - x._place.offset
    if new.numel() <= room:
        return _become(x, recording.as_strided(x, shape, new.stride()))
    if room > 0:
        _copy(recording.as_strided(new, [room], [1]), recording.as_strided(x, [room], [1]))
    return _become(x, new)


def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    for x in (target, source):  # PyTorch's own copy does not look.
        if isinstance(x, torch.Tensor) and x.is_cpu and compat.is_strided(x):
            has_memory("a tensor", x)
    if not isinstance(target, LazyTensor):
        return target.copy_((fetch if target.is_cpu else read)(source, "a copy to the CPU"))
    if isinstance(source, torch.Tensor) and not isinstance(source, LazyTensor):
        cell = target._place.cell
        RUNNER.uploading(source.nbytes)
        if RUNNER.number not in (cell.read_in, cell.written_in) and not cell.buffer:
            with for_lazy.plain_dispatch():
                read(target, "").copy_(source)
            return target
        source = source.to(RUNNER.place)
    ordinary(aten.copy_.default, (target, source), {})
    return target


def _to(x: torch.Tensor, **settings: Any) -> Any:
    device = settings.get("device") or x.device
    if isinstance(x, LazyTensor) and device.type == "lazy":
        return ordinary(aten._to_copy.default, (x,), settings)
    get = fetch if device.type == "cpu" else read
    source = get(x, "a copy to the CPU") if isinstance(x, LazyTensor) else x
    return aten._to_copy.default(source, **settings)


def _equal(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.shape == y.shape and bool(torch.eq(x, y).all())


def _attention(*args: Any, **kwargs: Any) -> Any:
    """Pick the CPU's flash attention, since PyTorch decomposes attention on an unknown device."""
    op = aten.scaled_dot_product_attention.default
    query, key, value, mask, dropout, causal, scale, grouped = in_schema_order(op, args, kwargs)
    operands = query, key, value
    fused = (
        all(x.dim() == 4 and x.numel() and x.dtype == query.dtype for x in operands)
        and query.is_floating_point()
        and key.shape == value.shape
        and (key.shape[0], key.shape[3]) == (query.shape[0], query.shape[3])
        and (query.shape[1] % key.shape[1] == 0 if grouped else query.shape[1] == key.shape[1])
        and not dropout
    )
    if mask is not None:
        usable = mask.dtype in (torch.bool, query.dtype) and mask.dim() in (2, 4)
        fused = fused and usable and not (causal or mask.requires_grad)
    if not fused:
        return compat.call_composite(op, args, kwargs)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0, query.new_full((), -math.inf))
    flash = aten._scaled_dot_product_flash_attention_for_cpu.default
    return flash(*operands, 0.0, causal, attn_mask=mask, scale=scale)[0]


_FUSED_OPTIMISERS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
_OPTIONS = ("dtype", "layout", "device", "pin_memory")
_EMPTY = ("empty", "empty_like", "empty_strided", "empty_permuted")
_SPLITS = (aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)
_SEVERAL_VIEWS = (*_SPLITS, aten.unbind)
_SPECIAL: dict[OpOverload, Callable[..., Any]] = {
    aten.detach.default: lambda x: recording.sharing(x, x._place),
    aten.alias.default: lambda x: recording.sharing(x, x._place),
    aten.lift_fresh.default: lambda x: x,
    aten.as_strided.default: recording.as_strided,
    aten.copy_.default: _copy,
    aten._copy_from.default: lambda source, target, *_: _copy(target, source),
    aten._to_copy.default: _to,
    aten._local_scalar_dense.default: lambda x: fetch(x, "item").item(),
    aten.equal.default: _equal,
    aten.allclose.default: lambda *args: bool(torch.isclose(*args).all()),
    aten.resize_.default: _resize,
    aten.resize_as_.default: lambda x, like, **layout: _resize(x, like.shape, **layout),
    aten.set_.source_Tensor: lambda x, source: _become(
        x, recording.with_bits(source, math_bits(x))
    ),
    aten.is_pinned.default: lambda *_: False,
    aten._efficientzerotensor.default: aten.zeros.default,
}


def _is_factory(op: OpOverload) -> bool:
    parameters = compat.schema(op).arguments
    takes_tensors = any("Tensor" in str(x.type) for x in parameters)
    return not takes_tensors and any(x.name == "device" for x in parameters)


def _refuse_storage(_storage: Any, location: str) -> None:
    if location.startswith("lazy"):
        raise UnsupportedError('load onto the CPU, and then use .to("lazy") or load_state_dict')


def register() -> list[torch.library.Library]:
    """Register the device's kernels. The device works for as long as the libraries live."""

    def kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        return _dispatch(LazyTensor, op, (), args, kwargs)

    LazyTensor.__torch_dispatch__ = classmethod(_dispatch)  # type: ignore[assignment]
    # Checkpointing looks for a device's own generators in such a module. This one has none.
    vars(torch).setdefault("lazy", types.ModuleType("torch.lazy"))
    torch.serialization.register_package(29, lambda _: None, _refuse_storage)
    others, ops = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(kernel, "Lazy")
    factories = {*filter(_is_factory, RULES), aten.empty.memory_format, aten.empty_strided.default}
    factories |= {aten.kaiser_window.beta, aten.range.step}  # PyTorch's own need the CPU.
    for op in (*factories, aten._copy_from.default):
        if not compat.is_composite(op):
            ops.impl(op, functools.partial(kernel, op), "Lazy")
    attention = aten.scaled_dot_product_attention.default
    ops.impl(attention, autocast.casting(attention, _attention), "AutogradLazy")
    return [others, ops]
