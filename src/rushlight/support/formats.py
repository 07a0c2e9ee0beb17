"""What a file seems to be by its content, and what its name promises, to explain a mix-up."""

import enum
import re
import warnings
import zipfile
from pathlib import Path

from rushlight.support import oserrors
from rushlight.support.platform import system

EXECUTABLE_MAGIC = b"\x89RUSH\r\n\x1a"


class Format(enum.Enum):
    """Each value completes the words "it seems to be"."""

    FOLDER = "a folder"
    EMPTY = "an empty file"
    EXECUTABLE = "a saved executable"
    PT2 = "a .pt2 file"
    TORCHSCRIPT = "a TorchScript file"
    CHECKPOINT = "a state dict or another pickle from torch.save"
    SAFETENSORS = "a safetensors file"
    NUMPY = "a NumPy file"
    ONNX = "an ONNX model"
    NATIVE = "an object file or a shared library"
    LFS_POINTER = "a Git LFS pointer, whose content `git lfs pull` fetches"
    BROKEN_ZIP = "a zip archive that is cut short or damaged"


_STARTS = {
    rb"\Z": Format.EMPTY,
    re.escape(EXECUTABLE_MAGIC): Format.EXECUTABLE,
    rb"\x93NUMPY": Format.NUMPY,
    rb"\x7fELF|\xcf\xfa\xed\xfe|\x64\x86.\0|MZ\x90\0": Format.NATIVE,  # ELF, Mach-O, COFF and PE.
    rb"version https://git-lfs": Format.LFS_POINTER,
    rb".{4}\0{4}\{": Format.SAFETENSORS,  # The header's length, and its JSON.
    rb"\x80\x02\x8a\x0a": Format.CHECKPOINT,  # From before torch.save wrote zip archives.
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": Format.ONNX,  # ir_version, and a field.
}
_ZIP_MEMBERS = {
    r"[^/]+/archive_format|serialized_exported_program\.json": Format.PT2,
    r"[^/]+/constants\.pkl": Format.TORCHSCRIPT,
    r"[^/]+/data\.pkl": Format.CHECKPOINT,
    r".*\.npy": Format.NUMPY,
}


def format_of(path: Path) -> Format | None:
    """A file's format; None if it is missing, unreadable or unknown. Nothing in it is run."""
    try:
        if not path.is_file():
            return Format.FOLDER if path.is_dir() else None
        with open(path, "rb", opener=system.opener) as file:
            start = file.read(32)
        if not start.startswith(b"PK\3\4"):
            return next((x for mark, x in _STARTS.items() if re.match(mark, start, re.S)), None)
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if all(x.header_offset for x in archive.infolist()):
                return Format.BROKEN_ZIP  # Its own index is lost, and this is a member's.
    except OSError as error:
        oserrors.reason(error)
        return None
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        oserrors.let_causes_through(error)
        return Format.BROKEN_ZIP
    found = (x for mark, x in _ZIP_MEMBERS.items() if any(re.fullmatch(mark, n) for n in names))
    return next(found, None)


def seeming(found: Format | None) -> str:
    """A clause to follow "it is no such file", which is empty for an unknown format."""
    return f", and seems to be {found.value}" if found else ""


_FOR_C = "`compile -o NAME.o` or save_object writes an object file and a header"
_PROMISES = {
    ".so .dll .dylib .pyd": f"a shared library: {_FOR_C}, which `cc -shared` links into one",
    ".a .lib": f"a static library: {_FOR_C}, and `ar` makes one of that",
    ".exe .c .cc .cpp .cxx .h .hpp .s .ll .bc": f"a program or its source: for C, {_FOR_C}",
    ".o .obj": f"an object file: {_FOR_C}",
    ".mlir .mlirbc": "MLIR: `export -o NAME.mlir` or save_mlir writes that, as text",
    ".rush": "a saved executable: `compile -o NAME.rush` or an executable's save writes one",
    ".pt2 .pt .pth .ckpt .pkl": "a file of PyTorch's, which Rushlight does not write",
    ".safetensors .npy .npz": "a file of tensors",
    ".onnx .tflite .gguf .vmfb .pte .wasm .py": "a format that Rushlight does not write",
}


class MisleadingNameWarning(UserWarning):
    """A file was written under another format's extension."""


def _suffix(path: Path) -> str:
    return Path(re.sub(r"(?<=\.so)(\.\d+)+$", "", path.name.lower())).suffix


def promises_linked_code(path: Path) -> bool:
    """Whether a name is that of a native library or program, neither of which Rushlight writes."""
    return _suffix(path) in (".so", ".dll", ".dylib", ".pyd", ".a", ".lib", ".exe")


def misnaming(path: Path, content: str, *suffixes: str) -> str | None:
    """Says why `path` would mislead as the name of `content`, which has these usual suffixes."""
    suffix = _suffix(path)
    for known, promise in _PROMISES.items():
        if suffix in known.split() and suffix not in suffixes:
            return f"end the name of {content} in {suffixes[0]}. {path} would pass for {promise}"
    return None


def warn_if_misnamed(path: Path, content: str, *suffixes: str, stacklevel: int) -> None:
    """Warn if the file's suffix promises another format. `stacklevel` counts from the caller."""
    if problem := misnaming(path, content, *suffixes):
        warnings.warn(problem, MisleadingNameWarning, stacklevel=stacklevel + 1)
