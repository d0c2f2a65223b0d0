"""PNG files that hold measurements, such as depth or flow, rather than a picture."""

import numpy as np

from ocl_ops.errors import BadSample
from ocl_ops.fields.image import open_picture
from ocl_ops.fields.types import Array

_BIT_DEPTH_AT, _COLOUR_TYPE_AT = 24, 25
# PNG's colour type -> the FFmpeg format that holds it, and the channels to keep of that.
_DEEP_FORMATS = {2: ("rgb48le", [0, 1, 2]), 4: ("rgba64le", [0, 3]), 6: ("rgba64le", [0, 1, 2, 3])}


def decode_png(data: bytes) -> Array:
    """(H,W,C) uint8 or uint16, exactly as saved; a palette gives its indices. Raises BadSample."""
    picture = open_picture(data, "corrupt image")
    if picture.format != "PNG":
        raise BadSample("corrupt image", f"it is {picture.format}, not PNG")
    if data[_BIT_DEPTH_AT] == 16 and data[_COLOUR_TYPE_AT] in _DEEP_FORMATS:
        return _decode_deep_colour(data)
    values: Array = np.atleast_3d(np.asarray(open_picture(data, "corrupt image", load=True)))
    return values.astype(np.uint16 if data[_BIT_DEPTH_AT] == 16 else np.uint8)


def _decode_deep_colour(data: bytes) -> Array:
    """Pillow keeps only the upper 8 bits of these."""
    import av

    format_, channels = _DEEP_FORMATS[data[_COLOUR_TYPE_AT]]
    decoder = av.CodecContext.create("png", "r")
    decoder.thread_count, decoder.options = 1, {"err_detect": "crccheck+explode"}
    try:
        [frame] = [*decoder.decode(av.Packet(data)), *decoder.decode(None)]
    except (av.FFmpegError, ValueError) as error:
        raise BadSample("corrupt image", str(error)) from error
    return frame.to_ndarray(format=format_).take(channels, axis=2)
