"""A small dataset of coloured shapes in VOC's layout, for trying things out and for tests."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

import numpy as np
from lxml import etree
from lxml.builder import E
from PIL import Image, ImageDraw, ImageFilter

from ocl_ops.fields.kinds import IGNORE
from ocl_ops.sources.voc.classes import voc_palette

SHAPES = ("ellipse", "rectangle", "triangle")
_SIZES = ((500, 375), (500, 375), (375, 500), (500, 333), (333, 500))


def generate_voc(folder: Path, count: int = 192, seed: int = 0) -> Path:
    """Write `count` images of mixed sizes with up to five objects; two in three have masks."""
    for name in ("JPEGImages", "Annotations", "SegmentationObject", "SegmentationClass"):
        (folder / name).mkdir(parents=True)
    (folder / "class_names.txt").write_text("\n".join(["background", *SHAPES, ""]))
    keys = [f"{index:06}" for index in range(count)]
    masked = [key for index, key in enumerate(keys) if index % 3]
    for key in keys:
        _write_sample(folder, key, Random(f"{seed}/{key}"), with_masks=key in masked)
    for task, listed in (("Main", keys), ("Segmentation", masked)):
        lists = folder / "ImageSets" / task
        lists.mkdir(parents=True)
        for name, part in (("trainval", listed), ("train", listed[::2]), ("val", listed[1::2])):
            (lists / f"{name}.txt").write_text("".join(f"{key}\n" for key in part))
    return folder


@contextmanager
def temporary_voc(parent: Path) -> Iterator[Path]:
    """A generated dataset that is deleted afterwards. Every node must be able to see `parent`."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="synthetic-voc-", dir=parent) as folder:
        yield generate_voc(Path(folder))


def _write_sample(folder: Path, key: str, rng: Random, *, with_masks: bool) -> None:
    odd_size = rng.randint(200, 500), rng.randint(200, 500)
    width, height = size = odd_size if rng.random() < 0.15 else rng.choice(_SIZES)
    wash = Image.frombytes("RGB", (4, 3), bytes(rng.randint(60, 190) for _ in range(36)))
    image, instances = wash.resize(size, Image.Resampling.BICUBIC), Image.new("L", size)
    classes = np.full(256, IGNORE, np.uint8)
    classes[0] = 0
    objects = []
    for number in range(1, rng.randint(0, 5) + 1):
        name, shape = _random_shape(size, rng)
        image.paste(tuple(rng.randrange(256) for _ in range(3)), mask=shape)
        instances.paste(
            IGNORE, mask=shape.filter(ImageFilter.BoxBlur(2)).point(lambda v: 255 * (v > 0))
        )
        instances.paste(number, mask=shape)
        classes[number] = SHAPES.index(name) + 1
        left, top, right, bottom = shape.getbbox() or (0, 0, 0, 0)
        corners = {"xmin": left + 1, "ymin": top + 1, "xmax": right, "ymax": bottom}
        box = E.bndbox(*(E(tag, str(value)) for tag, value in corners.items()))
        objects.append(E.object(E.name(name), E.difficult(str(int(rng.random() < 0.2))), box))

    image.save(folder / "JPEGImages" / f"{key}.jpg", quality=90)
    sides = E.size(E.width(str(width)), E.height(str(height)), E.depth("3"))
    annotation = E.annotation(E.filename(f"{key}.jpg"), sides, *objects)
    (folder / "Annotations" / f"{key}.xml").write_bytes(
        etree.tostring(annotation, pretty_print=True)
    )
    if with_masks:
        class_map = instances.point(classes.tolist())
        for name, labels in (("SegmentationObject", instances), ("SegmentationClass", class_map)):
            labels.putpalette(voc_palette().tobytes())
            labels.save(folder / name / f"{key}.png")


def _random_shape(size: tuple[int, int], rng: Random) -> tuple[str, Image.Image]:
    width, height = (rng.randint(side // 6, side // 2) for side in size)
    left, top = rng.randrange(size[0] - width), rng.randrange(size[1] - height)
    right, bottom = left + width, top + height
    name, shape = rng.choice(SHAPES), Image.new("L", size)
    draw = ImageDraw.Draw(shape)
    if name == "triangle":
        draw.polygon([(left, bottom), (right, bottom), (rng.randint(left, right), top)], fill=255)
    else:
        getattr(draw, name)((left, top, right, bottom), fill=255)
    return name, shape
