"""Importing this makes PyTorch's `"lazy"` device work: ops on it are recorded, and compiled and run
at `mark_step()` or when a value is read."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rushlight.support.collector import uncollected

with uncollected():
    from rushlight.frontend.torch import compat
    from rushlight.frontend.torch.compat import for_lazy
    from rushlight.frontend.torch.lazy import autocast, dispatch, linear, modules
    from rushlight.frontend.torch.lazy.runner import RUNNER

if TYPE_CHECKING:
    from rushlight.program.program import Program

__all__ = ["configure", "mark_step", "metrics", "op_by_op", "pending"]

with compat.needed_by(__name__):
    _libraries = *dispatch.register(), linear.register()
    autocast.allow()
    for_lazy.allow_in_optimisers("lazy")
for_lazy.around_conversions(modules.keeping_parameters)


def mark_step() -> None:
    """Compute every lazy tensor that is still in use."""
    with RUNNER.lock:
        RUNNER.mark_step()


def metrics() -> dict[str, Any]:
    """Counts so far: `compilations`, `cache_hits`, `early_runs` by cause, `fallbacks` by op."""
    with RUNNER.lock:
        counts = (
            (x.name, getattr(RUNNER.metrics, x.name)) for x in dataclasses.fields(RUNNER.metrics)
        )
        return {name: dict(x) if isinstance(x, dict) else x for name, x in counts}


def configure(
    *, target: str | None = None, fallback: str | None = None, device: Any = None
) -> None:
    """Set these options of `torch.compile`'s for the steps that run from now on.

    With the device "cuda", the steps run on a GPU, and the tensors' data stays there.
    """
    given = {"target": target, "fallback": fallback}
    with RUNNER.lock:
        RUNNER.configure(device, **{name: x for name, x in given.items() if x is not None})


@contextlib.contextmanager
def op_by_op() -> Iterator[None]:
    """Compile and run each op of this thread at once, so that an error is raised at its line."""
    with RUNNER.lock:
        RUNNER.run("op_by_op")
    before, RUNNER.thread.op_by_op = RUNNER.thread.op_by_op, True
    try:
        yield
    finally:
        RUNNER.thread.op_by_op = before


def pending(
    *outputs: Any,
    arguments: Mapping[str, Any] | None = None,
    model: Any = None,
    optimizer: Any = None,
) -> "Program":
    """The recorded work that makes these tensors, which stays recorded.

    The program takes `arguments`, which are lazy tensors by name. The other tensors that the work
    starts from are its weights, with the names that they have in `model` and `optimizer`. If any
    of the three is given, the tensors that the work writes to are the program's state.
    """
    from rushlight.frontend.torch.lazy.exporting import pending_program

    results = outputs[0] if len(outputs) == 1 else outputs
    return pending_program(results, arguments, model, optimizer)


def __dir__() -> list[str]:
    return __all__
