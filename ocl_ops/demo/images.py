"""A small folder of generated images, with a label map for each."""

from pathlib import Path
from random import Random

from PIL import Image

from ocl_ops.demo.scenes import SHAPES, random_scene


def generate_images(folder: Path, count: int = 24, seed: int = 0) -> Path:
    """Write `images/<key>.jpg` and `masks/<key>.png`."""
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for index in range(count):
        image, shapes = random_scene(Random(f"{seed}/{index}"))
        classes = Image.new("L", image.size)
        for shape in shapes:
            classes.paste(SHAPES.index(shape.name) + 1, mask=shape.mask)
        image.save(folder / "images" / f"{index:04}.jpg", quality=90)
        classes.save(folder / "masks" / f"{index:04}.png")
    return folder
