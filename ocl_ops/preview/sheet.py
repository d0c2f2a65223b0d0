"""A contact sheet of samples, with their boxes, masks, names and padding."""

import colorsys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ocl_ops.arrays import Array, Sample, as_array
from ocl_ops.fields.kinds import IGNORE, KEY
from ocl_ops.render.normalization import Normalization

_WIDTH, _TILE_SIDE, _GAP, _LINE = 1240, 300, 8, 20
_MOST_SAMPLES, _MOST_FRAMES = 16, 4
_MASK_OPACITY, _LEAST_SCORE = 0.5, 0.3
# The first of these that a sample has is painted over its image.
_MAPS = (
    "prediction",
    "instance_mask",
    "segmentation_mask",
    "mask",
    "class_map",
    "segmentations",
    "flow",
)
_OBJECT_FIELDS = ("instance_bbox", "instance_mask", "instance_keypoints")
_FONT = ImageFont.load_default(13)


# A sample's key, and its arrays in the layout of one row of a batch: channels first.
Shown = tuple[str, dict[str, Array]]


def samples_of_batch(batch: Mapping[str, Any]) -> Iterator[Shown]:
    for index, key in enumerate(batch[KEY][:_MOST_SAMPLES]):
        yield key, {n: as_array(v[index]) for n, v in batch.items() if getattr(v, "ndim", 0)}


def as_in_batch(sample: Sample) -> Shown:
    """A sample that has an `image`, as `ocl_ops.samples` gives it."""
    own = {n: np.asarray(v) for n, v in sample.items() if hasattr(v, "ndim")}
    size = own["image"].shape[-3:-1]
    for name in ("image", *_MAPS):
        if name in own and own[name].shape[-3:-1] == size:
            has_channels = name in ("image", "flow") or own[name].shape[-1] > 1
            own[name] = np.moveaxis(own[name], -1, -3) if has_channels else own[name][..., 0]
    count = max((len(own[name]) for name in _OBJECT_FIELDS if name in own), default=0)
    own |= {"image_size": np.array(size), "instance_valid": np.ones(count, bool)}
    if own["image"].ndim == 4:
        own["frame_valid"] = np.ones(len(own["image"]), bool)
    return sample[KEY], own


def contact_sheet(
    sections: Sequence[tuple[str, Iterable[Shown]]],
    class_names: Mapping[int, str],
    normalize: Any = None,
    side: int = _TILE_SIDE,
) -> Image.Image:
    """Each section's title and samples. `normalize` is what their Stream was given."""
    texts, tiles, y = [], [], _GAP
    for title, samples in sections:
        texts.append(((_GAP, y), title))
        x, y, height = _GAP, y + _LINE * bool(title), 0
        for caption, own in (still for each in samples for still in _stills(*each, class_names)):
            tile = _tile(own, class_names, normalize, side)
            if x + tile.width + _GAP > _WIDTH:
                x, y, height = _GAP, y + height, 0
            tiles.append((tile, (x, y)))
            while _FONT.getlength(caption) > tile.width:
                caption = caption[1:]
            texts.append(((x, y + tile.height + 1), caption))
            x, height = x + tile.width + _GAP, max(height, tile.height + _LINE)
        y += height + _GAP
    sheet = Image.new(
        "RGB", (tiles[0][0].width + 2 * _GAP if len(tiles) == 1 else _WIDTH, y), "white"
    )
    for tile, corner in tiles:
        sheet.paste(tile, corner)
    for corner, text in texts:
        ImageDraw.Draw(sheet).text(corner, text, "black", _FONT)
    return sheet


def _stills(key: str, own: dict[str, Array], class_names: Mapping[int, str]) -> Iterator[Shown]:
    """A caption and the arrays of an image, or of a few frames of a clip."""
    if "label" in own and not own["label"].ndim:
        key = f"{key}: {_name_of(int(own['label']), class_names)}"
    if "frame_valid" not in own:
        yield key, own
        return
    length = len(own["frame_valid"])
    for time in np.unique(np.linspace(0, length - 1, _MOST_FRAMES).round().astype(int)):
        frame = dict(own)
        for name in ("image", *_MAPS):
            if name in own and own[name].ndim > (2 if name == "class_map" else 3):
                frame[name] = own[name].take(time, int(name == "instance_mask"))
        frame["image_size"] = own["image_size"] * own["frame_valid"][time]
        yield f"{key}, frame {time}", frame


def _as_rgb(image: Array, normalize: Any) -> Array:
    """(C,H,W) of any type -> (H,W,3) uint8. Values of no known range are stretched."""
    pixels = image.transpose(1, 2, 0)
    if normalize is not None:
        mean, std = np.array(Normalization.of(normalize), np.float32)
        pixels = pixels * std + mean
    pixels = pixels[..., [0, 1, 2] if len(image) >= 3 else [0, 0, 0]]
    if pixels.dtype == np.uint8:
        return pixels
    pixels = np.nan_to_num(pixels.astype(np.float32))
    low, high = pixels.min(), pixels.max()
    if low < -0.01 or high > 1.01:
        pixels = (pixels - low) / max(high - low, 1e-6)
    rgb: Array = (pixels * 255).round().clip(0, 255).astype(np.uint8)
    return rgb


