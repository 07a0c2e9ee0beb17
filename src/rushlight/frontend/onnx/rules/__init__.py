"""One rule for each of ONNX's ops. `registry.py` says how a rule is written."""

from rushlight.frontend.onnx.rules import (  # noqa: F401
    contraction,
    control,
    convolution,
    indexing,
    movement,
    normalisation,
    padding,
    pointwise,
    pooling,
    quantisation,
    quantised_layers,
    random,
    recurrent,
    reductions,
    resizing,
    shapes,
    signals,
)
