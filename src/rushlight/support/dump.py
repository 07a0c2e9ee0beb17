"""The IR after every stage of a compilation, with its time, for `RUSHLIGHT_DUMP` and `explain`."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rushlight.errors import InputError

T = TypeVar("T")


class Stage(NamedTuple):
    name: str
    result: Any
    seconds: float


@contextlib.contextmanager
def _writing_to(root: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to RUSHLIGHT_DUMP={root}: {error}") from None


class Dump:
    """Writes one compilation's stages into a new folder under `RUSHLIGHT_DUMP`, if that is set, and
    appends them to `stages`, if that is given."""

    def __init__(self, stages: list[Stage] | None = None, wanted: bool = True) -> None:
        self._folder: Path | None = None
        self._stages = stages
        self._count = 0
        if wanted and (root := os.environ.get("RUSHLIGHT_DUMP")):
            with _writing_to(root):
                os.makedirs(root, exist_ok=True)
                name = f"graph-{len(os.listdir(root)):03}-{secrets.token_hex(4)}"
                self._folder = Path(root, name)
                self._folder.mkdir()
        self._since = time.perf_counter()

    @property
    def is_wanted(self) -> bool:
        return self._folder is not None or self._stages is not None

    def stage(self, name: str, result: T, suffix: str | None = "txt") -> T:
        """Record that a stage has just made `result`. With no suffix, it gets no file."""
        seconds = time.perf_counter() - self._since
        if self._stages is not None:
            self._stages.append(Stage(name, result, seconds))
        if self._folder is not None and suffix:
            stem = f"{self._count:02}-{name}"
            content = result if isinstance(result, bytes) else f"{result}\n".encode()
            with _writing_to(self._folder.parent):
                (self._folder / f"{stem}.{suffix}").write_bytes(content)
                with (self._folder / "times.txt").open("ab") as times:
                    times.write(f"{stem:<16}{seconds * 1e3:10.1f} ms\n".encode())
            self._count += 1
        self._since = time.perf_counter()
        return result
