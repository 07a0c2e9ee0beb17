"""Reads the tensors that a model keeps in other files, which must lie in its own folder.

onnx's reader refuses every link, and so every model in the Hugging Face cache.
"""

from __future__ import annotations

import math
import os
import stat
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np
from onnx import TensorProto, helper

from rushlight.errors import InputError
from rushlight.ir import Array
from rushlight.support import oserrors
from rushlight.support.formats import Format, format_of, seeming


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _bits(element_type: int) -> int:
    name = TensorProto.DataType.Name(element_type)
    packed = (n for n in (2, 4, 6) if name.lstrip("U").startswith((f"INT{n}", f"FLOAT{n}E")))
    size = helper.tensor_dtype_to_np_dtype(element_type).itemsize
    return 8 * size if size > 1 else next(packed, 8)


@dataclass(frozen=True)
class Folder:
    """Where a model's external data may lie."""

    model: Path
    """The model's file, as an absolute path with its links unresolved."""
    title: str

    def file_of(self, tensor: TensorProto) -> Path:
        """The real path of a tensor's file.

        If the model is a link, its data may be one too, into the folder where the model really is.
        """
        location = _entries(tensor).get("location", "")
        if not isinstance(location, str) or not location or "\0" in location:
            raise self._error(tensor, "is no file's name")
        written = PureWindowsPath(location)  # It takes either kind of slash.
        homes = Path(os.path.realpath(self.model.parent)), Path(os.path.realpath(self.model)).parent
        if written.anchor or ".." in written.parts:
            raise self._error(tensor, "must be a path within the model's folder")
        places = [home.joinpath(*written.parts) for home in homes]
        real = Path(os.path.realpath(next(filter(os.path.lexists, places), places[0])))
        if not any(map(real.is_relative_to, homes)):
            raise self._error(tensor, "is a link that leads out of the model's folder")
        return real

    def bytes_of(self, tensor: TensorProto) -> Array:
        path, entries = self.file_of(tensor), _entries(tensor)
        count = -(-math.prod(tensor.dims) * _bits(tensor.data_type) // 8)
        try:
            # Some writers give a length of 0 for one that they do not know.
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0)) or count
        except ValueError:
            offset = length = -1
        if offset < 0 or length != count:
            raise self._error(
                tensor, f"has an offset or a length that does not suit {count:,} bytes"
            )
        try:
            if not stat.S_ISREG((status := path.stat()).st_mode):
                raise self._error(tensor, "is no ordinary file")
            if format_of(path) is Format.LFS_POINTER:
                raise self._error(tensor, f"lacks the data{seeming(Format.LFS_POINTER)}")
            if status.st_size < offset + count:
                problem = f"is cut short: it has {status.st_size:,} bytes of {offset + count:,}"
                raise self._error(tensor, problem)
            return np.fromfile(path, np.uint8, count, offset=offset)
        except OSError as error:
            raise self._error(tensor, f"cannot be read: {oserrors.reason(error)}") from None

    def loaded(self, tensor: TensorProto) -> TensorProto:
        """A tensor that holds its own data."""
        data = self.bytes_of(tensor).tobytes()
        return TensorProto(
            name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data
        )

    def _error(self, tensor: TensorProto, problem: str) -> InputError:
        return InputError(
            f"cannot read {self.title}: {_entries(tensor).get('location', '')!r}, the external"
            f" data of {tensor.name!r}, {problem}"
        )


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {x.key: x.value for x in tensor.external_data}
