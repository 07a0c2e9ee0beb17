"""A snapshot as MLIR text, with its weights in it or in a file beside it."""

from __future__ import annotations

import contextlib
import errno
import json
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from rushlight import ops
from rushlight.errors import InputError, UnsupportedError
from rushlight.ir import Array, DType, Graph, Value
from rushlight.ir.binding import inline
from rushlight.ir.unsupported import list_of
from rushlight.program.entry import entry_aliases, entry_graph, passed_arguments
from rushlight.program.snapshot import Held, Snapshot
from rushlight.support.collector import compiling
from rushlight.support.files import is_same, replacing, with_companion
from rushlight.targets.mlir.options import EntryPoint, MlirOptions
from rushlight.targets.mlir.portable import check_version, portable_artifact
from rushlight.targets.mlir.write import EMITTERS, write_mlir

_INLINE = "; or keep the weights in the text, with --inline-weights or to_mlir"


class StaleTextWarning(UserWarning):
    """Weights that several MLIR texts shared have been replaced for one of them."""


def _check_dialect(dialect: str) -> None:
    if dialect not in (*EMITTERS, "torch"):
        raise InputError(
            f"unknown dialect {dialect!r}; the dialects are {', '.join(EMITTERS)}, torch"
        )


@compiling()
def to_text(
    snapshot: Snapshot,
    dialect: str,
    with_weights: bool,
    entry: str = "main",
    settings: Mapping[str, Any] | None = None,
) -> str:
    """`settings` are the user's options."""
    _check_dialect(dialect)
    options, origin = MlirOptions.parse(dialect, settings or {}), snapshot.origin
    passed, contract = passed_arguments(snapshot, seeded=dialect != "torch"), snapshot.contract
    names = [*((x.name,) for x in passed), *(x.names for x in snapshot.state + snapshot.weights)]
    constants = [x.array for x in snapshot.weights if with_weights and not x.is_meta]
    point = EntryPoint(names, constants, {**contract.ranges, **contract.guards}, {}, entry, options)
    if dialect == "torch":
        if origin is None:
            raise UnsupportedError("only a program that came from PyTorch has the torch dialect")
        if snapshot.layers:
            raise UnsupportedError(
                "the torch dialect holds PyTorch's own ops, and Program.quantize makes none: choose"
                " another dialect, or quantise the model with PT2E"
            )
        return origin.torch_dialect(snapshot, point.arguments, constants, entry)
    if dialect == "tosa" and (doubles := snapshot.float64_ops):
        raise UnsupportedError(f"TOSA has no f64, which these ops give or take:{list_of(doubles)}")
    snapshot = snapshot.without_doubles()
    graph = entry_graph(snapshot.with_known_zeros() if with_weights else snapshot)
    point = replace(point, aliases=entry_aliases(snapshot, len(graph.outputs)))
    if options.drop_empty:
        graph, point = _without_empty_tensors(graph, point)
    return write_mlir(graph, dialect, point)


def to_module(
    snapshot: Snapshot, dialect: str, with_weights: bool, settings: Mapping[str, Any]
) -> str | bytes:
    """The text, or a portable artifact if the options name a version."""
    _check_dialect(dialect)
    if (version := MlirOptions.parse(dialect, settings).version) is not None:
        check_version(version)
    text = to_text(snapshot, dialect, with_weights, settings=settings)
    return text if version is None else portable_artifact(text, version)


def _without_empty_tensors(graph: Graph, entry: EntryPoint) -> tuple[Graph, EntryPoint]:
    """The function without the inputs and outputs that have no elements at any size."""
    kept = {k: Value(x.type) for k, x in enumerate(graph.inputs) if 0 not in x.shape}
    operands = [kept.get(k) or ops.full(x.shape, 0, x.dtype) for k, x in enumerate(graph.inputs)]
    outputs, effects = inline(graph, operands)
    graph = Graph.of(
        graph.symbols, kept.values(), [x for x in outputs if 0 not in x.shape], effects
    )
    names, constants = [entry.names[k] for k in kept], [x for x in entry.constants if x.size]
    return graph, replace(entry, names=names, constants=constants, aliases={})


def checked_paths(path: Path) -> tuple[Path, Path]:
    """The text's path and the weights'. Raises `InputError` unless both may be written."""
    return with_companion(path, ".safetensors", "its weights", _holds_saved_weights, _INLINE)


