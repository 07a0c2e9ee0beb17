"""The `rushlight` command. Only those that read a .pt2 file import PyTorch."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

import rushlight
from rushlight.errors import InputError, InternalError, RushlightError, UnsupportedError

Report = tuple[dict[str, Any], str]
"""What a command has to say, for a program and for a person."""
_FILE = click.Path(path_type=Path)
_FAILED, _UNSUPPORTED, _BUG = 1, 3, 4
_EXIT_CODES: list[tuple[Any, int]] = [
    (InternalError, _BUG),
    (UnsupportedError, _UNSUPPORTED),
    (RushlightError | IndexError | RuntimeError | ArithmeticError | MemoryError, _FAILED),
    (Exception, _BUG),
]
_MODEL = click.argument("model", type=_FILE)
_IMPORTS = click.option(
    "--import", "imports", multiple=True, help="A module that defines custom ops, or their rules."
)


@click.group()
@click.version_option(package_name="rushlight")
def main() -> None:
    """Compile, run and inspect PyTorch models."""


def _command(function: Callable[..., Report]) -> click.Command:
    """It prints its report, or one message that names what went wrong."""

    @click.option(
        "--json", "as_json", is_flag=True, help="Print the result, or the error, as JSON."
    )
    @functools.wraps(function)
    def run(as_json: bool, imports: tuple[str, ...] = (), **arguments: Any) -> None:
        try:
            try:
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
        click.echo(json.dumps(data) if as_json else text)
        if data.get("failed"):
            sys.exit(_FAILED)

    return main.command(function.__name__.removeprefix("_"))(run)


def _import(modules: tuple[str, ...]) -> None:
    sys.path += ["."] * bool(modules)
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception as error:
            raise InputError(f"cannot import {name}: {error}") from None


@contextlib.contextmanager
def _progress(work: str) -> Iterator[None]:
    start, shown = time.perf_counter(), sys.stderr.isatty()
    click.echo(f"{work}... " * shown, nl=False, err=True)
    try:
        yield
    finally:
        click.echo(f"{time.perf_counter() - start:.1f} s" * shown, nl=shown, err=True)


def _program(model: Path, keep: tuple[str, ...] = ()) -> Any:
    with _progress(f"Reading {model}"):
        return rushlight.export(model, keep=keep)


def _wrote(path: Path) -> Report:
    size = path.stat().st_size
    return {"path": str(path), "bytes": size}, f"Wrote {path} ({size:,} bytes)"


@_command
@_MODEL
@_IMPORTS
@click.option(
    "--dialect",
    "-d",
    type=click.Choice(["linalg", "stablehlo", "tosa", "torch", "graph"]),
    required=True,
)
@click.option("--output", "-o", type=_FILE, required=True)
@click.option("--inline-weights", is_flag=True, help="In the text, and not in a .safetensors file.")
@click.option("--keep", multiple=True, help="An op to keep whole, such as aten.gelu.")
def _export(
    model: Path, dialect: str, output: Path, inline_weights: bool, keep: tuple[str, ...]
) -> Report:
    """Write a .pt2 file as MLIR, or as Rushlight's Graph."""
    from rushlight.files import replacing

    program = _program(model, keep)
    with _progress(f"Writing {dialect}"):
        if dialect == "graph" or inline_weights:
            text = f"{program}\n" if dialect == "graph" else program.to_mlir(dialect)
            with replacing(output) as scratch:
                scratch.write_text(text, encoding="utf-8")
        else:
            program.save_mlir(output, dialect)
    return _wrote(output)


@_command
@_MODEL
@_IMPORTS
@click.option("--output", "-o", type=_FILE, required=True)
@click.option("--cpu", help="For an object file: a processor other than this one.")
def _compile(model: Path, output: Path, cpu: str | None) -> Report:
    """Compile a .pt2 file into one that runs without PyTorch, or into a .o and a .h file for C."""
    if cpu and output.suffix != ".o":
        raise click.UsageError("--cpu is for an output that ends in .o; any other suits every cpu")
    program = _program(model)
    with _progress("Compiling"):
        if output.suffix == ".o":
            program.save_object(output, cpu)
        else:
            program.compile(fallback="allow").save(output)  # This names what cannot be saved.
    return _wrote(output)


def _call(executable: Path, inputs: tuple[Path, ...]) -> Callable[[], Any]:
    from rushlight.tools.tensors import read_arguments

    args, kwargs = read_arguments(inputs)
    with _progress(f"Loading {executable}"):
        return functools.partial(rushlight.load(executable), *args, **kwargs)


@_command
@click.argument("executable", type=_FILE)
@click.argument("inputs", type=_FILE, nargs=-1)
@click.option("--output", "-o", type=_FILE, help="A .npz or .safetensors file for the results.")
def _run(executable: Path, inputs: tuple[Path, ...], output: Path | None) -> Report:
    """Run a compiled file, on .npy files by position, or .npz and .safetensors by name."""
    from rushlight.tools.tensors import named_results, write_results

    arrays = dict(named_results(_call(executable, inputs)()))
    if output:
        write_results(output, arrays)
    types = {name: {"dtype": x.dtype.name, "shape": list(x.shape)} for name, x in arrays.items()}
    for name, x in arrays.items() if not output else ():
        types[name]["values"] = json.loads(json.dumps(x.tolist(), default=str), parse_constant=str)
    form = "{0}: {1.dtype}{2}" if output else "{0}: {1.dtype}{2}\n{1}"
    lines = (form.format(name, x, list(x.shape)) for name, x in arrays.items())
    return {"results": types}, "\n".join(lines)


