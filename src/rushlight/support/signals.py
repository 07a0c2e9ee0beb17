"""Defers Python's signal handlers, which may raise an exception between any two bytecodes."""

import _signal  # `signal` makes an enum of every result, at twenty times the cost.
import contextlib
import inspect
import itertools
import signal
import threading
import traceback
from collections.abc import Iterator
from typing import Any

_SIGNALS = tuple(int(x) for x in signal.Signals if x in signal.valid_signals())
"""`Signals` also lists Windows' console events, which can have no handler."""


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Hold signal handlers back until the block ends. Yields a list of the signals that arrive."""
    arrived: list[int] = []
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: x for number in numbers if callable(x := _signal.getsignal(number))}
    try:
        for number in handlers:
            _signal.signal(number, lambda signalled, _: arrived.append(signalled))
        yield arrived
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        with contextlib.ExitStack() as stack:  # Each runs, even if an earlier one raises.
            for number in reversed(arrived):
                stack.callback(_handle, handlers[number], number)


def _handle(handler: Any, number: int) -> None:
    handler(number, inspect.currentframe())


def let_through(error: BaseException) -> None:
    """Re-raise a `MemoryError` or a signal handler's exception, which a catch must not explain."""
    if isinstance(error, MemoryError) or raised_by_handler(error):
        raise error


def raised_by_handler(error: BaseException) -> bool:
    """Whether a signal handler raised the error, which must then pass through what it interrupted.

    A handler may have uninstalled itself, so it is known by its argument: the frame that called it.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(
        argument is caller
        for caller, frame in itertools.pairwise(frames)
        for local in frame.f_locals.values()
        for argument in (local if type(local) is tuple else (local,))
    )
