"""The `rushlight` command. Only those that read a .pt2 file import PyTorch."""

from __future__ import annotations

import functools
import json
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import rushlight
from rushlight.errors import InputError, InternalError
from rushlight.support import formats, oserrors
from rushlight.support.files import check_output, is_stream, replacing
from rushlight.support.platform import system
from rushlight.tools.model_files import Quantisation, opened
from rushlight.tools.reporting import Report, progress, reporting

_FILE = click.Path(path_type=Path)
_DIALECTS = click.Choice(["linalg", "stablehlo", "tosa", "torch", "graph"])
_SCHEMES = click.Choice(["w8", "w4", "w8a8"])
_PASSES = click.Choice(["simplify", "attention", "expand"])
_MODEL = click.argument("model", type=_FILE)
_IMPORTS = click.option(
    "--import",
    "imports",
    multiple=True,
    help="A module that defines the model's custom ops, their rules, or its output classes.",
)


def _quantising(function: Callable[..., Report]) -> Callable[..., Report]:
    """Gives a command the options about quantisation, as its argument `quantisation`."""

    @click.option(
        "--quantize",
        "scheme",
        type=_SCHEMES,
        help="Make the weights narrow, and with w8a8 the activations too.",
    )
    @click.option(
        "--calibration",
        type=_FILE,
        multiple=True,
        help="A file with the arguments of one call, to fix the activations' scales by.",
    )
    @click.option(
        "--skip", multiple=True, help="A pattern of the names of weights not to quantise."
    )
    @functools.wraps(function)
    def run(scheme: str | None, calibration: Any, skip: Any, **arguments: Any) -> Report:
        if (calibration or skip) and not scheme:
            raise click.UsageError("--calibration and --skip go with --quantize")
        return function(**arguments, quantisation=Quantisation(scheme, calibration, skip))

    return run


class _Output(click.Path):
    """A file to write. "out/", "-" and "/dev/stdout" would pass for the names of ordinary files."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        absent_folder = os.path.basename(value) in ("", ".") and not os.path.isdir(value or ".")
        if value == "-" or absent_folder or is_stream(Path(value)):
            self.fail(f"{value!r} names no file, and only files are written", param, ctx)
        return Path(value)


@click.group()
@click.version_option(package_name="rushlight")
def main() -> None:
    """Compile, run and inspect PyTorch and ONNX models."""
    system.use_utf8()


def _command(function: Callable[..., Report]) -> click.Command:
    main.add_command(command := reporting(function))
    return command


def _wrote(*paths: Path) -> Report:
    """Names every file written. `path` and `bytes` are those of the first."""
    files = [{"path": str(path), "bytes": path.stat().st_size} for path in paths]
    lines = ("Wrote {path} ({bytes:,} bytes)".format(**x) for x in files)
    return {**files[0], "files": files}, "\n".join(lines)


@_command
@_MODEL
@_IMPORTS
@click.option("--dialect", "-d", type=_DIALECTS, required=True)
@click.option("--output", "-o", type=_Output(), required=True)
@click.option("--inline-weights", is_flag=True, help="In the text, and not in a .safetensors file.")
@click.option("--keep", multiple=True, help="An op to keep whole, such as aten.gelu.")
@_quantising
def _export(
    model: Path,
    dialect: str,
    output: Path,
    inline_weights: bool,
    keep: tuple[str, ...],
    quantisation: Quantisation,
) -> Report:
    """Write a .pt2 or .onnx file as MLIR, or as Rushlight's Graph."""
    is_graph = dialect == "graph"
    content = ("a Graph's text", ".txt") if is_graph else ("MLIR text", ".mlir")
    check_output(output, [model, *quantisation.calibration])
    paths: Sequence[Path] = [output]
    if not (is_graph or inline_weights):
        from rushlight.program import mlir

        paths = mlir.checked_paths(output)
    program = opened(model, paths).program(quantisation, keep)
    with progress(f"Writing {dialect}"):
        if is_graph or inline_weights:
            text = f"{program}\n" if is_graph else program.to_mlir(dialect)
            with replacing(output) as scratch:
                scratch.write_bytes(text.encode())
            formats.warn_if_misnamed(output, *content, stacklevel=1)
        else:
            program.save_mlir(output, dialect)
    return _wrote(*paths)


