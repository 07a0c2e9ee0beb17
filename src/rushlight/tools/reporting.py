"""What all subcommands share: their reports, notes, progress, errors and exit codes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import click

from rushlight.errors import InputError, InternalError, RushlightError, UnsupportedError
from rushlight.support.signals import let_through

Report = tuple[dict[str, Any], str]
"""What a command has to say, for a program and for a person."""
_FAILED, _UNSUPPORTED, _BUG = 1, 3, 4
_EXIT_CODES: list[tuple[Any, int]] = [
    (InternalError, _BUG),
    (UnsupportedError, _UNSUPPORTED),
    (RushlightError | IndexError | RuntimeError | ArithmeticError | MemoryError, _FAILED),
    (Exception, _BUG),
]
_JSON = click.option(
    "--json", "as_json", is_flag=True, help="Print the result, or the error, as JSON."
)
_TRUST = {
    "model": "Loading a .pt2 file unpickles it, which can run any code: use only one you trust.",
    "executable": "A compiled file holds native code: use only one you trust.",
}
"""The end of the help of each command that has such an argument."""


def reporting(function: Callable[..., Report]) -> click.Command:
    """Makes a subcommand, which prints its report or one message that names what went wrong."""

    @_JSON
    @functools.wraps(function)
    def run(as_json: bool, imports: tuple[str, ...] = (), **arguments: Any) -> None:
        try:
            try:
                with _warnings_as_notes():
                    _import(imports)
                    data, text = function(**arguments)
            except ModuleNotFoundError as error:
                raise UnsupportedError(f"this needs {error.name}, which is not installed") from None
        except click.ClickException:
            raise
        except Exception as error:
            problem = {"error": type(error).__name__, "message": str(error)}
            click.echo(json.dumps(problem) if as_json else f"rushlight: {error}", err=not as_json)
            sys.exit(next(code for kind, code in _EXIT_CODES if isinstance(error, kind)))
        if data or text:
            click.echo(json.dumps(data) if as_json else text)
        if data.get("failed"):
            sys.exit(_FAILED)

    trust = next((text for name, text in _TRUST.items() if name in function.__annotations__), None)
    return click.command(function.__name__.removeprefix("_"), epilog=trust)(run)


@contextlib.contextmanager
def _warnings_as_notes() -> Iterator[None]:
    """Shows each of Rushlight's own warnings on standard error, without Python's source line."""
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *place: Any) -> None:
        if category.__module__.startswith("rushlight."):
            click.echo(f"rushlight: note: {message}", err=True)
        else:
            usual(message, category, *place)

    warnings.showwarning = show  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = usual


def _import(modules: tuple[str, ...]) -> None:
    sys.path += ["."] * bool(modules)
    for name in modules:
        try:
            importlib.import_module(name)
        except SystemExit as error:
            raise InputError(
                f"cannot import {name}: it exits, with {error.code!r}. Put what it does as a script"
                ' under `if __name__ == "__main__":`'
            ) from None
        except Exception as error:
            let_through(error)
            raise InputError(f"cannot import {name}: {error}") from None


@contextlib.contextmanager
def progress(work: str) -> Iterator[None]:
    start, shown = time.perf_counter(), sys.stderr.isatty()
    click.echo(f"{work}... " * shown, nl=False, err=True)
    try:
        yield
    finally:
        click.echo(f"{time.perf_counter() - start:.1f} s" * shown, nl=shown, err=True)
