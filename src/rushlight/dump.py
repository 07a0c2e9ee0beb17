"""`RUSHLIGHT_DUMP=dir`: the IR after every stage of a compilation, with its time."""

import os
import tempfile
import time
from pathlib import Path
from typing import TypeVar

from rushlight.errors import InputError

T = TypeVar("T")


class Dump:
    """Writes one compilation's stages into a new folder, or nothing if no dump was asked for."""

    def __init__(self, wanted: bool = True) -> None:
        self._folder: Path | None = None
        self._count = 0
        if wanted and (root := os.environ.get("RUSHLIGHT_DUMP")):
            try:
                os.makedirs(root, exist_ok=True)
                number = len(os.listdir(root))
                self._folder = Path(tempfile.mkdtemp(prefix=f"graph-{number:03}-", dir=root))
            except OSError as error:
                raise InputError(f"cannot write to RUSHLIGHT_DUMP={root}: {error}") from None
        self._since = time.perf_counter()

    @property
    def is_wanted(self) -> bool:
        return self._folder is not None

    def stage(self, name: str, result: T, suffix: str = "txt") -> T:
        """Record that a stage has just made `result`."""
        if self._folder is not None:
            milliseconds = (time.perf_counter() - self._since) * 1e3
            stem = f"{self._count:02}-{name}"
            content = result if isinstance(result, bytes) else f"{result}\n".encode()
            (self._folder / f"{stem}.{suffix}").write_bytes(content)
            with (self._folder / "times.txt").open("a", encoding="utf-8") as times:
                times.write(f"{stem:<16}{milliseconds:10.1f} ms\n")
            self._count += 1
            self._since = time.perf_counter()
        return result