@_command
@_MODEL
@_IMPORTS
@click.option("--output", "-o", type=_Output(), required=True)
@click.option("--cpu", help="For an object file: a processor other than this one.")
@_quantising
def _compile(model: Path, output: Path, cpu: str | None, quantisation: Quantisation) -> Report:
    """Compile a .pt2 or .onnx file into one that runs by itself, or into a .o and a .h for C."""
    is_object = output.suffix.lower() in (".o", ".obj")
    check_output(output, [model, *quantisation.calibration])
    if formats.promises_linked_code(output):
        raise InputError(formats.misnaming(output, "a saved executable", ".rush"))
    if cpu and not is_object:
        raise click.UsageError(
            "--cpu is for an output that ends in .o or .obj; any other suits every cpu"
        )
    paths: Sequence[Path] = [output]
    if is_object:
        from rushlight.program import object_file
        from rushlight.targets.cpu.machine import named

        if cpu is not None:
            named(cpu)  # This refuses an unknown one.
        paths = object_file.checked_paths(output)
    program = opened(model, paths).program(quantisation)
    with progress("Compiling"):
        if is_object:
            program.save_object(output, cpu)
        else:
            program.compile(fallback="allow").save(output)  # This names what cannot be saved.
    return _wrote(*paths)


def _call(executable: Path, inputs: tuple[Path, ...]) -> Callable[[], Any]:
    from rushlight.tools.arguments import for_executable
    from rushlight.tools.tensors import read_arrays

    with progress(f"Loading {executable}"):
        run = rushlight.load(executable)
    if not callable(run):
        raise InputError(f"{executable} holds a generator: use `rushlight chat`")
    return functools.partial(run, **for_executable(run, [(x, read_arrays(x)) for x in inputs]))


@_command
@click.argument("executable", type=_FILE)
@click.argument("inputs", type=_FILE, nargs=-1)
@click.option("--output", "-o", type=_Output(), help="A .npz or .safetensors file for the results.")
def _run(executable: Path, inputs: tuple[Path, ...], output: Path | None) -> Report:
    """Run a compiled file, on .npy files by position, or .npz and .safetensors by name."""
    from rushlight.tools.tensors import check_results_name, named_results, write_results

    if output:
        check_output(output, [executable, *inputs])
        check_results_name(output)
    arrays = named_results(_call(executable, inputs)())
    types = {name: {"dtype": x.dtype.name, "shape": list(x.shape)} for name, x in arrays.items()}
    lines = {name: f"{name}: {x.dtype}{list(x.shape)}" for name, x in arrays.items()}
    if not output:
        for name, x in arrays.items():
            values = json.loads(json.dumps(x.tolist(), default=str), parse_constant=str)
            types[name]["values"] = values
            lines[name] += f"\n{x}"
        return {"results": types}, "\n".join(lines.values())
    for name in write_results(output, arrays):
        types[name]["stored_as"] = "float32"
        lines[name] += f", stored exactly as float32, since .npz has no {arrays[name].dtype}"
    written, said = _wrote(output)
    return {"results": types, **written}, "\n".join([*lines.values(), said])


@_command
@click.argument("executable", type=_FILE)
@click.argument("inputs", type=_FILE, nargs=-1)
@click.option("--seconds", type=click.FloatRange(0), default=2.0, show_default=True)
def _bench(executable: Path, inputs: tuple[Path, ...], seconds: float) -> Report:
    """Time a compiled file's calls."""
    call, times = _call(executable, inputs), list[float]()
    call()
    with progress("Timing"):
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or len(times) < 3:
            call()
            times.append((time.perf_counter() - start) * 1e3)
    data = {"calls": len(times), "median_ms": statistics.median(times), "least_ms": min(times)}
    text = "{median_ms:.3f} ms a call, and {least_ms:.3f} at best, over {calls} calls"
    return data, text.format(**data)


@_command
@_MODEL
@_IMPORTS
@click.argument("inputs", type=_FILE, nargs=-1)
@click.option("--html", type=_Output(), help="Also write a page with charts and each stage's IR.")
@_quantising
def _explain(
    model: Path, inputs: tuple[Path, ...], html: Path | None, quantisation: Quantisation
) -> Report:
    """Show a .pt2 or .onnx file's kernels and where its time goes."""
    if html:
        check_output(html, [model, *inputs, *quantisation.calibration])
    from rushlight.tools.explain.api import explain_as

    file = opened(model, [html] if html else [])
    call = file.call(inputs)
    if quantisation.scheme:
        call = file.quantised_call(quantisation, call)
    with progress("Measuring"):
        explanation = explain_as(model.name, *call)
    if not html:
        return explanation.to_dict(), str(explanation)
    explanation.save_html(html)
    written, said = _wrote(html)
    return explanation.to_dict() | written, f"{explanation}\n{said}"


