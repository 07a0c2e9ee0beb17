"""The files of tensors that the command reads and writes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from rushlight.errors import InputError
from rushlight.files import replacing
from rushlight.ir.types import Array, DType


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
    try:
        if path.suffix == ".safetensors":
            found = safetensors.deserialize(path.read_bytes())
            return {name: _array(**x) for name, x in found}
        loaded = np.load(path, allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception:  # NumPy lets out whatever its unzipping and its parsing raise.
        raise InputError(f"cannot read {path}: it is no {path.suffix} file of numbers") from None


def _array(dtype: str, shape: Sequence[int], data: bytes) -> Array:
    """safetensors' own reader for NumPy lacks bfloat16."""
    element = np.dtype(np.complex64) if dtype == "C64" else DType[dtype.lower()].numpy
    return np.frombuffer(bytearray(data), element).reshape(shape)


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
    with replacing(path) as scratch, scratch.open("wb") as file:
        if path.suffix == ".npz":
            np.savez(file, **arrays)
            return
        try:
            file.write(
                safetensors.numpy.save({k: np.array(x, order="C") for k, x in arrays.items()})
            )
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