def _holds_saved_weights(path: Path) -> bool:
    """Whether `save` wrote this file: its metadata lists just the tensors that it holds."""
    path.open("rb").close()  # The errors that safetensors raises have no errno.
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata, names = file.metadata() or {}, file.keys()
        _texts(metadata)
        is_ours = metadata.keys() - {"texts"} == {"format", "arguments", "tied"}
        return is_ours and set(json.loads(metadata["arguments"])) == set(names)
    except (safetensors.SafetensorError, ValueError, TypeError):
        return False


def _texts(metadata: dict[str, str]) -> list[Path]:
    """The names of the texts that saved weights belong to. The first release recorded none."""
    return [Path(name) for name in json.loads(metadata.get("texts", "[]"))]


def _other_texts(
    path: Path, weights: Path, tensors: dict[str, Array], metadata: dict[str, str]
) -> tuple[list[Path], list[Path]]:
    """The texts besides `path` that use `weights`: those that `tensors` suit, and those they don't.

    Raises `InputError` if there are any of the latter, unless the weights are `path`'s own too.
    """
    if not weights.is_file():
        return [], []
    with safetensors.safe_open(weights, "np") as file:
        old = file.metadata()
    names = _texts(old)
    # They are found by extension, since a text and its weights may be renamed together.
    homes = [weights, weights.resolve()] if weights.is_symlink() else [weights]
    texts = sorted({home.with_suffix(x.suffix) for home in homes for x in names})
    others = [x for x in texts if x.is_file() and not is_same(x, path)]
    if not others or (metadata.items() <= old.items() and _holds(weights, tensors)):
        return others, []
    if Path(path.name) in names or (path.is_file() and any(is_same(path, x) for x in texts)):
        return [], others
    raise InputError(
        f"cannot write {path}: its weights would replace {weights}, which holds other weights, for"
        f" {', '.join(map(str, others))}. Choose a name that differs before the extension, or"
        f" remove what uses them{_INLINE}"
    )


def _holds(path: Path, tensors: dict[str, Array]) -> bool:
    """Whether a file holds these very tensors. safetensors' reader for NumPy lacks bfloat16."""
    data = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    return all(
        (header[name]["dtype"], header[name]["shape"]) == (DType.of(x).in_safetensors, [*x.shape])
        and data[start:][slice(*header[name]["data_offsets"])].tobytes() == x.tobytes()
        for name, x in tensors.items()
    )


def _with_storable_names(snapshot: Snapshot) -> Snapshot:
    """safetensors reserves the name `__metadata__`, so a tensor of that name gets another first."""
    taken = {name for x in snapshot.state + snapshot.weights for name in x.names}
    other = "__metadata__"
    while other in taken:
        other += "_"

    def storable(x: Held) -> Held:
        return x._replace(names=(other, *x.names)) if x.names[0] == "__metadata__" else x

    state, weights = (tuple(map(storable, side)) for side in (snapshot.state, snapshot.weights))
    return replace(snapshot, state=state, weights=weights)


def save(snapshot: Snapshot, path: Path, dialect: str, settings: Mapping[str, Any]) -> None:
    _check_dialect(dialect)
    options = MlirOptions.parse(dialect, settings)
    paths, snapshot = checked_paths(path), _with_storable_names(snapshot)
    known = (x for x in snapshot.state + snapshot.weights if not x.is_meta)
    held = [x for x in known if x.array.size or not options.drop_empty]
    metadata = {
        "format": "pt",
        "arguments": json.dumps([x.names[0] for x in held]),
        "tied": json.dumps({name: x.names[0] for x in held for name in x.names[1:]}),
    }
    tensors = {x.names[0]: x.array for x in held}
    sharing, stale = _other_texts(*paths, tensors, metadata)
    metadata["texts"] = json.dumps(sorted({x.name for x in (path, *sharing)}))
    with contextlib.ExitStack() as stack:
        text_file, weights_file = (stack.enter_context(replacing(x)) for x in paths)
        # The disk takes the weights while the text is being made.
        writing = stack.enter_context(ThreadPoolExecutor(1)).submit(
            safetensors.numpy.save_file, tensors, weights_file, metadata
        )
        module = to_module(snapshot, dialect, with_weights=False, settings=settings)
        text_file.write_bytes(module.encode("ascii") if isinstance(module, str) else module)
        try:
            writing.result()
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from None
    if stale:
        warnings.warn(
            f"{paths[1]} now holds other weights than those that {', '.join(map(str, stale))}"
            " shared with this text: export each of those again",
            StaleTextWarning,
            stacklevel=3,  # The caller of `save_mlir`.
        )
