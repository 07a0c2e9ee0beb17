"""Turns a mesh and partition specs, as JAX has them, into the text of XLA's shardings."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rushlight.errors import InputError
from rushlight.ir import Array, Graph, Shape
from rushlight.targets.mlir.emitter import Emitter
from rushlight.targets.mlir.options import EntryPoint
from rushlight.targets.mlir.printer import listed, string
from rushlight.targets.mlir.sizes import MlirTensor

Spec: TypeAlias = tuple[tuple[str, ...], ...]
"""For each axis of a tensor, the mesh axes that split it, from major to minor."""
REPLICATED = "{replicated}"


@dataclass(frozen=True)
class Mesh:
    """Devices are numbered in row-major order of the axes."""

    axes: Mapping[str, int]

    def __post_init__(self) -> None:
        for name, size in self.axes.items():
            if not isinstance(name, str) or type(size) is not int or size < 1:
                raise InputError(
                    f"a mesh maps the names of axes to positive integers, not {name!r} to {size!r}"
                )

    @property
    def devices(self) -> int:
        return math.prod(self.axes.values())

    def tiles(self, spec: Spec) -> list[int]:
        """Into how many parts each axis is split."""
        return [math.prod(self.axes[name] for name in names) for names in spec]

    def sharding(self, spec: Spec) -> str:
        tiles, names = self.tiles(spec), list(self.axes)
        copies = self.devices // math.prod(tiles)
        if copies == self.devices:
            return REPLICATED
        order = [names.index(name) for each in spec for name in each]
        order += [axis for axis in range(len(names)) if axis not in order]
        devices = np.arange(self.devices).reshape([*self.axes.values()]).transpose(order)
        grid, ids = (",".join(map(str, x)) for x in (tiles + [copies] * (copies > 1), devices.flat))
        return f"{{devices=[{grid}]{ids}{' last_tile_dim_replicate' * (copies > 1)}}}"

    def spec(self, pattern: Any, given: Any) -> Spec:
        """A user's spec, checked."""
        if not isinstance(pattern, str):
            raise InputError(f"the keys of shardings are patterns of names, not {pattern!r}")
        if isinstance(given, str | set | Mapping) or not isinstance(given, Iterable):
            raise InputError(
                f"the sharding of {pattern!r} must be a tuple with a mesh axis, a tuple of them or"
                f" None for each of the tensor's axes, not {given!r}"
            )
        spec = tuple(
            () if x is None else tuple(x) if isinstance(x, tuple | list) else (x,) for x in given
        )
        used = [name for names in spec for name in names]
        for name in used:
            if not isinstance(name, str) or name not in self.axes:
                raise InputError(
                    f"the sharding of {pattern!r} names {name!r}, which is not an axis of the mesh"
                    f" {dict(self.axes)}"
                )
            if used.count(name) > 1:
                raise InputError(f"the sharding of {pattern!r} uses the mesh axis {name!r} twice")
        return spec


def input_specs(
    mesh: Mesh, given: Mapping[Any, Any], names: Sequence[Sequence[str]], shapes: Sequence[Shape]
) -> dict[int, Spec]:
    """The spec of each input that a pattern matches. Its exact name goes before any other
    pattern, and otherwise the first one wins."""
    specs = {pattern: mesh.spec(pattern, spec) for pattern, spec in given.items()}
    found: dict[int, Spec] = {}
    used: set[str] = set()
    overruled: dict[str, str] = {}
    for position, (own, shape) in enumerate(zip(names, shapes, strict=True)):
        matching = [x for x in specs if x in own]
        matching += [x for x in specs if any(fnmatch.fnmatchcase(name, x) for name in own)]
        if matching:
            spec = specs[first := matching[0]]
            _check_fit(mesh, spec, shape, f"the sharding of {first!r} does not fit {own[0]}")
            found[position] = spec
            used.update(x for x in matching if specs[x] == spec)
            overruled |= dict.fromkeys(matching, f"{first!r} shards {own[0]} otherwise")
    for pattern in specs:
        if pattern not in overruled:
            some = ", ".join(own[0] for own in names[:8]) + ", ..." * (len(names) > 8)
            raise InputError(
                f"the pattern {pattern!r} matches no argument or weight; they are {some}"
            )
        if pattern not in used:
            raise InputError(f"the pattern {pattern!r} never applies: {overruled[pattern]}")
    return found


def _check_fit(mesh: Mesh, spec: Spec, shape: Shape, problem: str) -> None:
    if len(spec) != len(shape):
        raise InputError(f"{problem}: it is for rank {len(spec)}, and the shape is {[*shape]}")
    for axis, (size, tiles) in enumerate(zip(shape, mesh.tiles(spec), strict=True)):
        if isinstance(rest := size % tiles, int) and rest:
            raise InputError(
                f"{problem}: {tiles} devices do not divide axis {axis}, whose size is {size}"
            )


class Sharded(Emitter):
    """The part of the StableHLO emitter that marks where inputs and results lie."""

    def place(self, graph: Graph, entry: EntryPoint) -> Collection[int]:
        mesh, shapes = Mesh(self.options.mesh or {}), [x.shape for x in graph.inputs]
        specs = input_specs(mesh, self.options.shardings or {}, entry.names, shapes)
        self._shardings = {position: mesh.sharding(spec) for position, spec in specs.items()}
        splits = (
            pair for k, x in specs.items() for pair in zip(shapes[k], mesh.tiles(x), strict=True)
        )
        remainders = dict.fromkeys(size % tiles for size, tiles in splits)
        self.b.module.comments += [
            f"requires {x} == 0, for a sharding" for x in remainders if x != 0
        ]
        return self._shardings.keys()

    def _sharding(self, position: int | None) -> list[str]:
        """The attribute that lays a tensor out as an input is, or else whole on each device."""
        sharding = REPLICATED if position is None else self._shardings.get(position, REPLICATED)
        return [f"mhlo.sharding = {string(sharding)}"] * (self.options.mesh is not None)

    def weight(self, position: int, array: Array) -> MlirTensor:
        x = self.constant(array)
        if position not in self._shardings:
            return x
        notes = listed(['call_target_name = "Sharding"', *self._sharding(position)])
        call = f'"stablehlo.custom_call"({x}) {{{notes}}} : ({x.type}) -> {x.type}'
        return self.tensor(self.b.op(call, x.type), x.dtype, x.shape)

    def argument_attributes(
        self, entry: EntryPoint, arguments: Sequence[MlirTensor]
    ) -> list[list[str]]:
        marks = super().argument_attributes(entry, arguments)
        return [self._sharding(k) + each for k, each in enumerate(marks)]

    def result_attributes(self, entry: EntryPoint, count: int) -> list[list[str]]:
        replaced = {result: argument for argument, result in entry.aliases.items()}
        return [self._sharding(replaced.get(k)) for k in range(count)]
