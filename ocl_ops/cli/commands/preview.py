"""`ocl-ops preview`: draw what a Stream gives."""

import argparse
from itertools import islice

from PIL import Image

from ocl_ops.cli.commands.streaming import open_stream
from ocl_ops.cli.preview import save_preview
from ocl_ops.engine.files import Folder, local_path
from ocl_ops.errors import SettingError, whole_number
from ocl_ops.fields.kinds import PLAIN


def run(args: argparse.Namespace) -> None:
    path, count = local_path(args.output), whole_number("--batches", args.batches)
    if Image.registered_extensions().get(path.suffix.lower()) not in ("PNG", "JPEG", "WEBP"):
        raise SettingError(f"{path} has no picture's suffix. End its name in .png.")
    stream = open_stream(args)
    batches = list(islice(stream, count))
    if "image" not in batches[0]:
        raise SettingError(
            f"{Folder.at(args.store, reading=True)} has no field 'image' to draw on. Rename a "
            "picture field to that, or for predictions pass keep='image'."
        )
    if (args.crop or args.augment) and stream.store.kinds.get("prediction", PLAIN).detached:
        batches = [
            {n: v for n, v in each.items() if n != "prediction"} for each in batches
        ]  # Unmoved.
    path.parent.mkdir(parents=True, exist_ok=True)
    save_preview(batches, path, stream.class_names, stream.normalize)
    print(f"Drew {len(batches)} batches in {path}.")
