"""Check that a file's `bbox` is x, y, width, height, by its own polygons, masks and areas."""

from contextlib import suppress
from math import isclose

from ocl_ops.errors import BadSample, SourceError
from ocl_ops.sources.boxes import closest_format
from ocl_ops.sources.coco.annotation import parse_annotations
from ocl_ops.sources.coco.document import Document, id_text
from ocl_ops.sources.coco.masks import outline_bounds

_IMAGES_TRIED = 32


def check_box_format(document: Document) -> None:
    images = [each for each in document.images if id_text(each.id) in document.annotations]
    boxes, bounds, sizes = [], [], []
    for image in images[:: len(images) // _IMAGES_TRIED + 1]:
        with suppress(BadSample):  # It is set aside when it is read.
            for each in parse_annotations(document.annotations[id_text(image.id)].unpack()):
                if not each.bbox or len(each.bbox) != 4 or not max(map(abs, each.bbox)) < 1e30:
                    continue
                x, y, w, h = each.bbox
                as_corners = isclose(each.area or 0, (w - x) * (h - y) or -1, rel_tol=0.01)
                as_corners &= not isclose(each.area or 0, w * h, rel_tol=0.01)
                by_area = (x, y, w, h) if as_corners else (x, y, x + w, y + h)
                boxes.append(each.bbox)
                bounds.append(outline_bounds(each.segmentation) or by_area)
                sizes.append(image.size or (1, 1))
    if boxes and (shown := closest_format(boxes, bounds, sizes, "xywh")) != "xywh":
        raise SourceError(
            f"The boxes in {document.file} are not COCO's x, y, width, height: their masks or "
            f"areas show them to be {shown}. Pass box_format={shown!r} (--box-format)."
        )
