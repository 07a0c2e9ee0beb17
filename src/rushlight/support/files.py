"""Atomic writes: a file is written whole or not at all, and never over one that the user needs."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rushlight.errors import InputError
from rushlight.support import oserrors
from rushlight.support.formats import Format, format_of
from rushlight.support.platform import system
from rushlight.support.scratch import scratch_folder, sweep

_MOST_LINKS = 40


def _links(path: Path) -> Iterator[Path]:
    """The path and then each link's target, all in their real folders."""
    for _ in range(_MOST_LINKS):
        try:
            path.parent.stat()  # A strict `realpath` would fail on some of Windows' RAM disks.
            path = Path(os.path.realpath(path.parent), path.name)
        except (FileNotFoundError, NotADirectoryError):
            problem = f"there is no folder {path.parent}; make it first"
            raise OSError(errno.ENOENT, problem) from None
        yield path
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))


def is_stream(path: Path) -> bool:
    """Whether a path stands for an open file descriptor or a device, as /dev/stdout and CON do."""
    with oserrors.suppressed():
        return system.names_a_stream(path) or any(map(system.names_a_stream, _links(path)))
    return False


def output_path(name: str | os.PathLike[str]) -> Path:
    """`Path(name)`, which alone would take "out/" for a file called out."""
    if os.path.basename(name) in ("", "."):
        raise InputError(f"cannot write {os.fspath(name)!r}: it names a folder; name a file in it")
    return Path(name)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[Path]:
    """Yields the path with its links followed, and names it in any error of the system's."""
    try:
        yield [*_links(path)][-1]
    except OSError as error:
        raise InputError(f"cannot write {path}: {oserrors.reason(error)}") from None


def _mode(path: Path) -> int | None:
    """From one look, since a file that Windows is replacing may be absent for a moment."""
    try:
        return path.stat().st_mode
    except FileNotFoundError:
        return None


def is_same(first: Path, second: Path) -> bool:
    """Whether two paths lead to one file, which need not exist yet."""
    with oserrors.suppressed():
        return first.samefile(second)
    with oserrors.suppressed():
        return [*_links(first)][-1] == [*_links(second)][-1]
    return False


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raises `InputError` if `path` cannot be written, or is one of `inputs` under any name.

    No .pt2 file or ONNX model is replaced: Rushlight writes none, so it is some program's source.
    """
    if is_stream(path):
        raise InputError(
            f"cannot write {path}: it is an open stream, and only files are written; name a file"
        )
    with _writing(path) as real:
        if real.is_dir():
            problem = "it is a folder; name a file in it"
        elif not stat.S_ISREG(_mode(real) or stat.S_IFREG):
            problem = "it is no ordinary file"
        elif source := next((x for x in inputs if is_same(path, x)), None):
            problem = f"it is the input {source}; choose another name for the output"
        elif format_of(real) is Format.PT2:
            problem = "it holds an exported program (.pt2); choose another name for the output"
        elif format_of(real) is Format.ONNX:
            problem = "it holds an ONNX model; choose another name for the output"
        elif not os.access(real.parent, os.W_OK | os.X_OK):
            problem = f"the folder {real.parent} is not writable"
        else:
            return
    raise InputError(f"cannot write {path}: {problem}")


def with_companion(
    path: Path, suffix: str, content: str, is_ours: Callable[[Path], bool], remedy: str = ""
) -> tuple[Path, Path]:
    """Checks an output and the file that goes beside it, in `suffix`, and gives them both.

    The user has not named the second, so it may replace only Rushlight's own earlier output.
    """
    check_output(path)
    companion = path.with_suffix(suffix)
    if path.suffix.lower() == suffix or is_same(path, companion):
        raise InputError(
            f"cannot write {path}: {content} would go beside it, in {companion};"
            " choose another name for the output"
        )
    with _writing(companion) as real:
        if real.is_file() and not is_ours(real):
            raise InputError(
                f"cannot write {path}: {content} would replace {companion}, which Rushlight did not"
                " write, or which has been edited since. Choose another name for the output, or"
                f" move that file{remedy}"
            )
    check_output(companion)
    return path, companion


@contextlib.contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` unless something goes wrong.

    The file keeps the old one's permissions, or else follows the umask. If `durable`, it is on the
    disk, under its name, when this returns.
    """
    check_output(path)
    with _writing(path) as real:
        sweep(real.parent)
        with scratch_folder(real.parent) as folder:
            scratch = folder / "new"
            scratch.touch()
            mode = stat.S_IMODE(_mode(real) or scratch.stat().st_mode)
            yield scratch
            if durable:
                _sync(scratch, os.O_RDWR)
            if stat.S_IMODE(scratch.stat().st_mode) != mode:  # safetensors makes its files 0600.
                scratch.chmod(mode)
            system.replace(scratch, real)
        if durable:
            with oserrors.suppressed():  # Not every system can open or sync a folder.
                _sync(real.parent, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
