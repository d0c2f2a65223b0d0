"""The parts that pipeline scripts share: exit codes, a timed epoch, and their summaries."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ocl_ops.engine.files import Folder, PathLike
from ocl_ops.engine.progress import progress_bar
from ocl_ops.errors import OclOpsError, SettingError
from ocl_ops.sources.voc.layout import find_layout
from ocl_ops.store.manifest import MANIFEST, Store

if TYPE_CHECKING:
    from ocl_ops.feeding.stream import Stream


def run_script(main: Callable[[], None]) -> NoReturn:
    """Exit with 0, or with 1 and one line for a mistake that the user can mend."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # For job logs.
    try:
        main()
    except (OclOpsError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)


def check_outside_images(out: Path, source: PathLike) -> None:
    """Refuse to put a picture where the next run would take it for a sample."""
    root = Folder.at(source, reading=True)
    if out.is_relative_to(root.path):
        layout = find_layout(root)
        if out.is_relative_to(images := layout.folder.join(layout.image_folder)):
            raise SettingError(f"{out} is among the images in {images}. Pass --out elsewhere.")


def is_made_by(store: Path, script: str) -> bool:
    """Whether this is the output of an earlier run of the same script."""
    return (store / MANIFEST).exists() and Store.open(Folder.at(store)).made_by == script


def describe_store(store: Store) -> str:
    return (
        f"Stored {len(store):,} images with {store.instances:,} objects in {store.path} "
        f"({store.bytes / 1e6:,.1f} MB, {len(store.class_names)} classes, "
        f"{len(store.report['set_aside']):,} set aside)."
    )


def time_epoch(stream: "Stream") -> str:
    """Stream one epoch, and say how many images came, how fast, and with how much padding."""
    images = batches = valid_pixels = all_pixels = 0
    started = time.perf_counter()
    with progress_bar("Streaming", len(stream.store), "images") as bar:
        for batch in stream:
            count, _, height, width = batch["image"].shape
            images, batches = images + count, batches + 1
            valid_pixels += int(batch["image_size"].prod(dim=1).sum())
            all_pixels += count * height * width
            bar.update(count)
    rate = images / (time.perf_counter() - started)
    return (
        f"Streamed {images:,} images in {batches:,} batches at {rate:,.0f} images/s, "
        f"with {1 - valid_pixels / all_pixels:.1%} padding."
    )
