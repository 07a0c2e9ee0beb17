"""ONNX's element types and tensors, as the Graph's."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from rushlight.frontend.onnx.external import Folder, is_external
from rushlight.ir import Array, DType


class RefusalError(Exception):
    """A node is valid ONNX that Rushlight cannot compile. The message completes "Op with ..."."""


class InvalidError(Exception):
    """A node breaks ONNX's rules. The message says how."""


DTYPES: dict[int, DType] = {
    TensorProto.BOOL: DType.bool,
    TensorProto.INT8: DType.i8,
    TensorProto.INT16: DType.i16,
    TensorProto.INT32: DType.i32,
    TensorProto.INT64: DType.i64,
    TensorProto.UINT8: DType.u8,
    TensorProto.UINT16: DType.u16,
    TensorProto.UINT32: DType.u32,
    TensorProto.UINT64: DType.u64,
    TensorProto.FLOAT8E4M3FN: DType.f8e4m3fn,
    TensorProto.FLOAT8E4M3FNUZ: DType.f8e4m3fnuz,
    TensorProto.FLOAT8E5M2: DType.f8e5m2,
    TensorProto.FLOAT8E5M2FNUZ: DType.f8e5m2fnuz,
    TensorProto.FLOAT16: DType.f16,
    TensorProto.BFLOAT16: DType.bf16,
    TensorProto.FLOAT: DType.f32,
    TensorProto.DOUBLE: DType.f64,
}
ELEMENT_TYPES = {dtype: number for number, dtype in DTYPES.items()}
NARROW: dict[int, DType] = {TensorProto.INT4: DType.i8, TensorProto.UINT4: DType.u8}
"""The types of less than a byte that a model's constants may have, and what holds them."""


def type_name(element_type: int) -> str:
    is_known = element_type in TensorProto.DataType.values()
    return TensorProto.DataType.Name(element_type).lower() if is_known else f"type {element_type}"


def dtype_of(element_type: int) -> DType:
    if element_type not in DTYPES:
        raise RefusalError(f"tensors of {type_name(element_type)}")
    return DTYPES[element_type]


def array_of(tensor: TensorProto | onnx.SparseTensorProto, folder: Folder | None) -> Array:
    """A tensor's values, with a narrow type widened to a byte. `folder` has any external data."""
    if isinstance(tensor, onnx.SparseTensorProto):
        values, places = array_of(tensor.values, folder), array_of(tensor.indices, folder)
        try:
            dense = np.zeros([*tensor.dims], values.dtype)
            flat = np.ravel_multi_index((*places.T,), dense.shape) if places.ndim > 1 else places
            dense.reshape(-1)[flat] = values
        except (ValueError, IndexError, TypeError) as error:
            raise InvalidError(f"{tensor.values.name!r} cannot be read: {error}") from None
        return dense
    dtype = NARROW.get(tensor.data_type) or dtype_of(tensor.data_type)
    try:
        if folder and is_external(tensor):
            if tensor.data_type in DTYPES:  # It may be too large for a TensorProto.
                return folder.bytes_of(tensor).view(dtype.numpy).reshape([*tensor.dims])
            tensor = folder.loaded(tensor)
        return numpy_helper.to_array(tensor).astype(dtype.numpy, copy=False)
    except ValueError as error:
        raise InvalidError(f"the tensor {tensor.name!r} cannot be read: {error}") from None
