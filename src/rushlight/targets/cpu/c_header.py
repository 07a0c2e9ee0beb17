"""C export: the interface of a compiled model, and the header that declares it."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rushlight.ir import Array, DType, Size, Symbol, TensorType
from rushlight.targets.cpu.machine import Machine

_FLOATS = {DType.f32: "float", DType.f64: "double", DType.f16: "uint16_t", DType.bf16: "uint16_t"}
_FLOATS |= {dtype: "uint8_t" for dtype in DType if dtype.is_float8}


@dataclass(frozen=True)
class Parameter:
    name: str
    type: TensorType
    is_written: bool = False


@dataclass(frozen=True)
class Api:
    """A model's C interface: from `inputs`, `state` and its weights to `outputs`, all dense."""

    name: str
    sizes: Mapping[Symbol, str]
    """Each symbol's name, which is that of an integer argument if the symbol is one."""
    guards: Mapping[Size, str]
    """Constraints that must not be negative, each with its meaning."""
    inputs: Sequence[Parameter]
    outputs: Sequence[Parameter]
    state: Sequence[Array]

    @property
    def prefix(self) -> str:
        """The prefix of every name that the object file exports."""
        word = _word(self.name)
        return word if word[:1].isalpha() and word != "rushlight" else f"model_{word}".rstrip("_")

    @property
    def shaped(self) -> list[Parameter]:
        """The outputs whose shapes the object works out for its caller."""
        return [x for x in self.outputs if x.type.rank and self.sizes]


def _word(name: str) -> str:
    return re.sub("[^A-Za-z0-9]+", "_", name).strip("_")


def _identifiers(prefix: str, names: Iterable[str]) -> list[str]:
    """Distinct C identifiers. The prefix keeps them clear of keywords and macros."""
    found: list[str] = []
    for name in names:
        found.append(f"{prefix}_{_word(name)}".rstrip("_"))
        while found[-1] in found[:-1]:
            found[-1] += f"_{len(found) - 1}"
    return found


def _parameter_names(prefix: str, parameters: Sequence[Parameter]) -> dict[Parameter, str]:
    return dict(zip(parameters, _identifiers(prefix, (x.name for x in parameters)), strict=True))


def _comment(text: str) -> str:
    """A C comment, escaped so that nothing in the text can end it, or the line."""
    plain = json.dumps(text)[1:-1].replace("*/", "*\\/").replace("/*", "/\\*")
    return f"/* {plain.replace('??', '? ?')} */"


def _element(dtype: DType) -> str:
    return "bool" if dtype is DType.bool else _FLOATS.get(dtype, f"{dtype.numpy_name}_t")


def _with_checksum(text: bytes) -> bytes:
    """Ends the comment on the first line with the CRC-32 of the whole text as it was."""
    return text.replace(b" */\n", b" Checksum: %08x */\n" % zlib.crc32(text), 1)


def is_generated(text: bytes) -> bool:
    """Whether `header` made this, and nothing but its line endings has changed since.

    The first release wrote no checksum, so its headers are known by their start and their end.
    """
    text = text.replace(b"\r\n", b"\n")
    if found := re.match(rb"([^\n]*) Checksum: [0-9a-f]{8}(?= \*/\n)", text):
        return _with_checksum(found[1] + text[found.end() :]) == text
    start = rb"/\* [^\n]*, compiled by Rushlight for [^\n]* -lpthread\. \*/\s+#ifndef RUSHLIGHT_\w+"
    end = rb"int threads\);\s+#ifdef __cplusplus\s+}\s+#endif\s+#endif\s*"
    return re.fullmatch(start + rb".*" + end, text, re.DOTALL) is not None


def header(api: Api, machine: Machine, state_bytes: int) -> str:
    cpu = f"{machine.cpu} ({machine.triple})"
    prefix, macro = api.prefix, api.prefix.upper()
    sizes = [f"const {prefix}_sizes *sizes"] * bool(api.sizes)
    inputs, outputs = _parameter_names("in", api.inputs), _parameter_names("out", api.outputs)
    lines = [
        _comment(f"{api.name}, compiled by Rushlight for {cpu}. {machine.abi.link_advice}"),
        f"#ifndef RUSHLIGHT_{macro}_H\n#define RUSHLIGHT_{macro}_H\n",
        "#include <stdbool.h>\n#include <stdint.h>\n",
        '#ifdef __cplusplus\nextern "C" {\n#endif\n',
    ]
    if api.sizes:
        lines += [_comment(f"requires {text}") for text in api.guards.values()]
        fields = zip(_identifiers("n", api.sizes.values()), api.sizes, strict=True)
        members = (f"  int64_t {name}; {_comment(symbol.name)}" for name, symbol in fields)
        lines += ["typedef struct {", *members, f"}} {prefix}_sizes;\n"]
    if api.shaped:
        lines += [
            "typedef struct {",
            *(f"  int64_t {outputs[x]}[{x.type.rank}];" for x in api.shaped),
            f"}} {prefix}_shapes;\n",
            f"void {prefix}_output_shapes({sizes[0]}, {prefix}_shapes *shapes);\n",
        ]
    if api.state:
        lines += [
            "/* The buffers that the model writes to. Reset them before the first run. */",
            f"#define {macro}_STATE_BYTES {state_bytes}",
            f"void {prefix}_reset(void *state);\n",
        ]
    tensors = (
        f"    {'const ' * (not x.is_written)}{_element(x.type.dtype)} *{name},"
        f" {_comment(f'{x.name}: {x.type}'.removeprefix(': '))}"
        for x, name in (*inputs.items(), *outputs.items())
    )
    lines += [
        "/* How large a workspace a run needs; or -1, if it would refuse these sizes. */",
        f"int64_t {prefix}_workspace_bytes({', '.join([*sizes, 'int threads'])});\n",
        "/* Returns NULL, or a constant text that says what went wrong. Tensors are dense and in",
        "   row-major order, and one that is written to overlaps no other. If the workspace is",
        "   NULL, one is allocated. Calls that share no workspace or state may run at once. */",
        f"const char *{prefix}_run(",
        *(f"    {x}," for x in sizes),
        *tensors,
        *["    void *state,"] * bool(api.state),
        "    void *workspace, int64_t workspace_bytes, int threads);\n",
        "#ifdef __cplusplus\n}\n#endif\n#endif\n",
    ]
    return _with_checksum("\n".join(lines).encode()).decode()
