"""Generated pictures of coloured shapes, from which each format writes its trial dataset."""

from random import Random
from typing import NamedTuple

from PIL import Image, ImageDraw

SHAPES = ("ellipse", "rectangle", "triangle")
_SIZES = ((500, 375), (500, 375), (375, 500), (500, 333), (333, 500))


class Shape(NamedTuple):
    """`mask` is an "L" picture, 255 on the whole shape, even where a later one hides it."""

    name: str
    mask: Image.Image
    colour: tuple[int, ...]


def random_size(rng: Random) -> tuple[int, int]:
    """Width and height, mixed as VOC's are."""
    odd_size = rng.randint(200, 500), rng.randint(200, 500)
    return odd_size if rng.random() < 0.15 else rng.choice(_SIZES)


def random_background(size: tuple[int, int], rng: Random) -> Image.Image:
    wash = Image.frombytes("RGB", (4, 3), bytes(rng.randint(60, 190) for _ in range(36)))
    return wash.resize(size, Image.Resampling.BICUBIC)


def random_shape(size: tuple[int, int], rng: Random) -> Shape:
    width, height = (rng.randint(side // 6, side // 2) for side in size)
    left, top = rng.randrange(size[0] - width), rng.randrange(size[1] - height)
    right, bottom = left + width, top + height
    name, mask = rng.choice(SHAPES), Image.new("L", size)
    draw = ImageDraw.Draw(mask)
    if name == "triangle":
        draw.polygon([(left, bottom), (right, bottom), (rng.randint(left, right), top)], fill=255)
    else:
        getattr(draw, name)((left, top, right, bottom), fill=255)
    return Shape(name, mask, tuple(rng.randrange(256) for _ in range(3)))


def random_scene(rng: Random) -> tuple[Image.Image, list[Shape]]:
    """An RGB picture and its up to five shapes, from back to front."""
    image = random_background(random_size(rng), rng)
    shapes = [random_shape(image.size, rng) for _ in range(rng.randint(0, 5))]
    for shape in shapes:
        image.paste(shape.colour, mask=shape.mask)
    return image, shapes
