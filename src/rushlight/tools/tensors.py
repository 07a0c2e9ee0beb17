"""The files of tensors that the command reads and writes."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rushlight.errors import InputError
from rushlight.files import replacing
from rushlight.ir.types import Array


def read_arguments(paths: Sequence[Path]) -> tuple[list[Array], dict[str, Array]]:
    """A .npy file is one argument, by position. The others hold arguments by name."""
    args: list[Array] = []
    kwargs: dict[str, Array] = {}
    for path in paths:
        found = _read(path)
        if isinstance(found, np.ndarray):
            args.append(found)
        elif repeated := sorted(kwargs.keys() & found.keys()):
            raise InputError(f"{path} gives {repeated[0]} again")
        else:
            kwargs |= found
    return args, kwargs


def _read(path: Path) -> Array | dict[str, Array]:
    _check_suffix(path, (".npy", ".npz", ".safetensors"))
    import safetensors.numpy

    try:
        if path.suffix == ".safetensors":
            return safetensors.numpy.load(path.read_bytes())
        found = np.load(path, allow_pickle=False)
        return found if isinstance(found, np.ndarray) else dict(found)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, KeyError, zipfile.BadZipFile, safetensors.SafetensorError):
        raise InputError(f"cannot read {path}: it is no {path.suffix} file of numbers") from None


def _check_suffix(path: Path, suffixes: Sequence[str]) -> None:
    if path.suffix not in suffixes:
        raise InputError(f"{path} must end in {' or '.join(suffixes)}")


def named_results(results: Any, name: str = "output") -> Iterator[tuple[str, Array]]:
    """Such as `output.logits` and `output.0`."""
    if isinstance(results, dict | list | tuple):
        for key, item in results.items() if isinstance(results, dict) else enumerate(results):
            yield from named_results(item, f"{name}.{key}")
    elif results is not None and not isinstance(results, str):
        yield name, np.asarray(results)


def write_results(path: Path, arrays: Mapping[str, Any]) -> None:
    _check_suffix(path, (".npz", ".safetensors"))
    import safetensors.numpy

    with replacing(path) as scratch, scratch.open("wb") as file:
        if path.suffix == ".npz":
            np.savez(file, **arrays)
        else:
            file.write(
                safetensors.numpy.save({k: np.array(x, order="C") for k, x in arrays.items()})
            )
