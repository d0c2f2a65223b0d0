"""Save a contact sheet of batches."""

import io
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from PIL import Image

from ocl_ops.cli.tally import Batch, BatchTally
from ocl_ops.errors import SettingError
from ocl_ops.io.folder import Folder, PathLike
from ocl_ops.preview.sheet import contact_sheet, samples_of_batch


def save_preview(
    batches: Sequence[Batch], path: PathLike, class_names: Mapping[int, str], normalize: Any = None
) -> None:
    """Draw up to 16 samples of each batch. `normalize` is what their Stream was given."""
    sections = []
    for number, batch in enumerate(batches, start=1):
        shape, padding = " x ".join(map(str, batch["image"].shape)), BatchTally(batch).padding_share
        title = f"Batch {number}: {shape}, {padding:.1%} padding"
        sections.append((title, samples_of_batch(batch)))
    place, file = Folder.at(path), io.BytesIO()
    contact_sheet(sections, class_names, normalize).save(file, picture_format(place))
    place.save("", file.getvalue())


def picture_format(place: Folder) -> str:
    """Pillow's name for the format that a sheet's suffix asks for."""
    format_ = Image.registered_extensions().get(PurePosixPath(place.path).suffix.lower(), "")
    if format_ not in ("PNG", "JPEG", "WEBP"):
        raise SettingError(f"{place} has no picture's suffix. End its name in .png.")
    return format_
