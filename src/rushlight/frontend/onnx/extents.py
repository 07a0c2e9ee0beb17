"""Plain forms of slices' lengths. One that repeats its axis's size doubles with each layer."""

import functools
from collections.abc import Sequence

from rushlight import ops
from rushlight.ir import Shape, Size, Value, sizes
from rushlight.ir.sizes import Max, Min


def _length(size: Size) -> int:
    return len(str(size))


def _excess(size: Size) -> Size:
    """`max(size, 0)`, where `max(max(n, 0) - k, 0)` is `max(n - k, 0)`."""
    for atom in _clamps(size):
        if isinstance(atom, Max):
            for kept, other in ((atom.left, atom.right), (atom.right, atom.left)):
                if sizes.known_le(size - atom + other, 0):
                    return sizes.maximum(size - atom + kept, 0)
    return sizes.maximum(size, 0)


def _clamps(size: Size) -> list[Min | Max]:
    """The terms that are a lone minimum or maximum."""
    alone = (atoms[0] for atoms, scale in sizes.terms(size) if len(atoms) == scale == 1)
    return [atom for atom in alone if isinstance(atom, Min | Max)]


def difference(start: Size, end: Size) -> Size:
    """`max(end - start, 0)`. Where clamps nest, the axis's size is written once if it can be."""
    plain = sizes.maximum(end - start, 0)
    forms = [plain]
    depth = sum(isinstance(x, Min | Max) for x in sizes.operations(start))
    if isinstance(start, Min | Max) and depth > 1:
        pairs = (start.left, start.right), (start.right, start.left)
        if isinstance(start, Min):  # A bound that lies beyond the end makes no difference.
            forms += [_excess(end - a) for a, b in pairs if sizes.known_le(end, b)]
        else:
            forms.append(_excess(sizes.minimum(end - start.left, end - start.right)))
    return min(forms, key=_length)


def cancelled(total: Size) -> Size:
    """The sum of the lengths of slices, in which `min(n, k) + max(n - k, 0)` is `n`."""

    def rewritten(size: Size, atom: Min | Max) -> Size:
        pairs = (atom.left, atom.right), (atom.right, atom.left)
        forms = [size - atom + a - _excess(a - b) for a, b in pairs if isinstance(atom, Min)]
        return min([size, *forms], key=_length)

    return functools.reduce(rewritten, _clamps(total), total)


def stretchable(x: Value, others: Sequence[Shape]) -> Value:
    """`x`, ready to broadcast against these shapes. `y[:1]` has the length `min(1, n)`, which must
    be 1 if it meets a longer one."""
    shape = [*x.shape]
    for k in range(-x.rank, 0):
        met = (other[k] for other in others if len(other) >= -k)
        if sizes.known_le(shape[k], 1) and not all(sizes.known_le(n, 1) for n in met):
            shape[k] = shape[k] if isinstance(shape[k], int) else 1
    return ops.shape_cast(x, shape)
