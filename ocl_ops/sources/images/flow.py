"""Optical flow files: Middlebury's .flo, and KITTI's 16-bit PNG."""

import struct

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.codecs.image_files import decode_values
from ocl_ops.errors import BadSample

FLOW_SUFFIXES = (".flo", ".png")
_HEADER = struct.Struct("<4sii")
_UNKNOWN = 1e9  # Middlebury marks a pixel without flow by a larger value.


def read_flow(data: bytes) -> tuple[Array, Array]:
    """(H,W,2) float32 pixels along x and y, 0 where unknown; and (H,W,1) bool, true where known."""
    flow, known = _from_png(data) if data.startswith(b"\x89PNG") else _from_flo(data)
    return np.where(known, flow, np.float32(0)), known


def _from_flo(data: bytes) -> tuple[Array, Array]:
    if len(data) < _HEADER.size or not data.startswith(b"PIEH"):
        raise BadSample("corrupt flow", "it is neither a .flo file nor a PNG")
    _, width, height = _HEADER.unpack_from(data)
    needed = _HEADER.size + 8 * width * height
    if min(width, height) < 1 or len(data) != needed:
        raise BadSample("corrupt flow", f"{height} x {width} takes {needed} bytes, not {len(data)}")
    flow = np.frombuffer(data, "<f4", offset=_HEADER.size).reshape(height, width, 2)
    return flow, (np.abs(flow) < _UNKNOWN).all(axis=2, keepdims=True)


def _from_png(data: bytes) -> tuple[Array, Array]:
    values = decode_values(data)
    if values.dtype != np.uint16 or values.shape[2] != 3:
        raise BadSample("corrupt flow", "a flow PNG is 16-bit RGB; this may be a picture of flow")
    return (values[..., :2].astype(np.float32) - 2**15) / 64, values[..., 2:] > 0
