"""The file that a saved executable lives in: a header of JSON, and blocks of bytes that are mapped.

docs/saving.md gives the format.
"""

from __future__ import annotations

import json
import mmap
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rushlight.errors import FormatError, InputError
from rushlight.ir import Array
from rushlight.support import oserrors
from rushlight.support.files import replacing
from rushlight.support.formats import EXECUTABLE_MAGIC, Format, format_of, seeming, warn_if_misnamed
from rushlight.support.platform import system

VERSION, ENTRIES_VERSION = 2, 3
"""The formats of an executable, and of a program with several entries, such as a generator."""
_START = struct.Struct("<8sIIQ")
"""The magic, the version, the header's checksum and its length."""
_ALIGNMENT = 64


def write(path: Path, header: dict[str, Any], blocks: Sequence[Array]) -> None:
    store(path, header, blocks, durable=True)
    warn_if_misnamed(path, "a saved executable", ".rush", stacklevel=3)  # The caller of `save`.


def store(path: Path, header: dict[str, Any], blocks: Sequence[Array], durable: bool) -> None:
    version = ENTRIES_VERSION if "entries" in header else VERSION
    flat = [np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in blocks]
    listed = [{"bytes": x.size, "crc32": zlib.crc32(x.data)} for x in flat]
    text = json.dumps(header | {"blocks": listed}).encode()
    with replacing(path, durable) as scratch, scratch.open("wb") as file:
        file.write(_START.pack(EXECUTABLE_MAGIC, version, zlib.crc32(text), len(text)) + text)
        for block in flat:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            file.write(block.data)


def _what_else(path: Path) -> str:
    """Why a file that lacks the magic cannot be loaded, and what to do."""
    found = format_of(path)
    name = system.command_line([str(path)]) if found in (Format.PT2, Format.ONNX) else "MODEL.pt2"
    return (
        f"it is no saved executable{seeming(found)}. Make one with `rushlight compile {name} -o"
        ' model.rush`, or with rushlight.export(...).compile().save("model.rush")'
    )


def read(path: Path) -> tuple[int, Any, list[Array]]:
    """The format's version, the header, and the blocks as read-only arrays of bytes."""
    try:
        with open(path, "rb", opener=system.opener) as file:
            start = file.read(_START.size)
            if not start or not EXECUTABLE_MAGIC.startswith(start[: len(EXECUTABLE_MAGIC)]):
                raise FormatError("it is empty" if not start else _what_else(path))
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except OSError as error:
        raise InputError(f"cannot read {path}: {oserrors.reason(error)}") from None

    def piece(place: int, length: int, checksum: int | None = None) -> Array:
        if not 0 <= length <= data.size - place:
            raise FormatError("it is cut short")
        found = data[place : place + length]
        if checksum is not None and zlib.crc32(found.data) != checksum:
            raise FormatError("it is damaged: a checksum does not match")
        return found

    _, version, checksum, length = _START.unpack(piece(0, _START.size).data)
    if not 1 <= version <= ENTRIES_VERSION:
        raise FormatError(
            f"it has format version {version}, and this Rushlight reads up to {ENTRIES_VERSION}"
        )
    header = json.loads(piece(_START.size, length, checksum).tobytes())
    end = _START.size + length
    blocks = []
    for block in header["blocks"]:
        end += -end % _ALIGNMENT
        blocks.append(piece(end, block["bytes"], block["crc32"]))
        end += block["bytes"]
    return version, header, blocks
