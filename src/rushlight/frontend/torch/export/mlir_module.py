"""The modules that torch-mlir's calls return: MLIR's own where its bindings are installed, and
otherwise text with the methods by which scripts get at it."""

from __future__ import annotations

import functools
import hashlib
import importlib
import io
import math
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rushlight.errors import UnsupportedError

_BINDINGS = ("torch_mlir", "iree.compiler")
_NEEDS_BINDINGS = "needs MLIR's Python bindings, from torch-mlir or iree-base-compiler"
_PRINTER = """large_elements_limit large_resource_limit enable_debug_info pretty_debug_info
    print_generic_op_form use_local_scope use_name_loc_as_prefix assume_verified"""
_POSITIONS = {
    "get_asm": f"binary {_PRINTER} skip_regions".split(),
    "print": f"{_PRINTER} file binary skip_regions".split(),
}
_STRING = r'"[^"\n]*"'
"""Our strings escape a quote by its code."""
_COMMENT = r"//[^\n]*"
_LOCATION = rf"(?m:^#loc\d+ = [^\n]*\n)| loc\((?:#loc\d+|{_STRING})\)"
_ELEMENTS = rf"dense<(?:{_STRING}|\[[^>]*)>(?= : tensor<((?:\d+x)*))"


def _contexts() -> Iterator[tuple[Any, Any]]:
    """The `ir` module of each package of bindings that is installed, with a new context."""
    for package in _BINDINGS:
        try:
            ir = importlib.import_module(f"{package}.ir")
        except ImportError:
            continue
        context = ir.Context()
        if package == "torch_mlir":  # It leaves its own dialects for the user to register.
            importlib.import_module("torch_mlir.dialects.torch").register_dialect(context)
            try:
                stablehlo = importlib.import_module("torch_mlir._mlir_libs._stablehlo")
            except ImportError:
                pass
            else:
                stablehlo.register_dialect(context)
        yield ir, context


def _parse(text: str) -> tuple[Any, Any]:
    """The first bindings that can read the text, and its module. Raises `UnsupportedError`."""
    problems = ""
    for ir, context in _contexts():
        try:
            return ir, ir.Module.parse(text, context)
        except ir.MLIRError as error:
            problems += f"\n{ir.__name__} cannot read it: {str(error)[:500]}"
    raise UnsupportedError(f"{_NEEDS_BINDINGS}{problems}")


def module_of(text: str) -> Any:
    """MLIR's own module, if bindings that can read the text are installed."""
    try:
        return _parse(text)[1]
    except UnsupportedError as error:
        if next(_contexts(), None):
            warnings.warn(f"the module is only text, since a real one {error}", stacklevel=3)
        return MlirModule(text)


class MlirModule(str):
    """A module's text. Its `operation` is MLIR's own, if bindings are installed."""

    @functools.cached_property
    def operation(self) -> Any:
        try:
            ir, module = _parse(self)
        except UnsupportedError as error:
            return _TextOperation(self.__text(), str(error))
        return _view_class(ir)(module, self.__text())

    def __text(self) -> str:
        return str.__str__(self)

    def __str__(self) -> str:
        """The module as it is now, after any passes that have run on its `operation`."""
        return str(self.operation) if "operation" in vars(self) else self.__text()

    __repr__ = __str__

    def __reduce__(self) -> tuple[Any, ...]:
        return MlirModule, (str(self),)

    @property
    def context(self) -> Any:
        return self.operation.context

    @property
    def body(self) -> Any:
        return self.operation.regions[0].blocks[0]

    def get_asm(self, *args: Any, **options: Any) -> Any:
        return self.operation.get_asm(*args, **options)

    def print(self, *args: Any, **options: Any) -> None:
        self.operation.print(*args, **options)

    def dump(self) -> None:
        self.print(file=sys.stderr)