@_command
@click.argument("executable", type=_FILE)
@click.argument("inputs", type=_FILE, nargs=-1)
@click.option("--seconds", type=click.FloatRange(0), default=2.0, show_default=True)
def _bench(executable: Path, inputs: tuple[Path, ...], seconds: float) -> Report:
    """Time a compiled file's calls."""
    call, times = _call(executable, inputs), list[float]()
    call()
    with _progress("Timing"):
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or len(times) < 3:
            call()
            times.append((time.perf_counter() - start) * 1e3)
    data = {"calls": len(times), "median_ms": statistics.median(times), "least_ms": min(times)}
    return data, "{median_ms:.3f} ms a call, and {least_ms:.3f} at best, over {calls} calls".format(
        **data
    )


@_command
@_MODEL
@_IMPORTS
@click.argument("inputs", type=_FILE, nargs=-1)
@click.option("--html", type=_FILE, help="Also write a page with charts and each stage's IR.")
def _explain(model: Path, inputs: tuple[Path, ...], html: Path | None) -> Report:
    """Show a .pt2 file's kernels and where its time goes, on .npy files or its own example."""
    with _progress("Measuring"):
        args, kwargs = _tensors(inputs)
        if kwargs:
            raise InputError("explain takes its inputs by position, as .npy files")
        explanation = rushlight.explain(model, args)
    if html:
        explanation.save_html(html)
    return explanation.to_dict(), str(explanation)


def _tensors(inputs: tuple[Path, ...]) -> tuple[list[Any], dict[str, Any]]:
    from rushlight.frontend.tensors import to_tensor
    from rushlight.runtime.arrays import check_dtype
    from rushlight.tools.tensors import read_arguments

    args, kwargs = read_arguments(inputs)
    for name, x in (*((f"input {k}", x) for k, x in enumerate(args)), *kwargs.items()):
        check_dtype(name, x)
    return [*map(to_tensor, args)], {name: to_tensor(x) for name, x in kwargs.items()}


@_command
@_MODEL
@_IMPORTS
@click.argument("inputs", type=_FILE, nargs=-1)
@click.option("--target", default="cpu", show_default=True)
def _verify(model: Path, inputs: tuple[Path, ...], target: str) -> Report:
    """Find the first op of a .pt2 file that differs from eager, on files or its own example."""
    with _progress("Verifying"):
        args, kwargs = _tensors(inputs)
        verdict = rushlight.verify(model, args, target, kwargs=kwargs)
    if not verdict:
        raise InternalError(str(verdict))
    return {"checked": verdict.checked}, str(verdict)


@_command
@click.argument("file", type=click.Path(allow_dash=True))
@click.option(
    "--pass", "-p", "names", type=click.Choice(["simplify", "attention", "expand"]), multiple=True
)
def _opt(file: str, names: tuple[str, ...]) -> Report:
    """Read a Graph's text, run passes in the order given, and print it."""
    from rushlight.ir.parse import parse_graph
    from rushlight.ir.verify import verify
    from rushlight.pipeline import PASSES

    try:
        with click.open_file(file, encoding="utf-8") as source:
            graph = parse_graph(source.read())
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"cannot read {file}: {getattr(error, 'strerror', 'it is not text')}"
        ) from None
    for name in names:
        graph = verify(PASSES[name](graph))
    return {"graph": str(graph)}, str(graph)


@_command
def _doctor() -> Report:
    """Show the versions and the processor, and try each way in and each target."""
    from rushlight.tools import doctor

    checks = {}
    for name, check in doctor.checks().items():
        with _progress(f"Trying {name}"):
            checks[name] = doctor.outcome(check)
    facts = doctor.facts()
    failed = [name for name, outcome in checks.items() if outcome.startswith(doctor.FAILED)]
    lines = (f"{name:<18}{value}" for name, value in (*facts.items(), ("", ""), *checks.items()))
    return {**facts, "checks": checks, "failed": failed}, "\n".join(map(str.rstrip, lines))


@_command
@click.option("--clear", is_flag=True, help="Remove every entry first.")
def _cache(clear: bool) -> Report:
    """Show where compiled code is kept, and how much there is."""
    from rushlight.runtime import cache

    try:
        folder = cache.private_folder()
        sizes = cache.trim(folder, 0 if clear else cache.MOST_BYTES)
    except OSError as error:
        raise InputError(f"there is no cache: {error}") from None
    data = {"folder": str(folder), "entries": len(sizes), "bytes": sum(sizes)}
    return data, "{folder}: {entries} entries, {bytes:,} bytes".format(**data)
