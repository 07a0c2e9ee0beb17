"""Writing a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from rushlight.errors import InputError

IMPORTED_AT = time.time()
"""When the package was first imported, which imports this."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` unless something goes wrong."""
    real = Path(os.path.realpath(path))
    scratch = real.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if real.exists() and not real.is_file():
            raise OSError("it is a folder" if real.is_dir() else "it is no ordinary file")
        yield scratch
        if real.exists():
            shutil.copymode(real, scratch)
        os.replace(scratch, real)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()