def _named(method: str, args: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A printing method's options by name. One that MLIR lacks is left out, with a warning."""
    given = dict(zip(_POSITIONS[method], args, strict=False)) | {**options}
    if unknown := [name for name in given if name not in _POSITIONS[method]]:
        warnings.warn(f"{method} has no option {', '.join(unknown)}", stacklevel=3)
    return {name: x for name, x in given.items() if name not in unknown}


def _write(text: str | bytes, file: Any) -> None:
    stream: Any = file or (sys.stdout.buffer if isinstance(text, bytes) else sys.stdout)
    stream.write(text)


@functools.cache
def _view_class(ir: Any) -> Any:
    class ModuleOperation(ir.OpView):  # type: ignore[misc]
        """MLIR's own operation. Until a pass changes it or an option is given, it prints as our
        text, which has comments and which other versions of MLIR read too."""

        def __init__(self, module: Any, text: str) -> None:
            super().__init__(module.operation)
            self._module, self._text = module, text
            self._original = self._digest()

        def _digest(self) -> bytes:
            self._module.operation.write_bytecode(stream := io.BytesIO())
            return hashlib.sha256(stream.getbuffer()).digest()

        def get_asm(self, *args: Any, **options: Any) -> Any:
            given = _named("get_asm", args, options)
            if given.keys() - {"binary"} or self._digest() != self._original:
                return self._module.operation.get_asm(**given)
            return self._text.encode() if given.get("binary") else self._text

        def print(self, *args: Any, **options: Any) -> None:
            if isinstance(args[0] if args else options.get("state"), ir.AsmState):
                self._module.operation.print(*args, **options)
                return
            given = _named("print", args, options)
            file = given.pop("file", None)
            _write(self.get_asm(**given), file)

        def dump(self) -> None:
            self.print(file=sys.stderr)

        def __str__(self) -> str:
            return str(self.get_asm())

        __repr__ = __str__

    return ModuleOperation


class _TextOperation(str):
    """Stands for the operation where no bindings can read the text."""

    _why: str

    def __new__(cls, text: str, why: str = _NEEDS_BINDINGS) -> _TextOperation:
        self = super().__new__(cls, text)
        self._why = why
        return self

    def __repr__(self) -> str:
        return str(self)

    @property
    def operation(self) -> _TextOperation:
        return self

    def get_asm(self, *args: Any, **options: Any) -> str | bytes:
        given, text = _named("get_asm", args, options), str(self)
        binary, limit = given.pop("binary", False), given.pop("large_elements_limit", None)
        if limit is not None:
            text = _outside_strings(_ELEMENTS, functools.partial(_elided, limit), text)
        if not given.pop("enable_debug_info", True):
            text = _outside_strings(_LOCATION, lambda _: "", text)
        for name in ("large_resource_limit", "assume_verified"):  # Our text is all that they ask.
            given.pop(name, None)
        if refused := [name for name, x in given.items() if x]:
            warnings.warn(f"{', '.join(refused)} has no effect: it {self._why}", stacklevel=2)
        return text.encode() if binary else text

    def print(self, *args: Any, **options: Any) -> None:
        given = _named("print", args, options)
        file = given.pop("file", None)
        _write(self.get_asm(**given), file)

    def dump(self) -> None:
        self.print(file=sys.stderr)

    def verify(self) -> bool:
        raise UnsupportedError(f"verify {self._why}")

    def write_bytecode(self, file: Any, desired_version: int | None = None) -> None:
        raise UnsupportedError(f"write_bytecode {self._why}")

    @property
    def context(self) -> Any:
        raise UnsupportedError(f"a module's context {self._why}")

    @property
    def regions(self) -> Any:
        raise UnsupportedError(f"a module's body {self._why}")


def _outside_strings(pattern: str, change: Any, text: str) -> str:
    """Changes what matches, but not within the names that users chose."""

    def changed(found: re.Match[str]) -> str:
        return found[0] if found["kept"] else str(change(found))

    return re.sub(f"{pattern}|(?P<kept>{_STRING}|{_COMMENT})", changed, text)


def _elided(limit: int, found: re.Match[str]) -> str:
    count = math.prod(map(int, found[1].split("x")[:-1]))
    return "dense_resource<__elided__>" if count > limit else found[0]
