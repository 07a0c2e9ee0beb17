"""The decompositions of PyTorch's that we use. Each is tested against eager, like a rule."""

from collections.abc import Callable
from typing import Any

import torch

from rushlight.errors import UnsupportedError
from rushlight.frontend import compat
from rushlight.frontend.aliasing import Alias, Functionaliser, Storage
from rushlight.frontend.compat import OpOverload
from rushlight.frontend.recorder import Recorder
from rushlight.frontend.trace import (
    Call,
    CannotTraceError,
    Tensor,
    as_python_call,
    leaves,
    map_leaves,
)

_POINTWISE = """
    addcdiv addcmul deg2rad heaviside isneginf isposinf ldexp lerp logaddexp logaddexp2 logit
    logit_backward nan_to_num rad2deg sinc special_entr special_xlog1py xlogy
"""
_ACTIVATIONS = """
    _prelu_kernel _prelu_kernel_backward celu elu elu_backward glu glu_backward hardshrink
    hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward
    leaky_relu leaky_relu_backward log_sigmoid_backward log_sigmoid_forward mish
    native_dropout_backward softplus softplus_backward softshrink threshold
"""
_REDUCTIONS = """
    _euclidean_dist addmv addr aminmax count_nonzero dist dot linalg_cross linalg_vector_norm
    logsumexp mv nansum norm renorm trace vdot
"""
_NORMALISATION = """
    _native_batch_norm_legit_functional _weight_norm_interface native_batch_norm_backward
    native_group_norm_backward native_layer_norm_backward
"""
_LOSSES = """
    binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss huber_loss_backward
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss
    soft_margin_loss_backward
"""
_MOVEMENT = """
    affine_grid_generator channel_shuffle grid_sampler_2d rot90
    block_diag split_with_sizes_copy unbind_copy
    alias_copy diagonal_copy expand_copy narrow_copy permute_copy squeeze_copy t_copy transpose_copy
    unfold_copy unsqueeze_copy view_copy
"""
_ALLOWED = frozenset(
    (_POINTWISE + _ACTIVATIONS + _REDUCTIONS + _NORMALISATION + _LOSSES + _MOVEMENT).split()
)


def decomposition_for(op: OpOverload) -> Callable[..., Any] | None:
    if op.namespace == "aten" and "upsample" in op.name():
        return None  # PyTorch traces these into pieces that pick and round unlike its kernels.
    if compat.is_composite(op):
        return op.decompose
    allowed = op.namespace == "aten" and op.overloadpacket.__name__ in _ALLOWED
    random = torch.Tag.nondeterministic_seeded in op.tags
    return compat.decomposition(op) if allowed and not random else None


def decompose(
    function: Callable[..., Any], call: Call, recorder: Recorder
) -> tuple[list[Call], list[Tensor | None] | None]:
    """The calls that a decomposition makes, and their results; None if it does not apply."""
    args = as_python_call(call.op, call.args)
    metas = map_leaves(lambda x: x.meta if isinstance(x, Tensor) else x, args)
    operands = [Alias(Storage(x)) for x in leaves(args) if isinstance(x, Tensor)]
    functionaliser = Functionaliser()
    functionaliser.source = call.source
    try:
        with compat.without_autocast():
            recipe = recorder.recipe(function, *metas)
        # Strides do not survive into the Graph, so a decomposition must not lean on them.
        strided = any("as_strided" in step.op.name() for step in recipe.steps)
        if recipe.result is NotImplemented or strided:
            return [], None
        aliases = leaves(functionaliser.follow(recipe, operands))
    except CannotTraceError:
        return [], None
    if any(operand.storage.written for operand in operands):
        raise UnsupportedError(
            f"{call.op} at {call.source} cannot stay whole: it writes to a tensor"
        )
    results = [alias and functionaliser.read(alias) for alias in aliases]
    return functionaliser.calls, results
