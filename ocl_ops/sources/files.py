"""The files of a dataset: which of them count, and errors that name them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from PIL import Image

from ocl_ops.engine.files import Folder
from ocl_ops.errors import BadSample, SourceError
from ocl_ops.fields.image import EncodedImage, open_picture
from ocl_ops.fields.types import Size

T = TypeVar("T")

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff"),
    *(".webp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
    *(".heic", ".heif"),  # Not read, but set aside by name rather than passed over.
)


def is_system_file(name: str) -> bool:
    """Whether a path is, or lies in, something that an operating system or editor leaves behind."""
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in name.split("/"))


def read_lines(folder: Folder, name: str) -> list[str]:
    """The lines that are not blank, without the space around them."""
    text = folder.read(name).decode("utf-8-sig", errors="replace")
    if "\N{REPLACEMENT CHARACTER}" in text or "\0" in text:
        raise SourceError(f"{folder / name} is not UTF-8 text. Save it as UTF-8.")
    return [line.strip() for line in text.splitlines() if line.strip()]


def parse_file(folder: Folder, name: str, parse: Callable[[bytes], T]) -> T:
    """What `parse` makes of a file. A BadSample comes out with the file's path in it."""
    try:
        return parse(folder.read(name))
    except BadSample as bad:
        raise BadSample(bad.cause, bad.detail, str(folder / name)) from bad
    except FileNotFoundError as error:
        detail = "it is a link that leads nowhere, or was deleted"
        raise BadSample("missing file", detail, str(folder / name)) from error


def parse_only_file(folder: Folder, names: Sequence[str], parse: Callable[[bytes], T]) -> T | None:
    """As `parse_file`, for the files that match one key: None for none, BadSample for several."""
    if len(names) > 1:
        detail = f"{names[1]} is the other; remove one"
        raise BadSample("two files with one name", detail, str(folder / names[0]))
    return parse_file(folder, names[0], parse) if names else None


def settle_image(image: EncodedImage, labelled: Size | None, repairs: Counter[str]) -> EncodedImage:
    """The image in the frame of labels that have this size, if any, with its repairs counted."""
    if image.codec == "file" and image.data[:2] == b"\xff\xd8":
        repairs["CMYK or irregular JPEG, read by a slower decoder"] += 1
    if labelled and (unturned := image.as_labelled(labelled)) is not image:
        repairs["EXIF rotation ignored, since the labels were drawn without it"] += 1
        return unturned
    return image


def open_mask(data: bytes) -> Image.Image:
    """A loaded picture of ids."""
    picture = open_picture(data, "corrupt mask", load=True)
    if picture.format == "JPEG":
        raise BadSample("lossy mask", "JPEG has blurred its ids; export it as PNG")
    return picture


def check_mask_size(mask: tuple[int, ...], image: tuple[int, ...], file: str) -> None:
    """Both shapes are (...,H,W,C)."""
    if mask[-3:-1] != image[-3:-1]:
        detail = f"the mask is {mask[-3:-1]} but its image is {image[-3:-1]}, as (height, width)"
        raise BadSample("mask of another size", detail, file)