@_command
@_MODEL
@_IMPORTS
@click.argument("inputs", type=_FILE, nargs=-1)
@click.option("--target", default="cpu", show_default=True)
@_quantising
def _verify(
    model: Path, inputs: tuple[Path, ...], target: str, quantisation: Quantisation
) -> Report:
    """Find the first op that differs: from eager, or from ONNX's reference evaluator."""
    file = opened(model)
    program, args, kwargs = file.call(inputs)
    with progress("Verifying"):
        quantize = functools.partial(file.quantised, quantisation) if quantisation.scheme else None
        verdict = rushlight.verify(program, args, target, kwargs=kwargs, quantize=quantize)
    if not verdict:
        raise InternalError(str(verdict))
    more = (
        {"relative_error": verdict.error, "layers": [*map(asdict, verdict.layers)]}
        if quantize
        else {}
    )
    return {"checked": verdict.checked, **more}, str(verdict)


@_command
@click.argument("model_or_file")
@click.option("--quantize", "scheme", type=_SCHEMES, help="Make a model's weights narrow.")
@click.option("--system", help="A system message to start with.")
@click.option("--max-new-tokens", type=click.IntRange(1), help="The most tokens in a reply.")
@click.option("--temperature", type=click.FloatRange(0), help="0 takes the likeliest token.")
def _chat(
    model_or_file: str,
    scheme: str | None,
    system: str | None,
    max_new_tokens: int | None,
    temperature: float | None,
) -> Report:
    """Chat with a transformers model, by name or folder, or with a generator's saved file.

    Each line of the input is a message. A saved file holds native code: use only one you trust.
    """
    from rushlight.tools.chat import converse

    path = Path(model_or_file)
    if path.is_file() or path.suffix == ".rush":
        if scheme:
            raise click.UsageError("--quantize is for a model; a saved file stays as it was made")
        with progress(f"Loading {path}"):
            generator = rushlight.load(path)
        if callable(generator):
            raise InputError(f"{path} holds an executable, not a generator: use `rushlight run`")
    else:
        from rushlight.generation.building import build

        generator = build(model_or_file, None, None, scheme, progress)
    settings: dict[str, Any] = {"max_new_tokens": max_new_tokens} if max_new_tokens else {}
    if temperature is not None:
        settings |= {"do_sample": temperature > 0, "temperature": temperature or 1.0}
    as_json = click.get_current_context().params["as_json"]
    messages = converse(generator, system, settings, err=as_json)
    return {"messages": messages} if as_json else {}, ""


@_command
@click.argument("file", type=click.Path(allow_dash=True))
@click.option("--pass", "-p", "names", type=_PASSES, multiple=True)
def _opt(file: str, names: tuple[str, ...]) -> Report:
    """Read a Graph's text, run passes in the order given, and print it."""
    from rushlight.ir.parse import parse_graph
    from rushlight.ir.verify import verify
    from rushlight.loops.lower import claims
    from rushlight.passes import attention, expand, simplify
    from rushlight.targets.cpu.gemm.prepack import Winograd

    passes: dict[str, Callable[[Any], Any]] = {
        "simplify": simplify.simplify,
        "attention": attention.recognise_attention,
        "expand": functools.partial(expand.expand, claims=claims),
    }
    try:
        with click.open_file(file, encoding="utf-8") as source:
            graph = parse_graph(source.read(), [Winograd])
    except OSError as error:
        raise InputError(f"cannot read {file}: {oserrors.reason(error)}") from None
    except UnicodeDecodeError:
        raise InputError(
            f"cannot read {file}: it is not text{formats.seeming(formats.format_of(Path(file)))}."
            " `rushlight export MODEL.pt2 -d graph` writes a Graph's text"
        ) from None
    for name in names:
        graph = verify(passes[name](graph))
    return {"graph": str(graph)}, str(graph)


@_command
def _doctor() -> Report:
    """Show the versions and the processor, and try each way in and each target."""
    from rushlight.tools import doctor

    checks = {}
    for name, check in doctor.checks().items():
        with progress(f"Trying {name}"):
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
        sizes += cache.trim(cache.files_folder(), 0 if clear else cache.MOST_FILE_BYTES)
    except OSError as error:
        reason = oserrors.reason(error)
        raise InputError(f"there is no cache in {error.filename}: {reason}") from None
    data = {"folder": str(folder), "entries": len(sizes), "bytes": sum(sizes)}
    return data, "{folder}: {entries} entries, {bytes:,} bytes".format(**data)
