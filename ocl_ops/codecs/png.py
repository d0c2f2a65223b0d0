"""Colour PNGs through FFmpeg, which takes half of Pillow's time, and keeps 16 bits whole."""

from ocl_ops.arrays import Array
from ocl_ops.errors import BadSample

_SIGNATURE, _BIT_DEPTH_AT = b"\x89PNG\r\n\x1a\n", 24
# Bit depth and colour type -> the FFmpeg format that holds it, and the channels to keep of that.
_FORMATS: dict[tuple[int, ...], tuple[str, slice]] = {
    (8, 2): ("rgb24", slice(3)),
    (8, 6): ("rgba", slice(4)),
    (16, 2): ("rgb48le", slice(3)),
    (16, 4): ("rgba64le", slice(0, 4, 3)),
    (16, 6): ("rgba64le", slice(4)),
}


def is_deep_png(data: bytes | memoryview) -> bool:
    """Whether a file is a PNG of 16 bits a channel."""
    return _pixel_type(data)[:1] == (16,)


def has_channels(data: bytes | memoryview) -> bool:
    """Whether a file is a PNG for `decode_channels`."""
    return _pixel_type(data) in _FORMATS


def decode_channels(data: bytes | memoryview) -> Array:
    """(H,W,C) uint8 or uint16, exactly as saved. Raises BadSample."""
    import av

    format_, channels = _FORMATS[_pixel_type(data)]
    decoder = av.CodecContext.create("png", "r")
    decoder.thread_count, decoder.options = 1, {"err_detect": "crccheck+explode"}
    try:
        [frame] = [*decoder.decode(av.Packet(data)), *decoder.decode(None)]
        return frame.to_ndarray(format=format_)[..., channels]
    except (av.FFmpegError, ValueError) as error:
        raise BadSample("corrupt image", str(error)) from error


def _pixel_type(data: bytes | memoryview) -> tuple[int, ...]:
    return tuple(data[_BIT_DEPTH_AT : _BIT_DEPTH_AT + 2]) if data[:8] == _SIGNATURE else ()
