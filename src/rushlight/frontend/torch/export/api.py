"""`rushlight.export`: from a module, a function or an exported program to a `Program`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from rushlight.errors import InputError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.export.reader import take_snapshot
from rushlight.frontend.torch.export.shortcut import directly
from rushlight.frontend.torch.export.sources import exported, is_exported
from rushlight.frontend.torch.export.training import warn_if_training
from rushlight.frontend.torch.trace.calls import written_positions
from rushlight.frontend.torch.trace.canonicalise import is_never_whole, pure_twin
from rushlight.program.program import Program
from rushlight.support.dump import Dump


def export(
    source: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    keep: Iterable[Any] = (),
) -> Program:
    kept = kept_ops(keep)
    dump = Dump()
    # A dump shows PyTorch's own graph too.
    if not dump.is_wanted and (found := directly(source, args, kwargs or {}, dynamic_shapes, kept)):
        return Program(found)
    traced = exported(source, args, kwargs, dynamic_shapes)
    warn_if_training(source, traced.program, stacklevel=4)  # The caller of `rushlight.export`.
    program = Program(take_snapshot(traced, kept, dump))
    if (args or kwargs) and is_exported(source):
        program.specialize(*args, **kwargs or {})  # They change nothing, so they had better fit.
    return program


def kept_ops(names: Iterable[Any]) -> set[compat.OpOverload]:
    """The ops that `keep` names. A name without an overload stands for all its overloads."""
    found = set()
    single = isinstance(names, str | compat.OpOverload | compat.OpOverloadPacket)
    for name in [names] if single else names or ():
        op: Any = torch.ops
        path = str(name).replace("::", ".").removeprefix("torch.").removeprefix("ops.")
        for part in path.split("."):
            op = getattr(op, part, None)
        if isinstance(op, compat.OpOverloadPacket):
            overloads = [getattr(op, overload) for overload in op.overloads()]
        elif isinstance(op, compat.OpOverload):
            overloads = [op]
        else:
            raise InputError(f"cannot keep {name!r}: there is no such op; one is 'aten.gelu'")
        # Tracing turns an in-place op into its functional twin, and then `copy_`.
        if all(map(written_positions, overloads)) and compat.aten.copy_.default not in overloads:
            found |= {*filter(pure_twin, overloads)}  # So that none is decomposed before that.
            overloads = [pure_twin(overload) or overload for overload in overloads]
        if all(map(is_never_whole, overloads)):
            problem = "it writes in place and has no functional form, or makes several views"
            raise InputError(f"cannot keep {name!r}: {problem}")
        found |= {overload for overload in overloads if not is_never_whole(overload)}
    return found
