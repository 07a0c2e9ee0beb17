"""The rules that turn ATen ops into primitives. Importing a module registers its rules."""

from rushlight.frontend.rules import (  # noqa: F401
    contraction,
    factories,
    indexing,
    movement,
    normalisation,
    pointwise,
    pooling,
    reductions,
)
from rushlight.frontend.rules.registry import RULES

__all__ = ["RULES"]