def _tile(
    own: dict[str, Array], class_names: Mapping[int, str], normalize: Any, side: int
) -> Image.Image:
    shape = own["image"].shape[1:]
    scale = side / max(shape)
    size = max(round(shape[1] * scale), 1), max(round(shape[0] * scale), 1)
    rows, columns = (
        ((np.arange(n) + 0.5) * m / n).astype(int) for n, m in zip(size[::-1], shape, strict=True)
    )

    pixels = np.array(Image.fromarray(_as_rgb(own["image"], normalize)).resize(size), np.float32)
    shown = own.get("instance_valid", np.zeros(0, bool))
    objects = np.flatnonzero(shown & (own.get("instance_score", 1) >= _LEAST_SCORE))
    if "prediction" in own and own["prediction"].ndim == 3 and own["prediction"].shape[1:] != shape:
        cells = _stretched(own["prediction"], own["image_size"], shape, (rows, columns))
        _paint(pixels, "prediction", cells, objects)
    for name in (name for name in _MAPS if name in own and own[name].shape[-2:] == shape):
        if _paint(pixels, name, own[name][..., rows, :][..., columns], objects):
            break
    y, x = np.arange(len(rows))[:, None], np.arange(len(columns))
    padding = (rows[:, None] >= own["image_size"][0]) | (columns >= own["image_size"][1])
    pixels[padding] = np.where((x + y) // 5 % 2, 70, 120)[padding, None]

    tile = Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
    for k in objects:
        _outline(ImageDraw.Draw(tile), own, int(k), scale, class_names)
    return tile


def _stretched(values: Array, size: Array, padded: Sequence[int], at: Sequence[Array]) -> Array:
    """A padded, strided (C,h,w) map's cells at these rows and columns of its image."""
    filled = np.asarray(values.any(axis=0))
    for axis, (length, most, pixels) in enumerate(zip(size, padded, at, strict=True)):
        # A batch does not give a map's own size. Zeros beyond its image's share are padding.
        last = np.flatnonzero(filled.any(axis=1 - axis)).max(initial=0)
        cells = max(last + 1, filled.shape[axis] * length // most)
        values = values.take(pixels * cells // max(length, 1), axis + 1, mode="clip")
    return values


def _paint(pixels: Array, name: str, values: Array, objects: Array) -> bool:
    """Tint (h,w,3) pixels by a label map, planes, class scores or flow. False if it is blank."""
    if name == "flow":
        turn, length = np.arctan2(values[1], values[0]) / (2 * np.pi) % 1, np.hypot(*values)
        hsv = np.stack([turn, length / max(length.max(), 1e-6), np.ones_like(turn)], axis=-1)
        colours = Image.frombytes("HSV", turn.shape[::-1], (hsv * 255).astype(np.uint8).tobytes())
        pixels += _MASK_OPACITY * (np.array(colours.convert("RGB")) - pixels)
        return True
    if name == "prediction" and values.ndim == 3:
        values = values.argmax(axis=0) if len(values) > 1 else values[0] > values.mean()
    if values.ndim == 2:
        regions = [(int(id_), values == id_) for id_ in np.setdiff1d(values, (0, IGNORE))]
    else:
        planes = objects if name == "instance_mask" else range(len(values))
        regions = [(int(k), values[k] != 0) for k in planes]
    for number, covered in regions:
        pixels[covered] += _MASK_OPACITY * (_colour(number) - pixels[covered])
        around = np.pad(covered, 1, mode="edge")
        inner = around[2:, 1:-1] & around[:-2, 1:-1] & around[1:-1, 2:] & around[1:-1, :-2]
        pixels[covered & ~inner] = 255
    return any(covered.any() for _, covered in regions)


def _outline(
    draw: ImageDraw.ImageDraw, own: dict[str, Array], k: int, scale: float, names: Mapping[int, str]
) -> None:
    for x, y, visibility in own["instance_keypoints"][k] if "instance_keypoints" in own else ():
        if visibility:
            draw.circle(((x + 0.5) * scale, (y + 0.5) * scale), 2, _colour(k), "black")
    if "instance_bbox" not in own:
        return
    box = (np.sort(own["instance_bbox"][k].reshape(2, 2), axis=0) * scale).ravel().tolist()
    if "instance_obb" in own:
        draw.polygon((own["instance_obb"][k] * scale).ravel().tolist(), None, _colour(k), 2)
    else:
        draw.rectangle(box, outline=_colour(k), width=2)
    if "instance_category" in own:
        category, corner = int(own["instance_category"][k]), (box[0] + 2, box[1])
        name = _name_of(category, names)
        name += f" {own['instance_score'][k]:.2f}" if "instance_score" in own else ""
        draw.rectangle(draw.textbbox(corner, name, _FONT, stroke_width=2), _colour(k))
        draw.text(corner, name, "black", _FONT)


def _name_of(id_: int, names: Mapping[int, str]) -> str:
    """With the id where Pillow's own font lacks the letters."""
    name = names.get(id_, str(id_))
    return name if name.isascii() else f"{id_} {name}"


def _colour(number: int) -> tuple[int, ...]:
    hue = number * 0.618 % 1  # The golden ratio keeps neighbours apart.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.75, 1))
