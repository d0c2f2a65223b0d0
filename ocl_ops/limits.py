"""The most that one input may ask for. Past these, it is refused before the memory is taken."""

from ocl_ops.errors import BadSample

# 13,000 x 13,000 fits. Pillow stops a little above this.
MAX_PIXELS = 175_000_000
# One file, record or archive member, once unpacked. Protocol buffers end at 2 GiB.
MAX_BYTES = 1 << 30


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise BadSample("too many pixels", f"{height} x {width} is more than {MAX_PIXELS:,}")


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise BadSample("too large", f"it takes more than {MAX_BYTES:,} bytes")
