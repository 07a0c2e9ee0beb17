"""What the caller decides about a module: its entry point, and the options of `to_mlir`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from rushlight.errors import InputError
from rushlight.ir import Array, Size


def _option(default: Any, kind: type, *dialects: str) -> Any:
    return field(default=default, metadata={"kind": kind, "dialects": dialects})


@dataclass(frozen=True)
class MlirOptions:
    donate: bool = _option(False, bool, "linalg", "stablehlo")
    """Whether to mark each mutated argument as the storage of its new value."""
    level: str | None = _option(None, str, "tosa")
    """The level that the module must fit. Without one, it fits 8k as far as it can."""
    drop_empty: bool = _option(False, bool, "tosa")
    """Whether to leave out the arguments and results that have no elements."""
    mesh: Mapping[str, int] | None = _option(None, Mapping, "stablehlo")
    """The size of each axis of the device mesh."""
    shardings: Mapping[str, Any] | None = _option(None, Mapping, "stablehlo")
    """A partition spec for each pattern of the names of arguments and weights."""
    bounded: bool = _option(False, bool, "stablehlo")
    """Whether dynamic sizes carry their bounds, and the module computes at those bounds."""
    version: str | None = _option(None, str, "stablehlo")
    """The version of StableHLO for which to write a portable artifact, in place of text."""

    @staticmethod
    def parse(dialect: str, given: Mapping[str, Any]) -> MlirOptions:
        known = {x.name: x for x in fields(MlirOptions)}
        for name, value in given.items():
            if name not in known:
                raise InputError(f"unknown option {name!r}; the options are {', '.join(known)}")
            kind, dialects = known[name].metadata["kind"], known[name].metadata["dialects"]
            if value is not known[name].default and not isinstance(value, kind):
                raise InputError(f"the option {name!r} takes a {kind.__name__}, not {value!r}")
            if value is not known[name].default and dialect not in dialects:
                raise InputError(f"the option {name!r} is for {' and '.join(dialects)} alone")
        if given.get("shardings") is not None and given.get("mesh") is None:
            raise InputError("shardings need a mesh, such as mesh={'model': 2}")
        if given.get("level") not in (None, "8k", "none"):
            raise InputError(f"unknown level {given['level']!r}; the levels are '8k' and 'none'")
        return MlirOptions(**given)


@dataclass(frozen=True)
class EntryPoint:
    """The function whose arguments are a graph's first inputs. The others are `constants`."""

    names: Sequence[Sequence[str]]
    """The names of each input, constants included. A tied weight has several."""
    constants: Sequence[Array] = ()
    guards: Mapping[Size, str] = field(default_factory=dict)
    """The constraints that a call must not make negative, each with its meaning."""
    aliases: Mapping[int, int] = field(default_factory=dict)
    """For each mutated argument's position, that of the result which is its new value."""
    name: str = "main"
    options: MlirOptions = field(default_factory=MlirOptions)

    @staticmethod
    def numbered(count: int, **settings: Any) -> EntryPoint:
        return EntryPoint([[f"x{k}"] for k in range(count)], **settings)

    @property
    def arguments(self) -> list[str]:
        return [x[0] for x in self.names[: len(self.names) - len(self.constants)]]
