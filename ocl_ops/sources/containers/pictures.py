"""Image files that hold ids or measurements, whose numbers must be kept."""

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.codecs.image import open_picture
from ocl_ops.codecs.png import is_deep_png
from ocl_ops.fields.kinds import RUN_ROLES, Kind
from ocl_ops.sources.files import decode_png, open_mask
from ocl_ops.sources.voc.classes import pack_colours


def decode_map(data: bytes, kind: Kind) -> Array:
    """(H,W,C). A palette gives its indices. Ids have one channel: colours become 0xRRGGBB."""
    if is_deep_png(data):
        values = decode_png(data)
    else:
        holds_ids = kind.role in RUN_ROLES
        picture = open_mask(data) if holds_ids else open_picture(data, "corrupt mask", load=True)
        values = np.atleast_3d(np.asarray(picture, np.uint8 if picture.mode == "1" else None))
    if kind.role not in RUN_ROLES or values.shape[-1] == 1:
        return values
    if values.shape[-1] == 2 or (values[..., 1:3] == values[..., :1]).all():
        return values[..., :1]
    return pack_colours(values[..., :3])[..., None]
