"""Writing a file whole or not at all."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from rushlight.errors import InputError

IMPORTED_AT = time.time()
"""When the package was first imported, which imports this."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` unless something goes wrong."""
    scratch = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if path.is_dir():
            raise IsADirectoryError("it is a folder")
        yield scratch
        os.replace(scratch, path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()
