"""A picture of one batch, with its boxes, masks and padding."""

import colorsys
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ocl_ops.batching.normalization import Normalization

_MOST_TILES, _TILE_SIDE, _GAP, _CAPTION = 16, 400, 8, 18
_MASK_OPACITY = 0.5


def save_preview(
    batch: Mapping[str, Any], path: Path, class_names: Mapping[int, str], normalize: Any = None
) -> None:
    """Draw up to 16 images of a batch. `normalize` is what its Stream was given."""
    count = min(len(batch["__key__"]), _MOST_TILES)
    tiles = [_tile(batch, index, class_names, normalize) for index in range(count)]
    columns = math.ceil(math.sqrt(count))
    width, height = tiles[0].width + _GAP, tiles[0].height + _GAP + _CAPTION
    size = columns * width + _GAP, math.ceil(count / columns) * height + _GAP
    sheet = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for index, tile in enumerate(tiles):
        x, y = _GAP + index % columns * width, _GAP + index // columns * height
        sheet.paste(tile, (x, y))
        draw.text((x, y + tile.height + 2), batch["__key__"][index], "black", font)
    sheet.save(path)


def _tile(
    batch: Mapping[str, Any], index: int, class_names: Mapping[int, str], normalize: Any
) -> Image.Image:
    def own(name: str) -> Any:
        return batch[name][index].numpy(force=True)

    pixels = own("image").transpose(1, 2, 0).astype(np.float32)
    if normalize is not None:
        mean, std = Normalization.of(normalize)
        pixels = (pixels * std + mean) * 255
    y, x = np.indices(pixels.shape[:2], sparse=True)
    padding = (y >= own("image_size")[0]) | (x >= own("image_size")[1])
    pixels[padding] = np.where((x + y) // 6 % 2, 70, 110)[padding, None]

    objects = range(int(own("instance_valid").sum()) if "instance_valid" in batch else 0)
    for k in objects if "instance_mask" in batch else []:
        covered = own("instance_mask")[k] != 0
        pixels[covered] += _MASK_OPACITY * (_colour(k) - pixels[covered])

    scale = _TILE_SIDE / max(padding.shape)
    size = max(round(padding.shape[1] * scale), 1), max(round(padding.shape[0] * scale), 1)
    tile = Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)).resize(size)
    draw, font = ImageDraw.Draw(tile), ImageFont.load_default(13)
    for k in objects if "instance_bbox" in batch else []:
        box = (own("instance_bbox")[k] * scale).tolist()
        draw.rectangle(box, outline=_colour(k), width=2)
        if "instance_category" in batch:
            category = int(own("instance_category")[k])
            name, corner = class_names.get(category, str(category)), (box[0] + 2, box[1])
            draw.rectangle(draw.textbbox(corner, name, font, stroke_width=2), _colour(k))
            draw.text(corner, name, "black", font)
    return tile


def _colour(number: int) -> tuple[int, ...]:
    hue = number * 0.618 % 1  # The golden ratio keeps neighbours apart.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.75, 1))
